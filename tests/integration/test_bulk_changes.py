from uuid import UUID

import pytest
from bson import Binary, ObjectId

from tests.support.operations import (
    add_reviewed_project,
    assert_nothing_is_held,
    operations_of,
    reasons,
)
from tests.support.world import vote
from truetally.core.errors import (
    InvalidCommand,
    StatisticsIdempotencyCapacityExceeded,
    TruetallyError,
)

KEY = UUID("12345678-9abc-4def-8123-456789abcdef")


def test_a_bulk_update_file_names_studies_in_any_usual_spelling(world, tmp_path):
    world.add_project(enable=False)
    ids = [ObjectId(), Binary.from_uuid(KEY), 7, "$text", {"a": 1}]
    old = {
        "project_id": "p1",
        "custom_id": "old",
        "screenings": [{**vote("m1", "include"), "x": 1}],
    }
    world.studies.insert_many({**old, "_id": it, "source_id": f"s{n}"} for n, it in enumerate(ids))
    world.studies.insert_one({**old, "project_id": "p2", "source_id": "s4"})
    path = tmp_path / "update.csv"
    names = [str(ids[0]).upper(), f"{{{str(KEY).upper()}}}", "7", "$text", "s4"]
    rows = "".join(f"{it},$a.pdf,,0,\n" for it in names)
    path.write_text("studyId,pdfRelativePath,customId,u1,m2\n" + rows)
    assert world.cli_json("bulk-update", "p1", path)["documents"] == 5
    changed = {
        "pdf_relative_path": "$a.pdf",
        "custom_id": {"$exists": False},
        "screenings": [{**vote("m1", "exclude"), "x": 1}],
    }
    assert world.studies.count_documents({"project_id": "p1", **changed}) == 5
    assert world.studies.count_documents({**old, "project_id": "p2"}) == 1
    assert reasons(world)[0] == "studies-bulk-changed"


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("p2-0,1", "is not a study of this project"),
        ("twice,1", "fits several studies"),
        ("first,1", "same study as on line 2"),
        ("p1-4,Exluded", "is not a vote"),
    ],
)
def test_a_fault_on_the_last_line_changes_nothing(make_world, tmp_path, row, problem):
    world = make_world(batch_documents=1)
    for project in ("p1", "p2"):
        add_reviewed_project(world, project, enable=False)
    world.studies.update_many({}, {"$set": {"source_id": "twice"}})
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"source_id": "first"}})
    before, path = list(world.studies.find(sort={"_id": 1})), tmp_path / "update.csv"
    path.write_text(f"studyId,m3\np1-0,1\np1-1,1\np1-2,1\n{row}\n")
    message = world.cli_json("bulk-update", "p1", path, exit_code=1)["message"]
    assert "line 5" in message
    assert problem in message
    assert list(world.studies.find(sort={"_id": 1})) == before
    assert_nothing_is_held(world)


def test_a_refused_batch_records_where_the_update_stopped(make_world):
    world = make_world(batch_documents=2)
    world.add_project(studies=5, enable=False)
    world.studies.update_one({"_id": "p1-3"}, {"$set": {"n": "text"}})
    with pytest.raises(TruetallyError, match="after 2 of 5") as raised:
        operations_of(world).bulk_update("p1", {}, {"$inc": {"n": 1}})
    assert type(raised.value).__name__ == "BulkSourceIncomplete"
    assert world.studies.distinct("_id", {"n": 1}) == ["p1-0", "p1-1"]
    assert_nothing_is_held(world)


def test_a_bulk_change_stays_inside_its_tenant(world):
    world.add_project("p1", studies=2, enable=False)
    world.add_project("p2", studies=2, enable=False)
    operations = operations_of(world)
    assert operations.bulk_delete("p1", {"project_id": "p2"})["documents"] == 0
    with pytest.raises(TruetallyError, match="cannot change project_id"):
        operations.bulk_update("p1", {}, {"$set": {"project_id": "p2"}})
    with pytest.raises(InvalidCommand):
        operations.bulk_update("p1", {}, {"title": "no operator"})
    assert world.studies.count_documents({"project_id": "p2"}) == 2


def test_without_room_for_receipts_new_work_is_refused_and_aborts_complete(make_world):
    world = make_world(batch_documents=1, max_receipts=4)
    world.add_project(enable=False)
    operations = operations_of(world)
    with pytest.raises(StatisticsIdempotencyCapacityExceeded):
        operations.import_documents("p1", "x9", [{}] * 5)
    assert world.studies.count_documents({}) == 0
    with operations.rewrite("p1", families=["question-answers"]) as rewrite:
        for _ in range(3):
            rewrite.batch(lambda session: 1)
    with pytest.raises(StatisticsIdempotencyCapacityExceeded):
        operations.open_fence("p1", families=["project-screening"])
    assert operations.abort(rewrite.id)["state"] == "aborted"
    assert_nothing_is_held(world)
