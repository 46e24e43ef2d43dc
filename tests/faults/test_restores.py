"""The data files are put back to an earlier copy while readers and projectors keep running."""

import asyncio
import threading
import time
from contextlib import nullcontext

import pytest
from pymongo import AsyncMongoClient, monitoring

from tests.support import servers
from tests.support.bakery import SIZES, bakery_on
from tests.support.world import eventually
from truetally.projector import Projector
from truetally.reader import SYSTEM, AsyncReader, Reader
from truetally.reader.notifications.hub import Hub

slow = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[servers.single_member, pytest.param(servers.three_members, marks=slow)],
    ids=["one member", "three members"],
)
def deployment(request):
    with request.param() as deployment:
        yield deployment


@pytest.fixture
def bakery(deployment):
    with bakery_on(deployment) as bakery:
        bakery.open(10)
        yield bakery


def count(bakery):
    return sum(bakery.check()[SIZES].values())


def test_running_readers_forget_the_writes_that_a_restore_undid(deployment, bakery):
    with asyncio.Runner() as runner:
        client = AsyncMongoClient(bakery.uri)
        reader = AsyncReader(client[bakery.database.name], *bakery.parts[1:])

        def count_asynchronously():
            acknowledged = bakery.now()
            bundle = runner.run(reader.query("a", SIZES, caller=SYSTEM))
            return sum(bakery.compare(bundle, acknowledged)[SIZES].values())

        assert bakery.stored() == count_asynchronously() == 10
        with servers.restored_afterwards(deployment):
            bakery.orders.delete_many({})
            bakery.database.elsewhere.insert_one({})
            assert bakery.stored() == count_asynchronously() == 0
        # Before any write, the server's time is behind the one that the reader had reached.
        assert count_asynchronously() == 10
        bakery.add()
        assert count(bakery) == count_asynchronously() == 11
        bakery.await_stored()
        runner.run(reader.close())
        runner.run(client.close())


@pytest.mark.parametrize("is_copied_while_leading", [True, pytest.param(False, marks=slow)])
def test_a_running_projector_and_subscriber_carry_on_from_the_restored_data(
    deployment, bakery, is_copied_while_leading
):
    def is_folded(acknowledged):
        return eventually(lambda: bakery.check().projection_revision > acknowledged)

    if is_copied_while_leading:
        bakery.exits.enter_context(bakery.projector())
    notifications = bakery.exits.enter_context(bakery.reader.notifications("a", caller=SYSTEM))
    with servers.restored_afterwards(deployment):
        bakery.exits.enter_context(nullcontext() if is_copied_while_leading else bakery.projector())
        acknowledged = bakery.now()
        bakery.orders.delete_many({})
        is_folded(acknowledged)
        assert bakery.stored() == 0
        seen = bakery.check().as_of
    # The counts have changed, although nobody has written.
    while (notification := notifications.get(30)) and notification.revision <= seen:
        pass
    assert notification
    assert count(bakery) == 10
    acknowledged = bakery.now()
    bakery.add()
    assert count(bakery) == 11
    bakery.await_stored()
    is_folded(acknowledged)
    assert bakery.admin.audit("a")["families"]["sizes"]["result"] == "InParity"


def test_a_subscriber_hears_of_a_restore_that_comes_before_its_first_look(
    deployment, bakery, monkeypatch
):
    look, is_restored = Hub._look, threading.Event()

    async def look_late(hub, topics):
        is_restored.wait()
        return await look(hub, topics)

    monkeypatch.setattr(Hub, "_look", look_late)
    try:
        with servers.restored_afterwards(deployment):
            bakery.orders.delete_many({})
            heard = bakery.exits.enter_context(bakery.reader.notifications("a", caller=SYSTEM))
        assert count(bakery) == 10
    finally:
        is_restored.set()
    assert heard.get(30)


class HeldFold(monitoring.CommandListener):
    """Once armed, it holds the first transaction that follows a count of the orders."""

    def __init__(self):
        self.is_armed = self._has_counted = False
        self.is_held, self.released = threading.Event(), threading.Event()

    def started(self, event):
        self._has_counted |= self.is_armed and event.command.get("aggregate") == "orders"
        if self._has_counted and "startTransaction" in event.command:
            self.is_held.set()
            self.released.wait(120)

    def succeeded(self, event):
        pass

    failed = succeeded


def test_a_fold_that_was_counted_before_a_restore_is_not_committed_after_it(deployment):
    fold = HeldFold()
    with bakery_on(deployment, lease_seconds=60, heartbeat_seconds=600) as bakery:
        bakery.open(10)

        def add_and_fold():
            before = bakery.now()
            bakery.add()
            eventually(lambda: (bakery.check().projection_revision or "") > before)

        with Projector(*bakery.parts_with(event_listeners=[fold])).running():
            add_and_fold()
            # The work that follows a start moves the position too.
            time.sleep(3)
            with servers.restored_afterwards(deployment):
                fold.is_armed = True
                bakery.add(5)
                assert fold.is_held.wait(60)
            fold.released.set()
            add_and_fold()
        # The first reader has followed the changes itself, and has not read the rows again.
        with Reader(*bakery.parts) as reader:
            assert bakery.stored(reader) == 12
