"""The projector is killed, paused, slow or absent."""

import signal
import time

import pytest
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests.support import tools
from tests.support.tools import PROCESS, TAPPED, Tap, blocked, failing
from tests.support.world import SCREENING, eventually, fail_point, vote
from truetally.core.errors import LeaseLost
from truetally.hook.operations import Operations
from truetally.mongo.driver import run_sync
from truetally.projector import Projector
from truetally.projector.leader import Leader
from truetally.projector.term import Term
from truetally.store import lease, position
from truetally.store.lease import Holder
from truetally.store.operations.leases import take_over
from truetally.store.operations.records import Record, records
from truetally.store.store import DatabaseStore

VOTE = {"$push": {"screenings": vote("m1", "include")}}


@pytest.mark.parametrize("step", ["first event", "before commit", "in commit", "after commit"])
def test_a_killed_projector_loses_and_doubles_nothing(make_world, step):
    world = make_world(lease_seconds=1.5)
    world.add_project(studies=3)
    before = tools.states(world)
    commands, collection = {
        "first event": (["getMore"], None),
        "before commit": (["update"], world.store.revisions),
        "in commit": (["commitTransaction"], None),
        "after commit": (["getMore"], None),
    }[step]
    world.hook.update("p1-0", VOTE)
    world.raw_vote("p1-1")
    if step == "after commit":
        process = world.spawn("run")
        world.await_fold()
    with failing(world, PROCESS, commands, on=collection, **blocked(0.5)) as hit:
        if step != "after commit":
            process = world.spawn("run")
        hit()
        process.kill()
        process.wait()
    world.raw_vote("p1-2")
    assert world.stored()[SCREENING]["started"] == 3
    with world.projector():
        world.await_fold()
        assert tools.states(world) == before
        tools.assert_in_parity(world)
    assert world.store.ledger.count_documents({"pending": "p1"}) == 0


def test_a_leader_paused_in_a_transaction_is_replaced_and_stands_by_on_waking(make_world):
    world = make_world(lease_seconds=1.5)
    world.add_project(studies=3)
    world.raw_vote("p1-0")
    with failing(world, PROCESS, ["update"], on=world.store.revisions, **blocked(0.5)) as hit:
        process = world.spawn("run")
        hit()
        process.send_signal(signal.SIGSTOP)
    with world.projector():
        world.await_fold()
        process.send_signal(signal.SIGCONT)
        world.raw_vote("p1-1")
        tools.assert_in_parity(world)
    tools.await_leader(world, process)
    world.raw_vote("p1-2")
    tools.assert_in_parity(world)


def test_a_dead_leaders_transaction_is_ended_though_many_successors_died_too(make_world):
    world = make_world(lease_seconds=0.1)
    with world.database.client.start_session() as session:
        token = eventually(lambda: run_sync(lease.acquire(world.store, Holder("dead"), session)))
        session.start_transaction()
        assert run_sync(position.is_current(world.store, session, token))
        refusal = {"failCommands": ["findAndModify"], "errorCode": 8, "appName": "doomed"}
        for number in range(6):
            with MongoClient(world.uri, appname="doomed") as client:
                store = DatabaseStore(client.get_default_database(), world.config)
                eventually(lambda: run_sync(lease.read_holder(world.store)) is None)
                # It gets the lease, and no further.
                with (
                    fail_point(world.database.client, "failCommand", {"skip": 1}, **refusal),
                    pytest.raises(OperationFailure),
                ):
                    Term.elect(store, Holder(f"successor {number}"))
        eventually(lambda: run_sync(lease.read_holder(world.store)) is None)
        assert Term.elect(world.store, Holder("survivor"))


def test_an_operation_is_taken_over_though_the_majority_is_slow_to_confirm_it(world):
    world.add_project(studies=1)
    operations = Operations(*world.parts)
    operations.open_fence("p1", operation_id="fence")
    seen = Record(records(world.store).find_one({"_id": "fence"}))
    late = {"code": 50, "errmsg": "late", "errInfo": {"wtimeout": True}}
    store = Operations(*Tap(world).parts).store
    with failing(world, TAPPED, ["findAndModify"], {"times": 1}, writeConcernError=late):
        taken = run_sync(take_over(store, seen, 5, None))
    assert taken and taken["generation"] > seen["generation"]


@pytest.mark.parametrize("dropped", [False, True], ids=["expired", "database dropped"])
def test_the_commit_of_a_replaced_leader_is_rejected(make_world, dropped):
    world = make_world(lease_seconds=0.3)
    with tools.term(world.store) as old:
        if dropped:
            world.database.client.drop_database(world.database)
            world.admin.init()
        new = eventually(lambda: Leader.elect(world.store, "successor"))
        with pytest.raises(LeaseLost):
            old.transact(lambda session: world.store.rows.insert_one({}, session=session))
        new.resign()
    assert world.store.rows.count_documents({}) == 0


def test_a_lease_that_ran_out_is_not_used_again_though_nobody_took_it(make_world):
    world = make_world(lease_seconds=2)
    leader = Leader.elect(world.store, "only")
    leader.term.renew()
    leader.transact(lambda session: world.store.rows.insert_one({}, session=session))
    time.sleep(2.1)
    with pytest.raises(LeaseLost):
        leader.term.renew()
    with pytest.raises(LeaseLost):
        leader.transact(lambda session: world.store.rows.insert_one({}, session=session))
    leader.resign()
    assert world.store.rows.count_documents({}) == 1


def test_the_lease_expires_early_enough_for_a_takeover_within_its_period(make_world):
    world = make_world(lease_seconds=100)
    with tools.term(world.store):
        left = {"$project": {"ms": {"$subtract": ["$expires_at", "$$NOW"]}}}
        [lease] = world.store.projector.aggregate([{"$match": {"_id": "lease"}}, left])
        assert Leader.elect(world.store, "standby") is None
    assert 0 < lease["ms"] <= 80_000


def test_lag_is_unknown_before_a_start_and_rises_while_the_fold_fails(world):
    world.add_project(studies=1)
    projector = Projector(*Tap(world).parts)
    health = projector.health
    assert (health.lag_seconds, health.is_ready) == (None, False)
    with projector.running():
        eventually(lambda: health.lag_seconds is not None and health.is_ready)
        with failing(world, TAPPED, ["find"], on=world.store.rows, errorCode=13):
            world.raw_vote("p1-0")
            eventually(lambda: health.lag_seconds > 1.5 and health.problem)
            world.stored()
        eventually(lambda: health.lag_seconds < 1 and health.is_ready)
    assert health.lag_seconds is None


def test_lag_rises_while_the_stream_is_blocked(world):
    projector = Projector(*Tap(world).parts)
    with projector.running():
        eventually(lambda: projector.health.lag_seconds is not None)
        with failing(world, TAPPED, ["getMore"], **blocked(2)):
            eventually(lambda: projector.health.lag_seconds > 1)


def test_a_failing_task_stays_reported_while_the_stream_is_healthy(world):
    world.add_project(studies=1)
    projector = Projector(*Tap(world).parts)
    with projector.running():
        with failing(world, TAPPED, ["find"], on=world.store.jobs, errorCode=13):
            eventually(lambda: projector.health.problem)
            for _ in range(3):
                world.await_fold()
                assert "refused this user" in projector.health.problem
                assert not projector.health.is_ready
        eventually(lambda: projector.health.is_ready)


@pytest.mark.slow
@pytest.mark.parametrize("absence", ["pause", "kill"])
def test_shutdown_ends_while_the_server_is_away(absence):
    with tools.own_world() as world:
        world.add_project(studies=1)
        process = tools.await_leader(world, world.spawn("run"))
        with failing(world, PROCESS, ["commitTransaction"], **blocked(1)) as hit:
            world.raw_vote("p1-0")
            hit()
        getattr(world.server, absence)()
        try:
            process.terminate()
            assert process.wait(45) == 0
        finally:
            world.server.resume()
            world.server.start()


@pytest.mark.slow
def test_every_part_recovers_after_the_server_was_down_longer_than_the_driver_retries():
    with tools.own_world() as world:
        world.add_project(studies=3)
        process = tools.await_leader(world, world.spawn("run"))
        world.stored()
        before = tools.eras(world)
        world.server.stop()
        time.sleep(15)
        world.server.start()
        world.hook.update("p1-0", VOTE)
        world.await_fold()
        assert world.await_stored()[SCREENING]["started"] == 1
        assert (process.poll(), tools.eras(world)) == (None, before)
