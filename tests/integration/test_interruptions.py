"""An exception may come between any two steps, from a signal's handler. Later answers are exact."""

import asyncio
import itertools
import signal
import threading
import time
from contextlib import suppress

import pymongo
import pytest
from bson.errors import InvalidBSON
from pymongo import AsyncMongoClient, monitoring

from tests.support.accidents import (
    Cancelled,
    Interrupted,
    Sweep,
    at_each_point,
    is_due_to,
    is_in_product,
    surviving,
)
from tests.support.bakery import SIZES, order
from tests.support.tools import meanwhile
from tests.support.world import eventually
from truetally.reader import SYSTEM, AsyncReader, Reader

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
KINDS = pytest.mark.parametrize("kind", [Interrupted, Cancelled])
STRIDES = pytest.mark.parametrize("stride", [47, pytest.param(1, marks=pytest.mark.slow)])
HANG_SECONDS = 30


def assert_no_deadline_is_left():
    """It would fail the application's own calls in this thread from then on."""
    assert pymongo._csot.get_timeout() is None


@STRIDES
@KINDS
@pytest.mark.parametrize("state", ["warm", "new", "live"])
def test_a_read_may_be_interrupted_at_any_point(bakery, state, kind, stride):
    sweep = Sweep(kind, stride)
    with bakery.projector():
        while not sweep.is_done:
            reader = Reader(*bakery.parts) if state == "new" else bakery.reader
            bakery.churn()
            acknowledged, bundle = bakery.now(), None
            with sweep.run():
                bundle = reader.query("a", SIZES, caller=SYSTEM, live=state == "live")
            if bundle:
                bakery.compare(bundle, acknowledged)
            assert_no_deadline_is_left()
            bakery.stored(reader)
            if state == "live":
                bakery.check(reader, live=True)
            if state == "new":
                reader.close()
    assert len(sweep.points) > 200 / stride


@STRIDES
def test_other_threads_and_subscribers_carry_on_when_a_read_is_interrupted(bakery, stride):
    sweep = Sweep(Interrupted, stride)

    def read(number):
        bakery.check(live=number % 3 == 0)

    with (
        bakery.projector(),
        bakery.reader.notifications("a", caller=SYSTEM) as notifications,
        meanwhile(read),
        meanwhile(read),
    ):
        for live in (False, True):
            sweep.is_done = False
            while not sweep.is_done:
                before = bakery.now()
                bakery.add()
                with sweep.run():
                    bakery.reader.query("a", SIZES, caller=SYSTEM, live=live)
                bakery.check(live=live)
                while notifications.get(HANG_SECONDS).revision <= before:
                    pass
    bakery.stored()
    assert len(sweep.points) > 200 / stride


@STRIDES
def test_subscribing_may_be_interrupted_at_any_point(bakery, stride):
    sweep = Sweep(Cancelled, stride)
    with bakery.projector():
        while not sweep.is_done:
            with Reader(*bakery.parts) as reader:
                bakery.stored(reader)
                with sweep.run():
                    reader.notifications("a", caller=SYSTEM)
                with reader.notifications("a", caller=SYSTEM) as notifications:
                    bakery.add()
                    assert notifications.get(HANG_SECONDS)
    assert len(sweep.points) > 50 / stride


@STRIDES
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.anyio
async def test_an_async_read_may_be_interrupted_at_any_point_beside_others(bakery, live, stride):
    sweep = Sweep(Interrupted, stride)

    def query():
        return reader.query("a", SIZES, caller=SYSTEM, live=live)

    async def victim():
        task = asyncio.current_task()
        with sweep.run(lambda: asyncio.current_task() is task):
            await query()

    async with (
        AsyncMongoClient(bakery.uri) as client,
        AsyncReader(client[bakery.database.name], *bakery.parts[1:]) as reader,
    ):
        with bakery.projector():
            while not sweep.is_done:
                await query()
                bakery.churn()
                acknowledged = bakery.now()
                async with asyncio.timeout(HANG_SECONDS):
                    _, *bundles = await asyncio.gather(victim(), query(), query())
                for bundle in bundles:
                    bakery.compare(bundle, acknowledged)
    assert len(sweep.points) > 200 / stride


class Canceller(monitoring.CommandListener):
    """Cancels a task as one of its commands is sent, or is answered."""

    task, steps_left = None, 0

    def started(self, event):
        if asyncio.current_task() is self.task:
            self.steps_left -= 1
            if self.steps_left == 0:
                self.task.cancel()

    succeeded = failed = started


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.anyio
async def test_an_async_read_may_be_cancelled_at_any_command_beside_others(bakery, is_warm):
    canceller = Canceller()

    def query():
        return reader.query("a", SIZES, caller=SYSTEM)

    async with AsyncMongoClient(bakery.uri, event_listeners=[canceller]) as client:
        for step in itertools.count(1):
            async with AsyncReader(client[bakery.database.name], *bakery.parts[1:]) as reader:
                if is_warm:
                    await query()
                bakery.churn()
                acknowledged = bakery.now()
                canceller.task, canceller.steps_left = asyncio.create_task(query()), step
                async with asyncio.timeout(HANG_SECONDS):
                    bakery.compare(await asyncio.create_task(query()), acknowledged)
                    with suppress(asyncio.CancelledError):
                        await canceller.task
                    bakery.add()
                    acknowledged = bakery.now()
                    assert bakery.compare(await query(), acknowledged).read_source == "Materialized"
            if canceller.steps_left > 0:
                break
    assert step > 4


def test_real_signals_during_reads_with_many_events_waiting(bakery):
    bakery.add(300)
    rng, interrupted, is_armed = bakery.rng, [], False

    def handler(number, frame):
        is_waiting = frame.f_globals["__name__"] == "pymongo.network_layer"
        if is_armed and (is_waiting or is_in_product(frame)):
            interrupted.append(frame.f_code.co_name)
            raise Interrupted

    def timed_read():
        bakery.churn()
        started = time.monotonic()
        bakery.reader.query("a", SIZES, caller=SYSTEM)
        return time.monotonic() - started

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with bakery.projector():
            while len(interrupted) < 20:
                arguments = threading.get_ident(), signal.SIGUSR1
                timer = threading.Timer(
                    rng.uniform(0, timed_read()), signal.pthread_kill, arguments
                )
                bakery.churn()
                timer.start()
                with surviving(Interrupted):
                    is_armed = True
                    bakery.reader.query("a", SIZES, caller=SYSTEM)
                is_armed = False
                timer.join()
                assert_no_deadline_is_left()
                assert bakery.stored() == 310
    finally:
        signal.signal(signal.SIGUSR1, before)


@STRIDES
@KINDS
def test_a_hooked_write_that_is_interrupted_at_any_point_and_repeated_counts_once(
    bakery, kind, stride
):
    key = bakery.orders.find_one()["_id"]
    # This reader goes by the ledger's entries, so it shows a wrong one.
    declared = Reader(*bakery.parts[:2], bakery.config.model_copy(update={"writers": "declared"}))
    sweep, writes = Sweep(kind, stride), 0
    with declared:
        while not sweep.is_done:
            writes += 1
            change = {"$set": order(bakery.rng), "$inc": {"writes": 1}}
            with sweep.run():
                bakery.hook.update(key, change, operation=f"write-{writes}")
            assert not open_transactions(bakery), sweep.points[-1]
            bakery.hook.update(key, change, operation=f"write-{writes}")
            assert bakery.orders.find_one(key)["writes"] == writes
            bakery.stored()
            bakery.stored(declared)
    assert len(sweep.points) > 100 / stride
    with bakery.projector():
        eventually(lambda: not any(it.get("pending") for it in bakery.admin.ledger("a")))
    bakery.stored()


def open_transactions(bakery):
    """One that was left open would hold its document for a minute."""
    listing = [
        {"$currentOp": {"idleSessions": True}},
        {"$match": {"transaction.timeOpenMicros": {"$exists": True}}},
    ]
    return bakery.database.client.admin.aggregate(listing).to_list()


def test_an_interruption_inside_the_decoder_leaves_later_answers_exact(world):
    def visit(point):
        if point[-1] == "plain_number" and point[0].endswith("footprint.py"):
            raise Interrupted

    world.add_project(studies=2)
    world.stored()
    answer = {"question_id": "q1", "stage_id": "s1", "version": 1.0}
    world.studies.update_one({}, {"$set": {"answers": [answer]}})
    with pytest.raises(InvalidBSON) as caught, at_each_point(visit):
        world.reader.query("p1", caller=SYSTEM)
    assert is_due_to(caught.value, Interrupted)
    world.stored()
