"""A tenant too large for one piece is recounted a range of ids at a time, while writes go on."""

import random

import bson
import pytest
from bson import Binary, Decimal128, MaxKey, MinKey, ObjectId
from bson.raw_bson import RawBSONDocument

from tests.support import generate, tools
from tests.support.tools import PROCESS, Tap, blocked, failing
from tests.support.world import SCREENING, eventually, vote
from truetally.projector import Admin, ranged_recount

IDS = [
    *(MinKey(), None, -1.5, 0, Decimal128("2.5"), 3, "", "a", "B", "é", {"a": 1}, {"a": [1]}),
    *(Binary(b"x"), Binary(b"0123456789abcdef", 4), ObjectId(), False, True, MaxKey()),
]


@pytest.fixture
def world(make_world, monkeypatch):
    monkeypatch.setattr(ranged_recount, "_ROWS_PER_PAGE", 3)
    return make_world(max_recount_documents=10, lease_seconds=1.5)


def recount_of(world):
    return world.store.control.find_one({"_id": "recount"})


def assert_cleared_up(world):
    assert recount_of(world) is None
    assert world.store.rows.count_documents({"_id": {"$regex": '"~'}}) == 0


def test_ids_of_every_type_are_counted_once(world):
    world.add_project(enable=False)
    world.studies.insert_many({"_id": it, "project_id": "p1", "search_id": "x1"} for it in IDS)
    for text in (b"a\xff\xfe", b"a\xff\xfd", b"\xffzz"):
        encoded = bson.encode({"_id": "???", "project_id": "p1", "search_id": "x1"})
        world.studies.insert_one(
            RawBSONDocument(
                encoded.replace(b"???", text),
                bson.raw_bson.DEFAULT_RAW_BSON_OPTIONS.with_options(
                    unicode_decode_error_handler="replace"
                ),
            )
        )
    world.admin.enable("p1")
    bundle = world.reader.query("p1", SCREENING, caller="u1")
    assert (bundle.read_source, bundle[SCREENING]["total"]) == ("Materialized", len(IDS) + 3)
    assert_cleared_up(world)


def test_writes_on_both_sides_of_the_frontier_count_once(world):
    project, rng = (
        world.add_random_project("p1", seed=1, studies=40, enable=False),
        random.Random(2),
    )
    world.add_project("p2")

    def write(number):
        key = f"p1-{rng.randrange(50)}"
        if number % 5 == 0:
            world.studies.delete_one({"_id": key})
        elif number % 7 == 0:
            world.studies.update_one({"_id": key}, {"$set": {"project_id": "p2"}})
        else:
            world.studies.replace_one({"_id": key}, generate.random_study(rng, project, key), True)

    with tools.meanwhile(write):
        world.admin.enable("p1")
        world.stored()
        tools.assert_in_parity(world)
    tools.assert_in_parity(world, "p2")
    assert_cleared_up(world)


def test_an_audit_in_ranges_finds_and_mends_wrong_missing_and_surplus_rows(world):
    world.add_project(studies=30)
    for number in range(4):
        world.raw_vote(f"p1-{number}", f"m{number + 1}")
    tools.assert_in_parity(world)
    rows = world.store.rows
    first, *_, last = rows.find({"_id": {"$regex": "membership-screening"}}).sort("_id")
    rows.delete_one(first)
    rows.update_one(last, {"$inc": {f"buckets.{next(iter(last['buckets']))}": 5}})
    rows.insert_one({**last, "_id": last["_id"].replace("m4", "m9")})
    reports = world.admin.audit("p1")["families"]
    assert {name for name, it in reports.items() if it["result"] != "InParity"} == {
        "membership-screening"
    }
    assert reports["membership-screening"]["mismatch_count"] == 3
    tools.assert_in_parity(world)
    assert_cleared_up(world)


def test_a_killed_recount_resumes_where_it_was(world):
    world.add_project(studies=40, enable=False)
    with failing(world, PROCESS, ["aggregate"], on=world.studies, **blocked(0.02)):
        process = world.spawn("enable", "p1")
        eventually(lambda: (recount_of(world) or {}).get("frontier", []) >= ["p1-2"])
        process.kill()
        process.wait()
    assert not recount_of(world)["is_complete"]
    world.studies.update_many({}, {"$push": {"screenings": vote("m1", "include")}})
    versions, tap = tools.states(world), Tap(world)
    Admin(*tap.parts).enable("p1")
    assert world.stored()[SCREENING]["started"] == 40
    # One step, to Fresh: it was not claimed again.
    assert [it["epoch"] + 1 for it in versions.values()] == [
        it["epoch"] for it in tools.states(world).values()
    ]
    assert_cleared_up(world)


def test_a_family_that_outgrows_its_rows_does_not_hold_up_the_others(make_world):
    world = make_world(max_recount_documents=5, max_row_buckets=3)
    world.add_project(studies=8, enable=False)
    for number in range(8):
        votes = [vote(f"m{n}", "include") for n in range(number)]
        world.studies.update_one({"_id": f"p1-{number}"}, {"$set": {"screenings": votes}})
    reports = world.admin.enable("p1")["families"]
    assert reports["project-screening"]["reason"] == "StatisticsScopeCapacityExceeded"
    world.stored(selections=["search-population@project"])
    assert_cleared_up(world)


def test_changes_that_cancel_out_across_the_frontier_count_once(world, monkeypatch):
    world.add_project(studies=12, enable=False)
    world.raw_vote("p1-0")
    count_next_range, ranges = ranged_recount.RangedRecount._count_next_range, []

    def swap(session):
        world.studies.update_one({"_id": "p1-0"}, {"$unset": {"screenings": ""}}, session=session)
        world.raw_vote("p1-9", session=session)

    def swap_after_the_first(recount):
        ranges.append(count_next_range(recount))
        if len(ranges) == 1:
            tools.in_transaction(world, swap)
        return ranges[-1]

    monkeypatch.setattr(ranged_recount.RangedRecount, "_count_next_range", swap_after_the_first)
    world.admin.enable("p1")
    assert len(ranges) > 2 and world.stored()[SCREENING]["started"] == 1
