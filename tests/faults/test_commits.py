"""Lost replies, transient errors, races and transactions that do not fit."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest

from tests.support import tools
from tests.support.tools import TAPPED, UNCONFIRMED, Tap, failing
from tests.support.world import SCREENING, eventually, vote
from truetally.core.errors import CommitUnknown, DocumentNotFound, OperationTooOld
from truetally.hook import Hook, Operation
from truetally.projector import Projector
from truetally.projector.fold import Fold
from truetally.projector.retention import reclaim_receipts
from truetally.reader import Reader

VOTE = {"$push": {"screenings": vote("m1", "include")}}
COMMIT = ["commitTransaction"]
FAULTS = {
    "write conflict": (["update", "findAndModify"], {"errorCode": 112}),
    "connection lost in a write": (["update", "findAndModify"], {"closeConnection": True}),
    "commit aborted": (COMMIT, {"errorCode": 251}),
    "commit never arrives": (COMMIT, {"closeConnection": True}),
    "commit unconfirmed": (COMMIT, UNCONFIRMED),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_hook_and_fold_take_effect_once_through_a_fault(world, fault):
    world.add_project(studies=3)
    (commands, data), tap, before = FAULTS[fault], Tap(world), tools.states(world)
    with failing(world, TAPPED, commands, {"times": 2}, **data) as hit:
        Hook(*tap.parts).update("p1-0", VOTE)
        hit()
    assert len(world.studies.find_one({"_id": "p1-0"})["screenings"]) == 1
    with Projector(*tap.parts).running():
        world.await_fold()
        with failing(world, TAPPED, commands, {"times": 2}, **data) as hit:
            world.raw_vote("p1-1")
            hit()
            world.await_fold()
        assert tools.states(world) == before
        tools.assert_in_parity(world)


@pytest.mark.parametrize("fault", ["write conflict", "connection lost in a write"])
def test_a_write_sent_with_its_entry_takes_effect_once_through_a_fault(world, fault):
    world.add_project(studies=1, enable=False)
    hook = Hook(*Tap(world).parts)
    hook.delete("p1-0")
    with failing(world, TAPPED, ["bulkWrite", "insert"], {"times": 2}, **FAULTS[fault][1]) as hit:
        hook.insert({"project_id": "p1"})
        hit()
    assert (world.studies.count_documents({}), len(world.admin.ledger("p1"))) == (1, 2)


def test_a_commit_that_stays_unknown_is_typed_and_does_not_end_the_projector(make_world):
    world = make_world(transaction_retry_seconds=0.2)
    world.add_project(studies=3)
    tap = Tap(world)
    hook, projector = Hook(*tap.parts), Projector(*tap.parts)
    with projector.running():
        world.await_fold()
        with failing(world, TAPPED, COMMIT, **UNCONFIRMED):
            with pytest.raises(CommitUnknown):
                hook.update("p1-0", VOTE, operation="once")
            eventually(
                lambda: isinstance(projector.trouble, CommitUnknown) or world.raw_vote("p1-1")
            )
        assert hook.update("p1-0", VOTE, operation="once").replayed
        tools.assert_in_parity(world)


@pytest.mark.parametrize("code", [50, 100], ids=["time limit", "unsatisfiable write concern"])
def test_a_commit_is_not_asked_for_again_where_that_cannot_help(world, code):
    world.add_project(studies=1, enable=False)
    tap, error = Tap(world), {"code": code, "errmsg": "injected"}
    with failing(world, TAPPED, COMMIT, writeConcernError=error), pytest.raises(CommitUnknown):
        Hook(*tap.parts).update("p1-0", VOTE)
    assert tap.count("commitTransaction") == 1


def test_a_raw_write_retried_by_the_driver_counts_once_and_holds_up_no_wait(world):
    world.add_project(studies=1)
    tap, lost = Tap(world), {"code": 6, "errmsg": "the reply is lost"}
    retryable = {"writeConcernError": lost, "errorLabels": ["RetryableWriteError"]}
    with failing(world, TAPPED, ["update"], {"times": 1}, **retryable):
        tap.parts[0].studies.update_one({"_id": "p1-0"}, VOTE)
    assert tap.count("update") == 2
    assert len(world.studies.find_one()["screenings"]) == 1
    assert world.stored()[SCREENING]["started"] == 1
    tools.assert_in_parity(world)


def test_callers_that_race_to_make_one_change_count_it_once(world):
    world.add_project(studies=10)
    together = Barrier(2)

    def race(_):
        deleted = 0
        for number in range(5):
            together.wait(60)
            world.hook.update(f"p1-{number + 5}", VOTE, operation=f"vote-{number}")
            together.wait(60)
            try:
                deleted += bool(world.hook.delete(f"p1-{number}"))
            except DocumentNotFound:
                continue
        return deleted

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(race, range(2))) == 5
    assert [len(it["screenings"]) for it in world.studies.find()] == [1] * 5
    assert world.stored(reader=world.new_reader(writers="declared"))[SCREENING]["total"] == 5
    tools.assert_in_parity(world)


def test_thousands_of_events_count_once_and_half_a_transaction_is_never_seen(make_world):
    world = make_world(max_fold_events=100)
    world.add_project()
    eras, totals = tools.eras(world), set()

    def insert(session=None):
        studies = ({"project_id": "p1", "search_id": "x1"} for _ in range(2_500))
        world.studies.insert_many(studies, session=session)

    def read(_):
        totals.add(world.check(selections=[SCREENING])[SCREENING]["total"])

    with tools.meanwhile(read, pause=0.05):
        for _ in range(2):
            with world.projector():
                tools.in_transaction(world, insert)
    assert totals <= {0, 2_500, 5_000}
    for _ in range(2):
        with world.projector():
            insert()
    with world.projector():
        world.await_fold()
    assert world.await_stored(selections=[SCREENING])[SCREENING]["total"] == 10_000
    assert tools.eras(world) == eras


def crowd(size):
    return {"$set": {"screenings": [vote(f"member-{n}", "include") for n in range(size)]}}


def test_folds_shrink_when_each_event_touches_thousands_of_buckets(make_world):
    world = make_world(max_fold_rows=2_000)
    world.add_project(studies=3)
    before, folds = tools.states(world), tools.metric("fold_seconds_count")
    for number in range(3):
        votes = [vote(f"member-{number}-{n}", "include") for n in range(700)]
        world.studies.update_one({"_id": f"p1-{number}"}, {"$set": {"screenings": votes}})
    with world.projector():
        world.await_fold()
    assert world.store.rows.count_documents({}) > 4_000
    assert tools.metric("fold_seconds_count") - folds >= 3
    assert tools.states(world) == before
    world.await_stored(selections=[SCREENING])


def test_one_transaction_with_too_many_rows_rebuilds_only_its_projects(make_world):
    world = make_world(max_fold_rows=50)
    world.add_project("p1", studies=1)
    world.add_project("p2", studies=1)
    mine, others = tools.states(world, "p1"), tools.states(world, "p2")
    world.hook.update("p1-0", crowd(100))
    with world.projector():
        world.await_fold()
        world.await_stored(reader=world.new_reader(writers="declared"))
        tools.assert_in_parity(world)
    assert (tools.states(world, "p1") != mine, tools.states(world, "p2")) == (True, others)


def test_one_transaction_with_too_many_entries_is_settled_outside_a_transaction(make_world):
    world = make_world(max_fold_rows=20)
    world.add_project(studies=30)
    tools.in_transaction(
        world, lambda it: [world.hook.update(f"p1-{n}", VOTE, session=it) for n in range(30)]
    )
    with world.projector():
        eventually(lambda: tools.cause(world) == "transaction-too-large")
        world.await_stored(reader=world.new_reader(writers="declared"))
    assert world.store.ledger.count_documents({"pending": "p1"}) == 0


@pytest.mark.slow
def test_a_fold_that_outlives_the_transaction_lifetime_shrinks(monkeypatch):
    write, sizes = Fold.write, []

    def slow_write(fold, session):
        sizes.append(len(fold._span.events))
        time.sleep(3 if sizes[-1] > 4 else 0)
        write(fold, session)

    limit = {"transactionLifetimeLimitSeconds": 1}
    with tools.own_world(parameters=limit, transaction_retry_seconds=3600) as world:
        world.add_project(studies=6)
        before = tools.states(world)
        for number in range(6):
            world.raw_vote(f"p1-{number}")
        monkeypatch.setattr(Fold, "write", slow_write)
        with world.projector():
            world.await_fold()
        assert max(sizes) >= 6
        assert tools.states(world) == before
        world.stored(reader=world.new_reader())


def test_a_fold_that_always_fails_is_replaced_by_a_recount(world):
    world.add_project(studies=2)
    world.hook.update("p1-0", VOTE)
    with (
        failing(world, TAPPED, ["find"], on=world.store.rows, errorCode=2),
        Projector(*Tap(world).parts).running(),
    ):
        eventually(lambda: tools.cause(world) == "stream-stalled")
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1


def test_a_bundle_whose_snapshot_fails_is_read_again_as_a_whole(world):
    world.add_project(studies=3)
    tap = Tap(world)
    reader = world.exits.enter_context(Reader(*tap.parts))
    tap.before("aggregate", world.store.rows, lambda: world.raw_vote("p1-0"))
    # SnapshotUnavailable, which a read gets after an index build.
    with failing(world, TAPPED, ["aggregate"], {"times": 1}, world.store.rows, errorCode=246):
        assert world.stored(reader=reader)[SCREENING]["started"] == 1


@pytest.mark.parametrize("document", [{"project_id": "p1"}, {}], ids=["project", "no project"])
def test_a_repeat_after_its_receipt_was_reclaimed_is_refused(make_world, document):
    world = make_world(min_receipt_seconds=0, receipt_days=1e-9)
    world.studies.insert_one({"_id": "s", **document})
    first = Operation(created_at=datetime.now(UTC) - timedelta(seconds=1))
    world.hook.update("s", {"$inc": {"n": 1}}, operation=first)
    for _ in range(4):
        world.hook.update("s", {"$inc": {"n": 1}})
    with tools.term(world.store) as leader:
        reclaim_receipts(leader)
    assert world.store.ledger.count_documents({}) <= 2
    with pytest.raises(OperationTooOld):
        world.hook.update("s", {"$inc": {"n": 1}}, operation=first)
    assert world.studies.find_one()["n"] == 5
