"""A slow server meets the reader's deadline, and the time limits of the application's client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from pymongo import monitoring

from tests.support import servers
from tests.support.bakery import SIZES
from tests.support.tools import TAPPED, blocked, failing, server_parameter
from tests.support.world import eventually, fail_point
from truetally.core.errors import ServerUnreachable
from truetally.projector import Admin, Projector
from truetally.reader import Reader

HANG_SECONDS = 45


class StreamCommands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        is_opening = "$changeStream" in (event.command.get("pipeline") or [{}])[0]
        if is_opening or event.command.get("collection") == "$cmd.aggregate":
            self.sent.append(event.command_name)

    def succeeded(self, event):
        pass

    failed = succeeded


@contextmanager
def long_oplog(client):
    """Another database's updates, which would take a cursor ten minutes to pass."""
    busy = client.elsewhere.busy
    busy.insert_many({} for _ in range(3_000))
    busy.update_many({}, {"$inc": {"n": 1}})
    pause = {"waitForMillis": 200, "namespace": "local.oplog.rs"}
    try:
        with fail_point(client, "setYieldAllLocksWait", "alwaysOn", **pause):
            yield
    finally:
        client.drop_database("elsewhere")


def scans(database):
    listing = [{"$currentOp": {}}, {"$match": {"command.$db": database.name, "active": True}}]
    return database.client.admin.aggregate(listing).to_list()


@pytest.mark.parametrize("is_warm", [True, False], ids=["open cursor", "new cursor"])
def test_a_read_does_not_wait_for_other_databases_oplog(make_bakery, client, is_warm):
    bakery, commands = make_bakery(catch_up_seconds=0.5), StreamCommands()
    bakery.open()
    reader = bakery.exits.enter_context(Reader(*bakery.parts_with(event_listeners=[commands])))
    # A cursor keeps the value that it was opened under.
    bakery.exits.enter_context(server_parameter(client, "internalQueryExecYieldIterations", 1))
    if is_warm:
        bakery.await_stored(reader)
    with ThreadPoolExecutor() as threads, long_oplog(client):
        bakery.add()
        commands.sent.clear()
        live = threads.submit(bakery.check, reader, live=True).result(HANG_SECONDS)
        assert (sum(live[SIZES].values()), commands.sent) == (11, [])
        for reading in [threads.submit(bakery.check, reader) for _ in range(3)]:
            bundle = reading.result(HANG_SECONDS)
            assert (bundle.fallback_reason, sum(bundle[SIZES].values())) == ("StreamBehind", 11)
        eventually(lambda: not scans(bakery.database), HANG_SECONDS)
    with bakery.projector():
        bakery.await_stored(reader)
    reader.close()
    eventually(lambda: not servers.change_cursors(bakery.database))


@contextmanager
def slow_counts(bakery):
    with (
        ThreadPoolExecutor() as threads,
        failing(bakery, TAPPED, ["aggregate"], on=bakery.orders, **blocked(1.3)),
    ):
        yield lambda call: threads.submit(call, "a").result(HANG_SECONDS)


@pytest.mark.parametrize(
    ("job", "result"),
    [("rebuild", "Rebuilt"), pytest.param("audit", "InParity", marks=pytest.mark.slow)],
)
def test_a_recount_may_take_longer_than_the_clients_timeout(bakery, job, result):
    admin = Admin(*bakery.parts_with(appname=TAPPED, timeoutMS=1_000))
    with slow_counts(bakery) as call:
        assert call(getattr(admin, job))["families"]["sizes"]["result"] == result
    assert bakery.stored() == 10


@pytest.mark.slow
def test_an_embedded_projector_folds_past_the_clients_timeout(bakery):
    with (
        slow_counts(bakery),
        Projector(*bakery.parts_with(appname=TAPPED, timeoutMS=1_000)).running(),
    ):
        before = bakery.now()
        bakery.add()
        eventually(lambda: bakery.check().projection_revision > before, HANG_SECONDS)
    assert bakery.stored() == 11


@pytest.mark.slow
def test_a_recount_that_the_socket_timeout_cuts_short_finishes_or_names_it(bakery):
    admin = Admin(*bakery.parts_with(appname=TAPPED, socketTimeoutMS=1_000))
    with slow_counts(bakery) as call:
        try:
            outcome = call(admin.rebuild)["families"]["sizes"]["result"]
        except ServerUnreachable as error:
            outcome = str(error)
    assert outcome == "Rebuilt" or "socketTimeoutMS" in outcome
