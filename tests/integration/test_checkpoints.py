from datetime import UTC, datetime, timedelta

import pytest
from bson import ObjectId

from examples.orders import ORDERS
from tests.support import oracle
from tests.support.history import leading, manifests, page_ids, take
from tests.support.world import SCREENING, eventually
from truetally.core.errors import (
    CheckpointCapacityExceeded,
    HistoryCheckpointUnavailable,
    InvalidCommand,
    LeaseLost,
    StatisticsInclusionRecalculationInProgress,
    TruetallyError,
)
from truetally.mongo.driver import run_sync
from truetally.projector import Admin, job_runner
from truetally.projector.history import checkpoints, drafts
from truetally.projector.history.sweep import Sweep
from truetally.reader import SYSTEM, Bundle, Reader
from truetally.reader.history import Archive
from truetally.store import history, jobs

DAY = timedelta(days=1)


def triggers(world, project="p1"):
    return [it["trigger"] for it in manifests(world, tenant=project)]


def test_enable_leaves_a_checkpoint_of_every_scope_that_the_oracle_confirms(world):
    project = world.add_random_project("p1", seed=3, studies=40)
    [item] = world.reader.history("p1", caller=SYSTEM).items
    assert (item.read_source, item.trigger) == ("MaterializedCheckpoint", "backfill")
    wanted = oracle.all_selections(project)[:100]
    bundle = world.reader.checkpoint("p1", item.checkpoint_id, wanted, caller=SYSTEM)
    world.compare("p1", bundle)
    assert bundle.content_digest == world.reader.query("p1", wanted, caller=SYSTEM).content_digest


@pytest.mark.parametrize(("writers", "enable"), [("any", True), ("declared", True), ("any", False)])
def test_a_repeat_adds_nothing_and_a_change_shares_the_unchanged_pages(make_world, writers, enable):
    world = make_world(writers=writers)
    world.add_project(studies=3, enable=enable)
    first = take(world)
    assert first["created"] is not enable
    before = page_ids(world)
    world.raw_vote("p1-0")
    second, repeat = take(world), take(world)
    assert (second["created"], repeat["created"]) == (True, False)
    assert repeat["checkpoint_id"] == second["checkpoint_id"]
    assert 0 < len(page_ids(world) - before) < len(before) / 2
    items = world.reader.history("p1", SCREENING, caller=SYSTEM).items
    assert [item[SCREENING]["started"] for item in items] == [1, 0]


def test_repairs_leave_a_checkpoint_with_or_without_a_daemon(enabled):
    world = enabled
    world.store.rows.delete_many({})
    assert "Mismatch" in str(world.admin.audit("p1"))
    assert triggers(world) == ["backfill", "repair"]
    with world.projector():
        world.admin.set_switch("write", False)
        world.raw_vote("p1-0")
        world.admin.set_switch("write", True)
        eventually(lambda: triggers(world).count("repair") == 2)


def test_enabling_all_leaves_a_checkpoint_for_each_project(world):
    for name in ("a", "b", "c"):
        world.add_project(name, studies=1, enable=False)
    world.admin.enable_all()
    assert [triggers(world, name) for name in "abc"] == [["backfill"]] * 3


def test_one_daily_is_taken_for_each_changed_project_and_none_for_the_others(make_world):
    world = make_world(checkpoint_sweep_seconds=0.05)
    for name in ("idle", "deleted", "p1"):
        world.add_project(name, studies=2)
    world.raw_vote("deleted-0")
    world.projects.update_one({"_id": "deleted"}, {"$set": {"deleted_at": datetime.now(UTC)}})
    with world.projector():
        world.raw_vote("p1-0")
        eventually(lambda: "daily" in triggers(world))
    world.raw_vote("p1-1")
    world.admin.audit("p1")
    taken = history.observed_at(manifests(world, trigger="daily")[-1])
    with leading(world) as leader:
        for days, expected in ((0, 1), (1, 2), (2, 2)):
            Sweep(leader)(taken + days * DAY)
            assert triggers(world) == ["backfill", *["daily"] * expected]
    assert triggers(world, "idle") == triggers(world, "deleted") == ["backfill"]


@pytest.mark.parametrize("switch", ["write", "write:project-screening"])
def test_dailies_go_on_from_the_live_count_while_nothing_is_folded(enabled, switch):
    world, start = enabled, datetime.now(UTC)
    world.admin.set_switch(switch, False)
    world.add_project("never-built", studies=1)
    with leading(world) as leader:
        sweep = Sweep(leader)
        for day in (1, 2):
            world.raw_vote(f"p1-{day}")
            sweep(start + day * DAY)
        sweep(start + 3 * DAY)
    items = world.reader.history("p1", SCREENING, caller=SYSTEM).items
    assert [(it.trigger, it[SCREENING]["started"]) for it in items] == [
        ("daily", 2),
        ("daily", 1),
        ("backfill", 0),
    ]
    assert triggers(world, "never-built")


def test_none_is_taken_during_a_rewrite_and_the_daily_is_tried_again(enabled):
    world = enabled
    world.raw_vote("p1-0")
    fence = {"operation": "rewrite", "families": ["question-answers"], "effect": "unavailable"}
    world.store.tenants.update_one({"_id": "p1"}, {"$push": {"fences": fence}})
    with pytest.raises(StatisticsInclusionRecalculationInProgress):
        take(world)
    with leading(world) as leader:
        Sweep(leader)()
        assert len(world.reader.history("p1", caller=SYSTEM).items) == 1
        world.store.tenants.update_one({"_id": "p1"}, {"$set": {"fences": []}})
        Sweep(leader)()
    assert triggers(world) == ["backfill", "daily"]


def test_a_build_that_dies_leaves_nothing_and_the_next_leader_takes_it(enabled, monkeypatch):
    world, write = enabled, drafts.Draft.write
    before = page_ids(world)
    world.raw_vote("p1-0")

    def write_then_die(*arguments):
        write(*arguments)
        raise LeaseLost("died")

    with leading(world) as leader, monkeypatch.context() as patch:
        patch.setattr(drafts.Draft, "write", write_then_die)
        checkpoints.request_checkpoint(leader, "p1", "repair")
        checkpoints.request_checkpoint(leader, "p1", "repair")
        with pytest.raises(LeaseLost):
            checkpoints.run_requests(leader)
    assert (page_ids(world), triggers(world)) == (before, ["backfill"])
    with world.projector():
        eventually(lambda: triggers(world) == ["backfill", "repair"])


def test_an_oversized_checkpoint_is_refused_but_enable_succeeds(make_world):
    world = make_world(max_checkpoint_bytes=1000)
    world.add_project(studies=1)
    world.stored()
    with pytest.raises(CheckpointCapacityExceeded):
        take(world)
    assert (manifests(world), page_ids(world)) == ([], set())


def test_compaction_spares_readers_and_cursors_and_leaves_bounded_tombstones(make_world):
    world = make_world(max_checkpoints=4)
    world.add_project(studies=12)
    start = datetime.now(UTC)

    def take_on(leader, number):
        world.raw_vote(f"p1-{number}")
        checkpoints.take_owed(leader, "p1", daily=True, now=start + number * DAY)

    with leading(world) as leader:
        for number in (1, 2, 3):
            take_on(leader, number)
        page = world.reader.history("p1", SCREENING, caller=SYSTEM, limit=1)
        in_flight = Archive(world.store, *run_sync(world.reader._inner.enter("p1", SYSTEM)), [])
        second = manifests(world)[1]
        Sweep(leader)(start + 2000 * DAY)
        assert run_sync(in_flight.bundle(second))[SCREENING]["started"] == 1
        [newest] = manifests(world, compacted=None)
        assert page_ids(world) == set(history.pages_in(newest))
        rest = world.reader.history("p1", SCREENING, caller=SYSTEM, cursor=page.next_cursor)
        assert [item.reason for item in rest.items] == ["compacted"] * 3
        with pytest.raises(HistoryCheckpointUnavailable) as raised:
            world.reader.checkpoint("p1", second["_id"], caller=SYSTEM)
        assert raised.value.to_dict().items() >= {
            ("checkpoint_id", second["_id"]),
            ("observed_at", second["observed_at"]),
            ("reason", "compacted"),
        }
        for number in range(4, 12):
            take_on(leader, number)
    assert len(manifests(world, compacted=None)) == len(manifests(world, compacted=True)) == 4
    items = world.reader.history("p1", SCREENING, caller=SYSTEM).items
    assert sum(isinstance(item, Bundle) for item in items) == 4


def test_a_catalogue_without_settings_keeps_the_scopes_that_its_rows_list(database):
    shop, admin = ObjectId(), Admin(database, ORDERS)
    admin.init()
    order = {"shop": {"ref": shop}, "state": "paid", "placed": datetime(2026, 3, 1, tzinfo=UTC)}
    database.orders.insert_many({**order, "total": {"cents": 2**63 - 1}} for _ in range(4))
    admin.enable(shop)
    database.orders.delete_many({})
    with Reader(database, ORDERS) as reader:
        [item] = reader.history(shop, "sales@day:2026-03-01", caller=SYSTEM).items
        assert item.blocks[0].values["paid"] == {"orders": 4, "revenue_cents": 4 * (2**63 - 1)}


def test_jobs_that_cannot_succeed_fail_and_the_queue_moves_on(enabled, monkeypatch):
    world = enabled
    monkeypatch.setitem(job_runner.HANDLERS, "defective", lambda leader, job: 1 / 0)
    monkeypatch.setitem(job_runner.HANDLERS, "refused", lambda *_: world.database.command("nope"))
    queued = [run_sync(jobs.submit(world.store, kind, "p1")) for kind in ("defective", "refused")]
    with world.projector():
        with pytest.raises(InvalidCommand, match="no job of the kind"):
            world.admin.run_job("unheard-of", "p1")
        assert take(world)["checkpoint_id"]
        eventually(lambda: world.store.jobs.count_documents({"state": "failed"}) == 3)
    errors = [run_sync(jobs.find_job(world.store, job.id)).error for job in queued]
    assert [error["error"] for error in errors] == [TruetallyError.__name__] * 2
