import pytest

from tests.support.operations import (
    ANSWER,
    add_reviewed_project,
    assert_in_parity,
    assert_nothing_is_held,
    crashed,
    operations_of,
    reasons,
    total,
)
from tests.support.world import SCREENING, eventually
from truetally.core.errors import StatisticsUnavailable
from truetally.review.commands import add_question, set_thresholds
from truetally.review.operations import delete_project, delete_question
from truetally.store.rows import rows_of


@pytest.mark.parametrize("enable", [True, False])
def test_delete_restore_delete_with_changes_in_between(world, enable):
    add_reviewed_project(world, enable=enable)
    original = world.studies.find_one({"_id": "p1-0"})
    check = world.await_stored if enable else world.check
    world.cli_json("search", "delete", "p1", "x1")
    assert total(world) == world.studies.count_documents({"project_id": "p1"}) == 1
    world.hook.apply(set_thresholds("p1", min_votes=1))
    world.cli_json("question", "delete", "p1", "q1", "--yes")
    # A new question with the old id must not inherit the old answers.
    world.hook.apply(add_question("p1", "q1", "Dose?"))
    world.cli_json("search", "restore", "p1", "x1")
    restored = {**original, "answers": original["answers"][1:], "reservations": []}
    assert world.studies.find_one({"_id": "p1-0"}) == restored
    assert total(world) == 6
    check()
    world.cli_json("search", "delete", "p1", "x1")
    assert total(world) == 1
    assert reasons(world).count("search-studies-changed") == 3
    assert_nothing_is_held(world)
    world.admin.enable("p1")
    assert_in_parity(world)


def test_a_search_deletion_waits_for_or_cancels_other_work(world):
    add_reviewed_project(world, enable=False)
    operations = operations_of(world)
    operations.open_fence("p1")
    refused = world.cli_json("search", "delete", "p1", "x1", "--wait", 0, exit_code=1)
    assert refused["error"] == "FamilyFenced"
    world.cli_json("search", "delete", "p1", "misspelt", "--cancel", exit_code=1)
    assert operations.list_operations(unfinished_only=True)
    world.cli_json("search", "delete", "p1", "x1", "--cancel")
    assert crashed(2, lambda: operations.bulk_update("p1", {}, {"$set": {"n": 1}}))
    world.cli_json("search", "delete", "p1", "x2")
    assert world.studies.find_one({"_id": "p1-other"})["n"] == 1
    assert total(world) == 0


def test_a_question_deletion_says_what_goes_and_asks(world):
    add_reviewed_project(world, enable=False)
    again = {**ANSWER, "question_id": "q1", "suppressed": True}
    world.studies.update_one({"_id": "p1-other"}, {"$set": {"answers": [again, again]}})
    world.cli_json("search", "delete", "p1", "x2")
    before = list(world.studies.find().sort("_id"))
    for reply in ("n\n", ""):
        refused = world.cli("question", "delete", "p1", "q1", input=reply)
        assert (refused.exit_code, list(world.studies.find().sort("_id"))) == (1, before)
        assert "7 answers in 6 studies" in refused.stderr
    assert "no question" in world.cli("question", "delete", "p1", "misspelt").stderr
    assert world.cli("question", "delete", "p1", "q1", input="y\n").exit_code == 0
    assert world.studies.distinct("answers.question_id", {"project_id": "p1"}) == ["q2"]


def test_an_answer_given_during_a_question_deletion_goes_too(world):
    add_reviewed_project(world, enable=False)

    def answer(operation):
        late = {"$push": {"answers": {**ANSWER, "question_id": "q1"}}}
        world.studies.update_one({"_id": "p1-other"}, late)

    delete_question(operations_of(world, on_progress=answer), "p1", "q1")
    assert world.studies.distinct("answers.question_id") == ["q2"]


def test_a_restored_project_is_served_at_once_with_late_writes(world):
    world.add_project(studies=2)
    world.cli_json("project", "delete", "p1")
    with pytest.raises(StatisticsUnavailable):
        world.check()
    world.raw_vote("p1-0")
    world.cli_json("project", "restore", "p1")
    assert world.stored(selections=[SCREENING]).blocks[0].values["started"] == 1


def traces(world, project):
    store = world.store
    places = [(store.rows, rows_of(project)), (store.ledger, {"tenants": project})]
    places += [(it, {"_id": project}) for it in (store.tenants, store.revisions)]
    owned = ("jobs", "operations", "mismatches", "checkpoints", "checkpoint_pages")
    places += [(store.own(it), {"tenant": project}) for it in owned]
    return {it.name.removeprefix(store.prefix) for it, selector in places if it.find_one(selector)}


def test_purge_removes_all_about_one_deleted_project(world):
    with world.projector():
        for project in ("p1", "p2"):
            add_reviewed_project(world, project)
            world.cli_json("search", "delete", project, "x2")
            eventually(lambda project=project: "checkpoints" in traces(world, project))
        kept = traces(world, "p2")
        assert "not deleted" in world.cli("project", "purge", "p1", "--yes").stderr
        world.cli_json("project", "delete", "p1")
        assert world.cli("project", "purge", "p1", input="n\n").exit_code == 1
        assert traces(world, "p1") == kept
        assert world.cli("project", "purge", "p1", input="y\n").exit_code == 0
        world.await_fold()
        assert (traces(world, "p1"), traces(world, "p2")) == (set(), kept)
        world.cli_json("project", "restore", "p1")
        world.admin.enable("p1")
        assert total(world) == 5
        assert_in_parity(world)


@pytest.mark.parametrize("commits", [1, 3])
def test_a_stopped_purge_is_finished(world, commits):
    add_reviewed_project(world)
    world.hook.apply(delete_project("p1"))
    operations = operations_of(world)
    assert crashed(commits, lambda: operations.purge("p1"))
    operations.abort(operations.list_operations("p1")[0]["id"])
    assert traces(world, "p1") == set()
