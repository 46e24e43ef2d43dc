"""A replica set of three members. Every part recovers unaided, and no answer is wrong or stale."""

import time
from contextlib import suppress

import pytest
from pymongo import MongoClient
from pymongo.errors import PyMongoError

from tests.support import servers
from tests.support.load import STUDIES, under_load
from tests.support.world import SCREENING, eventually
from truetally.cli.local.process import ServerProcess
from truetally.mongo.driver import run_sync
from truetally.reader import SYSTEM
from truetally.store import lease


@pytest.fixture(scope="module")
def members():
    with servers.three_members() as deployment:
        yield deployment


@pytest.fixture(scope="module")
def server_uri(members):
    return members.uri + "&serverSelectionTimeoutMS=5000&heartbeatFrequencyMS=1000"


@pytest.fixture(scope="module")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client


@pytest.fixture
def load(members, world):
    servers.in_parallel(ServerProcess.start, members.members)
    world.add_project(studies=STUDIES)
    with world.projector(), under_load(world) as load:
        yield load


def step_down(client):
    def stepped_down():
        with suppress(PyMongoError):
            return client.admin.command("replSetStepDown", 2, secondaryCatchUpPeriodSecs=1)

    eventually(stepped_down)


def test_a_step_down_and_a_killed_primary_lose_nothing(members, client, load):
    step_down(client)
    load.await_progress()
    primary = members.primary()
    primary.kill()
    members.primary()
    load.await_progress()
    primary.start()


@pytest.mark.slow
def test_step_downs_in_a_row_lose_nothing(client, load):
    for _ in range(5):
        step_down(client)
        load.await_progress(count=2)


@pytest.mark.slow
def test_a_primary_that_freezes_and_wakes_loses_nothing(members, load):
    primary = members.primary()
    primary.pause()
    try:
        members.primary()
        load.await_progress()
    finally:
        primary.resume()


@pytest.mark.slow
def test_all_recover_when_every_member_is_down_for_longer_than_any_retry(members, world, load):
    servers.in_parallel(ServerProcess.kill, members.members)
    time.sleep(world.config.read_retry_seconds + 7)
    servers.in_parallel(ServerProcess.start, members.members)
    members.primary()


@pytest.mark.slow
def test_the_standby_takes_over_when_leader_and_primary_die_together(members, world):
    world.add_project(studies=STUDIES)
    leader = world.spawn("run")
    eventually(lambda: f":{leader.pid}:" in (run_sync(lease.current_holder(world.store)) or ""))
    with world.projector() as standby, under_load(world) as load:
        primary = members.primary()
        leader.kill()
        primary.kill()
        members.primary()
        load.await_progress()
        assert run_sync(lease.current_holder(world.store)) == standby.holder
        primary.start()


def test_reads_and_notifications_write_nothing_while_the_members_are_healthy(client, world):
    world.add_project(studies=2)
    confirmations = {"op": "n", "o.msg": "linearizable read"}

    def writes_nothing():
        before = client.local.oplog.rs.count_documents(confirmations)
        for live in (False, True):
            world.raw_vote("p1-0", f"m{before}")
            world.check(selections=[SCREENING], live=live)
        return before > 0 and client.local.oplog.rs.count_documents(confirmations) == before

    with world.reader.notifications("p1", caller=SYSTEM) as notifications:
        # The term is confirmed once, and members that were just restarted take a moment.
        eventually(lambda: all(writes_nothing() for _ in range(5)))
        assert notifications.get(60)
