"""A primary that is cut off from the other members, while clients still reach it."""

from contextlib import ExitStack, suppress

import pytest
from pymongo import MongoClient, WriteConcern
from pymongo.errors import OperationFailure, PyMongoError

from tests.support.load import STUDIES, under_load
from tests.support.network import proxied_members
from tests.support.servers import with_database
from tests.support.world import SCREENING, World, eventually, vote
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


def reconfigure(client, change):
    """`change` edits the list of members."""

    def is_accepted():
        config = client.admin.command("replSetGetConfig")["config"]
        config["version"] += 1
        change(config["members"])
        with suppress(OperationFailure):
            return client.admin.command("replSetReconfig", config)

    eventually(is_accepted)


def hide(member, votes=1):
    member.update(hidden=True, priority=0, votes=votes)


@pytest.mark.parametrize("layout", ["hidden voters", "non-voting", "promoted", "demoted"])
def test_no_layout_of_members_lets_a_deposed_primary_answer(layout):
    """The stranded client hears of no election, and every member that it knows answers it."""
    with proxied_members(5 if layout == "hidden voters" else 4) as network, ExitStack() as exits:
        uri = with_database(network.uri, "partition")
        client = exits.enter_context(MongoClient(uri, heartbeatFrequencyMS=500))
        old = next(filter(is_primary, network.proxies))
        heir, *others = (it for it in network.proxies if it is not old)

        def member(members, proxy):
            return next(it for it in members if it["host"] == proxy.address)

        reconfigure(client, lambda it: hide(member(it, others[0])))
        if layout == "hidden voters":
            reconfigure(client, lambda it: hide(member(it, others[1])))
        else:
            reconfigure(client, lambda it: member(it, others[1]).update(priority=0, votes=0))
        if layout == "promoted":
            reconfigure(client, lambda it: hide(member(it, heir)))
        world = World(client.partition, uri)
        exits.enter_context(world.exits)
        world.add_project(studies=3)
        deaf = exits.enter_context(
            MongoClient(
                uri,
                heartbeatFrequencyMS=600_000,
                serverMonitoringMode="poll",
                serverSelectionTimeoutMS=2_000,
            )
        )
        config = Config(read_retry_seconds=0.001, catch_up_seconds=20)
        reader = exits.enter_context(Reader(deaf.partition, CATALOGUE, config))
        for _ in range(2):
            world.stored(selections=[SCREENING], reader=reader)
        if layout == "promoted":
            reconfigure(client, lambda it: member(it, heir).update(hidden=False, priority=1))
            world.stored(selections=[SCREENING], reader=reader)
        # The last of them stays with the old primary, as a secondary that knows no later term.
        network.cut_off(old, others[-1])
        if layout == "demoted":
            # The old primary alone learns that its heir may no longer be elected.
            with connect_directly(old) as stranded, suppress(PyMongoError):
                changed = stranded.admin.command("replSetGetConfig")["config"]
                changed["version"] += 1
                hide(member(changed["members"], heir))
                stranded.admin.command("replSetReconfig", changed, maxTimeMS=1_000)
        with connect_directly(heir) as successor:

            def is_elected():
                with suppress(OperationFailure):
                    successor.admin.command("replSetStepUp")
                return is_primary(heir)

            eventually(is_elected)
            studies = successor.partition.get_collection(
                "studies", write_concern=WriteConcern("majority")
            )
            studies.update_one({"_id": "p1-1"}, {"$push": {"screenings": vote("m1", "include")}})
        assert is_primary(old)
        newcomer = exits.enter_context(Reader(deaf.partition, CATALOGUE, config))
        for asked, live in ((reader, False), (reader, True), (newcomer, False)):
            with suppress(StatisticsBundleSnapshotUnavailable):
                bundle = asked.query("p1", [SCREENING], caller=SYSTEM, live=live)
                assert bundle[SCREENING]["started"] == 1
        network.heal()
