from datetime import UTC, datetime, timedelta

import pytest
from pymongo import MongoClient

from tests.support import servers
from tests.support.world import World, eventually
from truetally.core.errors import OperationConflict, OperationTooOld
from truetally.hook import Operation
from truetally.hook.operations import Operations
from truetally.mongo.driver import run_sync
from truetally.projector.leader import Leader
from truetally.projector.retention import reclaim_receipts
from truetally.review import CATALOGUE
from truetally.review.commands import submit_vote
from truetally.review.operations import delete_project
from truetally.store import jobs
from truetally.store.store import Store


def write(world, name, project="p1", days_ago=0):
    """A hooked write that moves no count, so its receipt is not pending."""
    when = datetime.now(UTC) - timedelta(days=days_ago)
    operation = Operation(name, created_at=when)
    world.hook.update(f"{project}-0", {"$set": {"title": name}}, operation=operation)
    world.store.ledger.update_one({"_id": name}, {"$set": {"recorded_at": when}})
    return operation


def kept_after_reclaiming(world, **settings):
    store = Store(world.database, CATALOGUE, world.config.model_copy(update=settings))
    leader = Leader.elect(store, "test")
    reclaim_receipts(leader)
    leader.resign()
    return set(world.store.ledger.distinct("_id"))


def test_receipts_go_by_age_unless_pending_or_pinned(world):
    world.add_project(studies=1, enable=False)
    old = write(world, "old", days_ago=91)
    for name, days in {"young": 89, "pending": 92, "pinned": 92}.items():
        write(world, name, days_ago=days)
    world.store.ledger.update_one({"_id": "pending"}, {"$set": {"pending": ["p1"]}})
    world.store.ledger.update_one({"_id": "pinned"}, {"$set": {"pinned": "import"}})
    assert kept_after_reclaiming(world) == {"young", "pending", "pinned"}
    with pytest.raises(OperationTooOld):
        world.hook.update("p1-0", {"$set": {"title": "old"}}, operation=old)


def test_receipts_go_by_number_in_each_project(make_world):
    world = make_world(max_receipts=2)
    for project in ("p1", "p2"):
        world.add_project(project, studies=1, enable=False)
    write(world, "other", "p2", days_ago=9)
    for days in (4, 3, 2, 1):
        write(world, f"day-{days}", days_ago=days)
    kept_after_reclaiming(world)
    listed = {it["operation"] for project in ("p1", "p2") for it in world.admin.ledger(project)}
    assert listed == {"other", "day-2", "day-1"}


def test_a_plain_id_is_not_applied_again_within_receipt_days_however_busy_the_project(make_world):
    world = make_world(max_receipts=2, min_receipt_seconds=0)
    world.add_project(studies=1, enable=False)

    def cast(decision, operation=None):
        return world.hook.apply(
            submit_vote("p1", "p1-0", "m1", "s1", decision), operation=operation
        )

    first = cast("include", "request-1")
    for _ in range(4):
        cast("exclude")
    world.store.ledger.update_many({}, {"$unset": {"pending": ""}})
    assert len(kept_after_reclaiming(world)) <= 3
    assert "request-1" not in {it["operation"] for it in world.admin.ledger("p1")}
    assert cast("include", "request-1") == first
    assert world.studies.find_one()["screenings"][0]["decision"] == "exclude"
    with pytest.raises(OperationConflict):
        cast("exclude", "request-1")


def test_a_receipt_that_was_pushed_out_goes_at_its_age_or_with_its_project(make_world):
    world = make_world(max_receipts=1)
    world.add_project(studies=1, enable=False)
    old, *_ = (write(world, f"day-{days}", days_ago=days) for days in (3, 2, 1))
    assert kept_after_reclaiming(world) == {"day-3", "day-2", "day-1"}
    assert kept_after_reclaiming(world, receipt_days=2.5) == {"day-2", "day-1"}
    with pytest.raises(OperationTooOld):
        world.hook.update("p1-0", {"$set": {"title": "day-3"}}, operation=old)
    world.hook.apply(delete_project("p1"))
    Operations(world.database, CATALOGUE).purge("p1")
    assert world.store.ledger.count_documents({}) == 0


def test_the_server_expires_finished_jobs_and_old_evidence(monkeypatch):
    monkeypatch.delenv("TRUETALLY_TEST_SHARD_KEY", raising=False)
    parameters = {"ttlMonitorSleepSecs": 1}
    with servers.single_member(parameters=parameters) as it, MongoClient(it.uri) as client:
        world = World(client.shop, servers.with_database(it.uri, "shop"))
        store, mismatches = world.store, world.store.own("mismatches")
        world.add_project(studies=1)
        store.rows.delete_many({})
        world.admin.audit("p1")
        waiting = {run_sync(jobs.submit(store, "rebuild", "p1")).id for _ in range(3)}
        young = mismatches.find_one()["_id"]
        ages = {store.jobs: ("finished_at", 8), mismatches: ("found_at", 91)}
        assert mismatches.count_documents({}) > 1 and len(waiting) == 1
        for collection, (field, days) in ages.items():
            earlier = {"$subtract": [f"${field}", days * 86_400_000]}
            dated = {field: {"$type": "date"}, "_id": {"$ne": young}}
            assert collection.update_many(dated, [{"$set": {field: earlier}}]).modified_count
        eventually(lambda: mismatches.distinct("_id") == [young])
        eventually(
            lambda: store.jobs.count_documents({"kind": {"$in": ["audit", "backfill"]}}) == 0
        )
        assert waiting <= set(store.jobs.distinct("_id"))
        world.exits.close()
