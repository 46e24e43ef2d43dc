"""A primary that is cut off from the other members, while clients still reach it."""

from contextlib import suppress

import pytest
from pymongo import MongoClient, WriteConcern
from pymongo.errors import PyMongoError

from tests.support.load import STUDIES, under_load
from tests.support.network import proxied_members
from tests.support.world import SCREENING, eventually, vote
from truetally.cli.local.replica_set import connect_directly, is_primary
from truetally.core.errors import StatisticsBundleSnapshotUnavailable
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.store.config import Config

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def network():
    with proxied_members() as network:
        yield network


@pytest.fixture(scope="module")
def server_uri(network):
    return network.uri + "&heartbeatFrequencyMS=1000"


@pytest.fixture(scope="module")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client


def depose(network, old):
    network.cut_off(old)

    def is_replaced():
        for candidate in network.proxies:
            if candidate is not old:
                with connect_directly(candidate) as client, suppress(PyMongoError):
                    return client.admin.command("replSetStepUp") and eventually(
                        lambda it=candidate: is_primary(it)
                    )
        return False

    eventually(is_replaced)


def heal(network, old):
    network.heal()
    with connect_directly(old) as client:

        def has_rejoined():
            with suppress(PyMongoError):
                me = client.admin.command("replSetGetStatus")
                return me["myState"] == 2 and me["optimes"]["appliedOpTime"]["t"] == me["term"]

        eventually(has_rejoined)


def test_a_deposed_primary_gives_no_answer_and_its_rolled_back_write_never_counts(network, world):
    world.add_project(studies=3)
    old = next(filter(is_primary, network.proxies))
    with connect_directly(old) as stranded:
        database = stranded[world.database.name]
        readers = [
            world.exits.enter_context(
                Reader(database, CATALOGUE, Config(writers=writers, read_retry_seconds=0.1))
            )
            for writers in ("any", "declared")
        ]
        for reader in readers:
            world.stored(selections=[SCREENING], reader=reader)
        depose(network, old)
        unconfirmed = database.studies.with_options(write_concern=WriteConcern(1))
        unconfirmed.update_one({"_id": "p1-0"}, {"$push": {"screenings": vote("m1", "exclude")}})
        eventually(lambda: world.database.client.primary not in (None, old.server_address))
        world.raw_vote("p1-1")
        for reader in readers:
            with pytest.raises(StatisticsBundleSnapshotUnavailable):
                reader.query("p1", [SCREENING], caller=SYSTEM)
        assert is_primary(old)
        world.await_stored()
        heal(network, old)
        assert "screenings" not in database.studies.find_one({"_id": "p1-0"})
    world.await_stored()


def test_cursors_leave_a_member_that_is_cut_off(network, world):
    world.add_project(studies=STUDIES)
    old = next(filter(is_primary, network.proxies))
    with world.projector(), under_load(world) as load:
        depose(network, old)
        try:
            with connect_directly(old) as stranded:
                # As it would by itself after the election timeout.
                stranded.admin.command("replSetStepDown", 1, force=True)
            load.await_progress()
        finally:
            heal(network, old)
