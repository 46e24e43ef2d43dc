"""Failures after which PyMongo's change stream would resume, and tell nobody."""

import threading
import time
from contextlib import ExitStack

import pytest
from pymongo import monitoring

from tests.support import servers
from tests.support.bakery import bakery_on, order
from tests.support.tools import TAPPED, failing
from tests.support.world import eventually, fail_point
from truetally.cli.local.replica_set import connect_directly
from truetally.projector import Projector
from truetally.reader import Reader

# More than any one batch of events.
LARGE = 6_000


class Batches(monitoring.CommandListener):
    """Runs `action` once, after a batch that holds the start of a large transaction."""

    def __init__(self, action):
        self._action = action
        self.has_acted, self.has_reopened = threading.Event(), threading.Event()

    def succeeded(self, event):
        cursor = event.reply.get("cursor", {})
        if "postBatchResumeToken" not in cursor:
            return
        if self.has_acted.is_set():
            self.has_reopened.set()
        elif len(cursor.get("firstBatch") or cursor.get("nextBatch", ())) > 500:
            self._action()
            self.has_acted.set()

    def started(self, event):
        pass

    failed = started


def insert_in_one_transaction(bakery, count):
    orders = [order(bakery.rng) for _ in range(count)]
    with bakery.database.client.start_session() as session:
        session.with_transaction(lambda it: bakery.orders.insert_many(orders, session=it))


def assert_stored_rows_hold(bakery, count, since):
    with Reader(*bakery.parts) as reader:
        eventually(lambda: (bakery.check(reader).projection_revision or "") > since)
        assert bakery.stored(reader) == count
    assert bakery.admin.audit("a")["families"]["sizes"]["result"] == "InParity"


@pytest.mark.slow
@pytest.mark.parametrize("count", [3_000, LARGE])
def test_a_failover_in_the_middle_of_a_transactions_events_loses_none(count):
    with servers.three_members() as members, bakery_on(members, lease_seconds=60) as bakery:
        bakery.open(2)
        primary = members.primary()
        batches = Batches(primary.kill)
        # Before it resumes, the driver waits this long to close its cursor on the dead member.
        parts = bakery.parts_with(event_listeners=[batches], serverSelectionTimeoutMS=5_000)
        with Projector(*parts).running():
            before = bakery.now()
            bakery.churn()
            assert_stored_rows_hold(bakery, 2, before)
            # The successor has the transaction, but its stream ends before it.
            with ExitStack() as held:
                for member in set(members.members) - {primary}:
                    client = held.enter_context(connect_directly(member))
                    held.enter_context(fail_point(client, "disableSnapshotting", "alwaysOn"))
                before = bakery.now()
                insert_in_one_transaction(bakery, count)
                assert batches.has_acted.wait(60)
                members.primary()
                # A projector that first proves the time cannot reopen until the release.
                batches.has_reopened.wait(12)
                time.sleep(2)
            assert_stored_rows_hold(bakery, count + 2, before)


def kill_the_cursor(bakery, exits):
    assert servers.kill_change_cursors(bakery.database)


def close_the_connection(bakery, exits):
    exits.enter_context(failing(bakery, TAPPED, ["getMore"], {"times": 1}, closeConnection=True))


def step_down(bakery, exits):
    labels = {"errorCode": 189, "errorLabels": ["ResumableChangeStreamError"]}
    exits.enter_context(failing(bakery, TAPPED, ["getMore"], {"times": 1}, **labels))


@pytest.mark.parametrize("fault", [kill_the_cursor, close_the_connection, step_down])
def test_a_cursor_that_fails_in_the_middle_of_a_transactions_events_loses_none(bakery, fault):
    for_reader, for_projector = (Batches(lambda: fault(bakery, bakery.exits)) for _ in range(2))
    with Reader(*bakery.parts_with(appname=TAPPED, event_listeners=[for_reader])) as reader:
        bakery.stored(reader)
        before = bakery.now()
        insert_in_one_transaction(bakery, LARGE)
        assert bakery.stored(reader) == LARGE + 10
        assert for_reader.has_reopened.is_set()
    with Projector(*bakery.parts_with(appname=TAPPED, event_listeners=[for_projector])).running():
        assert for_projector.has_reopened.wait(60)
        assert_stored_rows_hold(bakery, LARGE + 10, before)
