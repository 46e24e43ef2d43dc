"""What the stream leaves out, and what two snapshots alone would not show."""

import pytest
from pymongo import UpdateOne
from pymongo.collation import Collation

from tests.support.tools import Tap, assert_in_parity
from tests.support.world import SCREENING, vote
from truetally.reader import SYSTEM, Reader

VOTE = {**vote("m1", "include"), "note": "x" * 500}


@pytest.fixture
def voted(world):
    world.add_project(studies=3)
    world.studies.update_many({}, {"$set": {"screenings": [VOTE, {**VOTE, "member_id": "m2"}]}})
    return world


def test_an_update_of_fields_that_nothing_reads_costs_no_count(voted):
    tap = Tap(voted)
    reader = voted.exits.enter_context(Reader(*tap.parts))
    voted.stored(reader=reader)
    tap.commands.clear()
    changes = {"title": "New", "screenings.0.note": "y", "screenings_count": 1, "project_id_old": 1}
    voted.studies.update_many({}, {"$set": changes})
    voted.stored(reader=reader)
    assert tap.count("aggregate", voted.studies) == 0


@pytest.mark.parametrize(
    "update",
    [
        {"$set": {"screenings.1.decision": "exclude"}},
        {"$set": {"screenings.$[].decision": "exclude"}},
        {"$set": {"screenings.1": vote("m3", "exclude")}},
        {"$unset": {"screenings": ""}},
        {"$pop": {"screenings": 1}},
        {"$rename": {"screenings": "votes"}},
        [{"$set": {"screenings": {"$slice": ["$screenings", 1]}}}],
        [{"$unset": "project_id"}],
    ],
    ids=str,
)
def test_every_form_of_update_to_a_counted_field_is_seen(voted, update):
    before = voted.stored(selections=[SCREENING])
    voted.studies.update_one({"_id": "p1-0"}, update)
    assert voted.stored(selections=[SCREENING]).blocks != before.blocks


def test_ids_that_mongodb_takes_for_equal_count_once(make_world, database):
    database.create_collection("studies", collation=Collation("en", strength=2))
    world = make_world()
    world.add_project()
    study = {"project_id": "p1", "search_id": "x1"}
    world.studies.insert_many([{"_id": it, **study} for it in ("a", 1)])
    assert_in_parity(world)
    for old, new in (("a", "A"), (1, 1.0)):
        world.studies.delete_one({"_id": old})
        world.studies.insert_one({"_id": new, **study, "screenings": [VOTE]})
    assert world.stored()[SCREENING]["started"] == 2
    assert_in_parity(world)


def unvote(key):
    return UpdateOne({"_id": key}, {"$set": {"screenings": []}})


def revote(key):
    return UpdateOne({"_id": key}, {"$set": {"screenings": [VOTE, {**VOTE, "member_id": "m2"}]}})


def pass_through_by_insert(studies):
    studies.insert_one({"_id": "passing", "project_id": "p1", "search_id": "x1"})
    studies.delete_one({"_id": "passing"})


def pass_through_by_update(studies):
    for project in ("p1", "p2"):
        studies.update_one({"_id": "p2-0"}, {"$set": {"project_id": project}})


@pytest.mark.parametrize(
    "change",
    [
        lambda studies: studies.bulk_write([unvote("p1-0"), revote("p1-0")]),
        lambda studies: studies.bulk_write([unvote("p1-0"), revote("p1-1")]),
        pass_through_by_insert,
        pass_through_by_update,
    ],
    ids=["undone", "swapped", "inserted and deleted", "moved in and out"],
)
@pytest.mark.parametrize("is_folded", [False, True])
def test_changes_that_cancel_out_are_announced_since_someone_may_have_read_between(
    voted, change, is_folded
):
    voted.add_project("p2", studies=1)
    voted.studies.bulk_write([unvote("p1-1")])
    voted.admin.audit("p1")
    before = voted.stored()
    change(voted.studies)
    if is_folded:
        voted.admin.audit("p1")
    reader = voted.new_reader()
    after = voted.stored(reader=reader)
    assert after.content_digest == before.content_digest and after.source_revision > before.as_of
    with reader.notifications("p1", caller=SYSTEM, after=before.as_of) as notifications:
        assert notifications.get(60).revision > before.as_of
