"""A hooked write that is stopped at any point, or whose process forks."""

import asyncio
import gc
import multiprocessing
import signal
import sys
import threading
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from bson.errors import InvalidBSON
from pymongo import AsyncMongoClient, MongoClient
from pymongo.errors import OperationFailure

from tests.support.tools import TAPPED, Tap, blocked, failing
from tests.support.world import SCREENING
from truetally.core.errors import OperationTooOld
from truetally.hook import AsyncHook, Hook, Operation
from truetally.review import CATALOGUE
from truetally.review.commands import submit_vote


class SoftLimit(Exception):
    """As Celery raises from its signal handler."""


@contextmanager
def raising_at(call, kind):
    """Raises on entry to a function, where Python runs signal handlers. Yields where it did."""
    calls, places = count(), []

    def trace(frame, event, argument):
        # Python's own Condition keeps its lock if `__exit__` is stopped, and nothing can mend that.
        if frame.f_code.co_filename != threading.__file__ and next(calls) == call:
            places.append(frame.f_code.co_qualname)
            raise kind

    gc.disable()
    sys.settrace(trace)
    try:
        yield places
    finally:
        sys.settrace(None)
        gc.enable()


def own_database(world):
    return world.exits.enter_context(MongoClient(world.uri)).get_default_database()


def open_transactions(world):
    listing = [{"$currentOp": {"idleSessions": True}}, {"$match": {"transaction": {"$ne": None}}}]
    return world.database.client.admin.aggregate(listing).to_list()


def assert_whole_or_absent(world, name, place):
    # One snapshot, since a commit may be landing just now.
    with world.database.client.start_session(snapshot=True) as session:
        votes = world.studies.count_documents({"screenings.member_id": name}, session)
        assert votes == world.store.ledger.count_documents({"_id": name}, session), place


def vote_of(hook, name, **options):
    vote = {"$set": {"screenings": [{"member_id": name, "decision": "include"}]}}
    return hook.update("p1-0", vote, operation=name, **options)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", [SoftLimit, KeyboardInterrupt])
def test_an_exception_at_any_point_leaves_nothing_half_done_or_locked(world, kind, step):
    world.add_project(studies=1)
    hook = Hook(own_database(world), CATALOGUE)
    vote_of(hook, "first")
    for call in count(kind is SoftLimit, step):
        name = f"m-{call}"
        # The driver's decoder turns any exception into InvalidBSON.
        with suppress(kind, InvalidBSON), raising_at(call, kind) as places:
            vote_of(hook, name)
        if not places:
            break
        assert open_transactions(world) == [], places
        assert_whole_or_absent(world, name, places)
        vote_of(hook, name)
    assert call > 100
    # This reader counts from the ledger alone, so every entry's deltas are right too.
    declared = world.new_reader(writers="declared", max_pending_entries=10_000)
    assert world.stored(reader=declared)[SCREENING]["started"] == 1


def test_a_caller_that_catches_the_exception_cannot_commit_half_a_write(world):
    world.add_project(studies=1, enable=False)
    database = own_database(world)
    hook, commits = Hook(database, CATALOGUE), set()
    vote_of(hook, "first")
    for call in count(0, 7):
        name = f"m-{call}"
        with database.client.start_session() as session:
            session.start_transaction()
            database.projects.find_one(session=session)
            with suppress(SoftLimit, InvalidBSON), raising_at(call, SoftLimit) as places:
                vote_of(hook, name, session=session)
            try:
                session.commit_transaction()
                commits.add("done")
            except OperationFailure:
                commits.add("refused")
        assert_whole_or_absent(world, name, places)
        if not places:
            break
    assert commits == {"done", "refused"}


def test_a_caller_that_catches_a_refusal_cannot_commit_the_refused_write(world, client):
    world.add_project(studies=1, enable=False)
    horizon = {"$set": {"reclaimed_through": datetime.now(UTC)}}
    world.store.revisions.update_one({"_id": "p1"}, horizon, upsert=True)
    old = Operation(created_at=datetime.now(UTC) - timedelta(days=1))
    with client.start_session() as session, suppress(OperationFailure):
        session.start_transaction()
        with pytest.raises(OperationTooOld):
            world.hook.update("p1-0", {"$set": {"title": "Again"}}, operation=old, session=session)
        session.commit_transaction()
    assert "title" not in world.studies.find_one()


def test_a_caller_cannot_commit_a_write_whose_entry_was_refused(world):
    world.add_project(studies=1, enable=False)
    parts = Tap(world).parts
    with parts[0].client.start_session() as session:
        session.start_transaction()
        with failing(world, TAPPED, ["insert"], errorCode=13), pytest.raises(OperationFailure):
            vote_of(Hook(*parts), "m1", session=session)
        with pytest.raises(OperationFailure):
            session.commit_transaction()
    assert "screenings" not in world.studies.find_one()


def test_a_real_signal_during_the_commit_frees_the_document(world):
    def stop(number, frame):
        raise SoftLimit

    world.add_project(studies=1, enable=False)
    hook, previous = Hook(*Tap(world).parts), signal.signal(signal.SIGUSR1, stop)
    main = threading.main_thread().ident
    try:
        with failing(world, TAPPED, ["commitTransaction"], {"times": 1}, **blocked(2)) as hit:
            threading.Thread(
                target=lambda: (hit(), signal.pthread_kill(main, signal.SIGUSR1))
            ).start()
            with pytest.raises(SoftLimit):
                vote_of(hook, "stopped")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert open_transactions(world) == []
    assert_whole_or_absent(world, "stopped", "the commit")
    vote_of(hook, "stopped")


@pytest.mark.anyio
async def test_a_cancelled_task_leaves_nothing_half_done_or_locked(world):
    world.add_project(studies=1, enable=False)
    async with AsyncMongoClient(world.uri) as client:
        hook = AsyncHook(client.get_default_database(), CATALOGUE)
        await vote_of(hook, "first")
        for turns in count(1):
            name = f"m-{turns}"
            task = asyncio.create_task(vote_of(hook, name))
            for _ in range(turns):
                await asyncio.sleep(0)
                time.sleep(0.002)
            if not task.cancel():
                break
            await asyncio.wait([task])
            assert open_transactions(world) == []
            assert_whole_or_absent(world, name, turns)
    assert turns > 5


def test_a_hook_that_was_used_works_on_both_sides_of_a_fork(world):
    def cast(member):
        for number in range(10):
            hook.apply(submit_vote("p1", f"p1-{number}", member, "s1", "include"))

    world.add_project(studies=10)
    hook = Hook(*Tap(world).parts)
    cast("m1")
    children = [
        multiprocessing.get_context("fork").Process(target=cast, args=[it]) for it in ("m2", "m3")
    ]
    for child in children:
        child.start()
    cast("m4")
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0, 0]
    assert len(world.admin.ledger("p1", 100)) == 40
    profiles = world.stored(reader=world.new_reader(writers="declared"))[SCREENING]["profiles"]
    assert profiles == [{"includes": 4, "excludes": 0, "studies": 10}]


@pytest.mark.parametrize("is_refused", [False, True], ids=["as it is", "without bulkWrite"])
def test_a_vote_sends_its_entry_with_its_update_where_the_server_can(world, is_refused):
    world.add_project(studies=2)
    tap = Tap(world)
    hook = Hook(*tap.parts)
    with failing(world, TAPPED, ["bulkWrite"], "alwaysOn" if is_refused else "off", errorCode=115):
        hook.apply(submit_vote("p1", "p1-0", "m1", "s1", "include"))
        tap.commands.clear()
        hook.apply(submit_vote("p1", "p1-1", "m1", "s1", "include"), operation="counted")
    has_it = world.database.client.server_info()["versionArray"][0] >= 8 and not is_refused
    writes = ["bulkWrite"] if has_it else ["update", "insert"]
    assert [name for name, _ in tap.commands] == ["find", "find", *writes, "commitTransaction"]
    assert world.stored(reader=world.new_reader(writers="declared"))[SCREENING]["started"] == 2
