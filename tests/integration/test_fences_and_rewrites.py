import pytest

from tests.support.operations import (
    add_reviewed_project,
    assert_in_parity,
    assert_nothing_is_held,
    crashed,
    operations_of,
    reasons,
)
from tests.support.world import SCREENING, eventually
from truetally.core.errors import (
    DocumentNotFound,
    FamilyFenced,
    InvalidCommand,
    LeaseLost,
    StatisticsInclusionRecalculationInProgress,
)
from truetally.hook.operations import Procedure
from truetally.review import CATALOGUE


@pytest.mark.parametrize("writers", ["any", "declared"])
def test_reads_are_live_behind_a_fence_and_stored_after_it(make_world, writers):
    world = make_world(writers=writers)
    world.add_project(studies=3)
    fence = world.cli("fence", "open", "p1").stdout.strip()
    world.raw_vote("p1-0")
    assert world.check().fallback_reason == "FamilyFenced"
    assert world.cli_json("fence", "open", "p1", exit_code=1)["error"] == "FamilyFenced"
    world.cli_json("fence", "release", "p1", fence)
    assert world.stored(selections=[SCREENING]).blocks[0].values["started"] == 1
    assert operations_of(world).release_fence("p1", fence)["state"] == "completed"
    reopened = world.cli_json("fence", "open", "p1", "--id", fence, exit_code=1)
    assert reopened["error"] == "OperationConflict"
    assert_nothing_is_held(world)


def test_a_fence_holds_only_its_own_families_and_project(world):
    world.add_project("p1", studies=1)
    world.add_project("p2", enable=False)
    operations = operations_of(world)
    fence = operations.open_fence("p1", families=["question-answers"])
    world.stored(selections=[SCREENING])
    operations.open_fence("p1", families=["project-screening"])
    with pytest.raises(DocumentNotFound):
        operations.release_fence("p2", fence["id"])
    for arguments in [("p1", "--family", "nope"), ("p2", "--seconds", "nan"), ("nowhere",)]:
        world.cli_json("fence", "open", *arguments, exit_code=1)


class Broken(Procedure):
    def finish(self, worker):
        raise RuntimeError("a defect")

    roll_back = finish


def test_the_daemon_resumes_what_it_can_and_survives_the_rest(make_world, monkeypatch):
    world = make_world(batch_documents=2, operation_lease_seconds=2)
    for project in ("p1", "p2", "p3"):
        world.add_project(project, studies=5, enable=False)
    operations = operations_of(world)
    fence = operations.open_fence("p1", seconds=0.001)
    assert crashed(1, lambda: operations.bulk_delete("p2", {}, operation_id="broken"))
    monkeypatch.setitem(CATALOGUE.operations, "bulk-delete", f"{__name__}:Broken")
    assert crashed(6, lambda: operations.bulk_update("p3", {}, {"$inc": {"n": 1}}))
    with world.projector():
        eventually(lambda: not operations.list_operations("p3", unfinished_only=True))
        world.admin.enable("p3")
    assert world.studies.count_documents({"n": 1}) == 5
    left = world.cli_json("operations", "list", "--unfinished")["operations"]
    assert [it["id"] for it in left] == ["broken", fence["id"]]
    assert "(abandoned)" in world.cli("operations", "list", "p1").stdout
    assert world.cli_json("operations", "resume", fence["id"])["state"] == "completed"


def test_a_takeover_ends_the_transaction_that_a_worker_is_stuck_in(world):
    world.add_project(studies=1, enable=False)
    operations = operations_of(world)

    def stuck(session):
        world.raw_vote("p1-0", session=session)
        with operations.rewrite("p1", operation_id="r") as successor:
            successor.finish()
        return 1

    with operations.rewrite("p1", operation_id="r") as first, pytest.raises(LeaseLost):
        first.batch(stuck)
    assert "screenings" not in world.studies.find_one()
    assert_nothing_is_held(world)


def test_only_its_token_finishes_a_rewrite_and_the_callback_runs_once(world):
    add_reviewed_project(world)
    operations, calls = operations_of(world), []

    def clear(session):
        return world.studies.update_many({}, {"$unset": {"screenings": ""}}, session=session)

    def save(session):
        world.projects.update_one({}, {"$inc": {"saves": 1}}, session=session)

    def on_complete():
        calls.append(world.projects.find_one()["saves"])

    with operations.rewrite("p1", operation_id="r") as earlier:
        earlier.batch(lambda session: clear(session).modified_count)
    with pytest.raises(InvalidCommand):
        operations.resume("r")
    with pytest.raises(DocumentNotFound):
        operations.release_fence("p1", "r")
    with operations.rewrite("p1", operation_id="r") as rewrite:
        assert rewrite.batches == 1
    with pytest.raises(LeaseLost):
        operations.finish_rewrite("r", earlier.token, save, on_complete)
    with pytest.raises(FamilyFenced):
        operations.bulk_delete("p1", {})
    world.admin.disable("p1")
    with pytest.raises(StatisticsInclusionRecalculationInProgress):
        world.check()
    for _ in range(2):
        operations.finish_rewrite("r", rewrite.token, save, on_complete)
    assert calls == [1]
    assert world.projects.find_one()["saves"] == 1
    assert reasons(world)[0] == "definition-rewrite-completed"
    world.admin.enable("p1")
    world.stored()
    assert_in_parity(world)
