"""Deletions against writes in flight, old copies of the project, and ids that are not text."""

from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from functools import partial
from uuid import uuid4

import pytest
from bson import Binary, ObjectId

from tests.support.operations import (
    POPULATION,
    add_reviewed_project,
    crashed,
    operations_of,
    total,
    upload,
)
from truetally.core.errors import InvalidCommand
from truetally.reader import SYSTEM
from truetally.review import commands as do
from truetally.review import operations as review

STUDY = {"_id": "late", "project_id": "p1", "search_id": "x1"}
ANSWER = {"member_id": "m1", "stage_id": "s1", "question_id": "q1"}
# A deletion, and what must not be left after it.
SEARCH = (
    partial(review.delete_search, project_id="p1", search_id="x1"),
    {"project_id": "p1", "search_id": "x1"},
)
QUESTION = (
    partial(review.delete_question, project_id="p1", question_id="q1"),
    {"answers.question_id": "q1"},
)


def hooked(method, *arguments):
    return lambda hook, session=None: getattr(hook, method)(*arguments, session=session)


RACES = {
    "study": (hooked("apply", do.create_study("p1", STUDY)), *SEARCH),
    "plain study": (hooked("insert", STUDY), *SEARCH),
    "moved study": (hooked("update", "p1-other", {"$set": {"search_id": "x1"}}), *SEARCH),
    "answer": (
        hooked("apply", do.save_session("p1", "p1-other", "m1", "s1", [do.Answer("q1", "late")])),
        *QUESTION,
    ),
    "plain answer": (hooked("update", "p1-other", {"$push": {"answers": ANSWER}}), *QUESTION),
    "replaced answers": (
        hooked("replace", "p1-other", {"project_id": "p1", "answers": [ANSWER]}),
        *QUESTION,
    ),
}


@pytest.mark.parametrize("race", RACES)
def test_a_deletion_sweeps_up_a_write_that_was_in_flight(world, client, race):
    add_reviewed_project(world, enable=False)
    late_write, delete, left = RACES[race]
    with ThreadPoolExecutor(1) as pool, client.start_session() as session:
        with session.start_transaction():
            late_write(world.hook, session)
            deletion = pool.submit(delete, operations_of(world))
            # Long enough for a deletion that does not wait to end first.
            wait([deletion], 2)
        assert deletion.result()["state"] == "completed"
    assert world.studies.count_documents(left) == 0
    assert total(world) == world.studies.count_documents({"project_id": "p1"})


@pytest.mark.parametrize("race", RACES)
def test_a_write_decided_on_a_snapshot_from_before_the_deletion_is_refused(world, client, race):
    add_reviewed_project(world, enable=False)
    late_write, delete, left = RACES[race]
    deletions = [delete]

    def write(session):
        world.projects.find_one(session=session)
        if deletions:
            deletions.pop()(operations_of(world))
        late_write(world.hook, session)

    with client.start_session() as session, pytest.raises(InvalidCommand):
        session.with_transaction(write)
    assert world.studies.count_documents(left) == 0


def test_a_question_takes_answers_again_when_its_deletion_is_aborted(world):
    add_reviewed_project(world, enable=False)
    operations, before = operations_of(world), world.projects.find_one()
    answer, delete, _ = RACES["answer"]
    assert crashed(6, lambda: delete(operations))
    with pytest.raises(InvalidCommand, match="being deleted"):
        answer(world.hook)
    operations.abort(operations.list_operations()[0]["id"])
    assert world.projects.find_one() == before
    answer(world.hook)


@pytest.mark.parametrize(
    "reuse",
    [{"$push": {"questions": {"id": "q1"}}}, {"$set": {"stages.0.system_questions": ["q1"]}}],
)
def test_a_deleted_questions_id_takes_answers_once_it_is_in_use_again(world, reuse):
    add_reviewed_project(world, enable=False)
    answer, delete, left = RACES["plain answer"]
    delete(operations_of(world))
    with pytest.raises(InvalidCommand, match="question 'q1' has been deleted"):
        answer(world.hook)
    world.projects.update_one({}, reuse)
    answer(world.hook)
    assert world.studies.count_documents(left) == 1


@pytest.mark.parametrize("lists_the_search", [True, False])
def test_a_search_is_restored_after_an_old_copy_of_the_project_was_saved(world, lists_the_search):
    add_reviewed_project(world, enable=False)
    old = world.projects.find_one()
    world.cli_json("search", "delete", "p1", "x1")
    world.projects.replace_one({}, old if lists_the_search else {**old, "searches": []})
    assert world.cli_json("search", "restore", "p1", "x1")["documents"] == 5
    bundle = world.check(selections=["search-population@systematic-search:x1"])
    assert bundle.blocks[0].values == {"studies": 5}
    assert "not deleted" in world.cli("search", "restore", "p1", "x1").stderr


def test_an_old_copy_saved_during_a_deletion_does_not_undo_it(make_world):
    world = make_world(batch_documents=2)
    add_reviewed_project(world, enable=False)
    old = world.projects.find_one()
    operations = operations_of(world, on_progress=lambda it: world.projects.replace_one({}, old))
    review.delete_search(operations, "p1", "x1")
    assert world.projects.find_one()["searches"][0]["state"] == "deleted"


def test_a_search_that_an_old_copy_marks_as_importing_is_restored(world, tmp_path):
    world.add_project(enable=False)
    review.import_search(operations_of(world), "p1", upload(tmp_path), search_id="new")
    world.projects.update_one({"searches.id": "new"}, {"$set": {"searches.$.state": "importing"}})
    world.cli_json("search", "restore", "p1", "new")
    assert total(world) == 5


KEY, GUID = ObjectId(), uuid4()
SPELLINGS = [
    *((KEY, str(KEY)), (Binary.from_uuid(GUID), str(GUID)), (b"\1", "binary0-01")),
    *((7, "7"), (7.0, "7"), (1.5, "1.5"), (datetime(2020, 1, 1), "2020-01-01 00:00:00")),
]


def test_a_search_named_by_another_type_is_moved_and_left_out_of_the_filter(world):
    world.add_project(studies=1, enable=False)
    operations = operations_of(world)

    def counted():
        return world.reader.query("p1", [POPULATION], caller=SYSTEM)[POPULATION]["studies"]

    for value, key in SPELLINGS:
        search = {"id": key, "state": "deleted"}
        world.projects.update_one({}, {"$set": {"searches": [search]}})
        world.studies.insert_many({"project_id": "p1", "search_id": it} for it in (value, key))
        assert counted() == world.studies.count_documents(operations.visible_filter("p1")) == 1
        review.restore_search(operations, "p1", key)
        assert review.delete_search(operations, "p1", key)["documents"] == 2
        assert counted() == world.studies.count_documents({"project_id": "p1"}) == 1
        assert review.restore_search(operations, "p1", key)["documents"] == 2
        assert counted() == 3
        world.studies.delete_many({"_id": {"$ne": "p1-0"}})


def test_a_search_with_an_object_id_is_deleted_with_its_studies(world):
    key = ObjectId()
    world.add_project(enable=False)
    world.hook.apply(do.add_search("p1", str(key)))
    world.studies.insert_one({"project_id": "p1", "search_id": key})
    assert "with 1 studies" in world.cli("search", "delete", "p1", key).stdout
    assert world.studies.count_documents({"project_id": "p1"}) == 0


def test_nothing_is_visible_in_a_deleted_or_unknown_project(world):
    world.add_project(studies=2, enable=False)
    world.studies.insert_one({"project_id": "unknown"})

    def visible(project):
        return world.studies.count_documents(operations_of(world).visible_filter(project))

    world.hook.apply(review.delete_project("p1"))
    assert (visible("p1"), visible("unknown")) == (0, 0)
    world.hook.apply(review.restore_project("p1"))
    assert visible("p1") == 2
