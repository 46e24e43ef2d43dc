"""Two shards behind a router."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import pytest
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests.support import servers
from tests.support.load import STUDIES, assert_in_parity, under_load
from tests.support.sharding import SHARD_KEYS, shard_studies
from tests.support.world import SCREENING, eventually, fail_point, vote
from truetally.cli.local.replica_set import connect_directly, is_primary
from truetally.reader import SYSTEM

slow = pytest.mark.slow
# Long enough for a read or a fold to run into the held commit. No result depends on it.
HOLD_SECONDS = 0.5
DECISION = {"twoPhaseCommitStage": "decision"}


@pytest.fixture(scope="module")
def cluster():
    with servers.sharded_cluster() as deployment:
        yield deployment


@pytest.fixture(scope="module")
def server_uri(cluster):
    return cluster.uri


@pytest.fixture(scope="module")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client


@pytest.fixture
def key():
    return "project"


@pytest.fixture
def world(make_world, database, key, monkeypatch):
    monkeypatch.delenv("TRUETALLY_TEST_SHARD_KEY", raising=False)
    shard_studies(database, key)
    world = make_world(catch_up_seconds=20)
    world.add_project(studies=STUDIES)
    return world


@contextmanager
def held_commit(cluster, write, halfway):
    """Runs a transaction across shards until it is decided, or until one shard has committed."""
    with ThreadPoolExecutor(1) as thread, ExitStack() as clients, ExitStack() as second:
        shards = [clients.enter_context(connect_directly(it)) for it in cluster.shards.values()]

        def await_state(selector):
            listing = [{"$currentOp": {"idleSessions": True}}, {"$match": selector}]
            eventually(lambda: any(it.admin.aggregate(listing).to_list() for it in shards))

        with ExitStack() as first:
            for shard in shards:
                first.enter_context(fail_point(shard, "hangBeforeSendingCommit", "alwaysOn"))
            writing = thread.submit(write)
            await_state({"twoPhaseCommitCoordinator.decision.decision": "commit"})
            if halfway:
                for shard in shards:
                    second.enter_context(
                        fail_point(shard, "hangWhileTargetingRemoteHost", "alwaysOn", **DECISION)
                    )
                first.close()
            time.sleep(0.1)
            yield
    writing.result()


def during(cluster, write, action, halfway=True):
    with ThreadPoolExecutor(1) as thread:
        with held_commit(cluster, write, halfway):
            acting = thread.submit(action)
            time.sleep(HOLD_SECONDS)
        return acting.result()


def in_transaction(world, *writes):
    def run():
        with world.database.client.start_session() as session:
            session.with_transaction(lambda _: [write(session) for write in writes])

    return run


def voting(world, selector):
    update = {"$push": {"screenings": vote("m1", "include")}}
    return lambda session: world.studies.update_many(selector, update, session=session)


def elsewhere(world):
    """A write on the primary shard that makes no event."""
    world.database.notes.insert_one({})
    return lambda session: world.database.notes.insert_one({}, session=session)


def move_chunk(world, to):
    studies = f"{world.database.name}.studies"

    def moved():
        # A migration gives up if transactions hold its locks. The balancer too would try again.
        with suppress(OperationFailure):
            return world.database.client.admin.command(
                "moveChunk", studies, find={"project_id": "p1"}, to=to, _waitForDelete=True
            )

    eventually(moved, 120)


@pytest.mark.parametrize("key", ["project", pytest.param("hashed", marks=slow)])
def test_reads_and_audits_are_exact_under_writes_across_shards(world):
    with world.projector(), under_load(world):
        assert_in_parity(world)


@pytest.mark.parametrize("key", ["hashed"])
def test_a_read_never_sees_half_a_transaction(cluster, world):
    before = world.stored(selections=[SCREENING])
    write = in_transaction(world, voting(world, {"project_id": "p1"}))
    bundle = during(cluster, write, lambda: world.stored(selections=[SCREENING]))
    assert bundle.blocks != before.blocks
    assert world.stored(selections=[SCREENING]).blocks == bundle.blocks


@slow
def test_a_read_sees_settings_whose_event_is_still_to_come(cluster, world):
    def delete_the_search(session):
        update = {"$set": {"searches.0.state": "deleted"}}
        world.projects.update_one({"_id": "p1"}, update, session=session)

    before = world.stored(selections=[SCREENING])
    world.studies.insert_one({"_id": "other", "project_id": "p0"})
    write = in_transaction(world, delete_the_search, voting(world, {"project_id": "p0"}))
    bundle = during(cluster, write, lambda: world.stored(selections=[SCREENING]), halfway=False)
    assert bundle.blocks != before.blocks


@slow
@pytest.mark.parametrize(("old", "new"), [("p1", "p2"), ("p2", "p1")])
@pytest.mark.parametrize("project", ["p1", "p2"])
def test_a_study_that_changes_shards_counts_once(cluster, world, old, new, project):
    world.add_project("p2", studies=1)
    world.stored(project)

    def move():
        world.hook.update(f"{old}-0", {"$set": {"project_id": new}})

    during(cluster, move, lambda: world.check(project))
    world.stored("p1")
    world.stored("p2")


@slow
def test_an_audit_allows_for_a_transaction_that_the_stream_has_yet_to_report(cluster, world):
    with world.projector():
        for number in range(3):
            world.await_fold()
            write = in_transaction(world, elsewhere(world), voting(world, {"_id": f"p1-{number}"}))
            during(cluster, write, lambda: assert_in_parity(world), halfway=False)
        world.stored()


@slow
def test_an_entry_is_pending_exactly_while_the_rows_lack_its_change(cluster, world):
    declared = world.new_reader(writers="declared")

    def read_for_a_while():
        for _ in range(10):
            world.check(selections=[SCREENING], reader=declared)

    with world.projector():
        for number, halfway in enumerate([True, False]):
            world.await_fold()
            update = {"$push": {"screenings": vote("m1", "include")}}
            write = partial(world.hook.update, f"p1-{number}", update)
            during(cluster, write, read_for_a_while, halfway)
            read_for_a_while()
        world.await_fold()
        world.stored(reader=declared)
    assert world.store.ledger.count_documents({"pending": "p1"}) == 0


@pytest.mark.parametrize("key", ["hashed"])
def test_a_live_answer_holds_a_transaction_that_is_decided_but_still_prepared(cluster, world):
    """MongoDB's own scan at that time would pass over it, and a later scan would not."""
    read = partial(world.reader.query, "p1", [SCREENING], caller=SYSTEM, live=True)
    read()
    write = in_transaction(world, voting(world, {"project_id": "p1"}))
    world.compare("p1", during(cluster, write, read))


@slow
def test_a_transaction_that_stays_prepared_makes_reads_live(cluster, world):
    reader = world.new_reader(catch_up_seconds=0.2)
    world.studies.insert_one({"_id": "other", "project_id": "p0"})
    write = in_transaction(world, elsewhere(world), voting(world, {"project_id": "p0"}))
    with held_commit(cluster, write, halfway=False):
        assert world.check(reader=reader).fallback_reason == "PendingWrites"
    world.await_stored(reader=reader)


@slow
@pytest.mark.parametrize("key", SHARD_KEYS)
def test_a_write_through_another_router_is_in_the_next_read(cluster, world):
    routing = "--configdb", f"config/{cluster.config_server.address}"
    with servers.server(*routing, program="mongos") as router:
        router.start()
        with MongoClient(router.address) as other:
            for number in range(STUDIES):
                before = world.stored(selections=[SCREENING])
                study = {"_id": f"new-{number}", "project_id": "p1", "search_id": "x1"}
                other[world.database.name].studies.insert_one(study)
                after = world.reader.query("p1", [SCREENING], caller=SYSTEM)
                assert after.read_source == "Materialized"
                assert after.blocks != before.blocks
                world.compare("p1", after)


@slow
def test_moving_chunks_double_nothing_and_a_shard_without_chunks_delays_nothing(world):
    build = world.store.control.find_one({"_id": "build"})
    with world.projector(), under_load(world) as load:
        for shard in ("shard0", "shard1"):
            move_chunk(world, shard)
            load.await_progress()
    assert world.store.control.find_one({"_id": "build"}) == build


@slow
def test_counts_recover_after_the_primary_shard_moves(world):
    with world.projector():
        world.raw_vote("p1-0")
        world.stored()
        world.database.client.admin.command("movePrimary", world.database.name, to="shard1")
        world.raw_vote("p1-1")
        world.await_stored(reader=world.new_reader())
        world.await_stored()
        assert_in_parity(world)


@slow
def test_a_killed_shard_and_router_lose_nothing(cluster, world):
    """No transaction is under way: see the limit on restarts in docs/clusters.md."""
    with world.projector():
        world.stored()
        world.hook.update("p1-0", {"$push": {"screenings": vote("m1", "include")}})
        for server in (cluster.shards["shard1"], *cluster.members):
            server.kill()
            server.start()
        eventually(lambda: is_primary(cluster.shards["shard1"]))
        world.raw_vote("p1-1")
        world.await_fold()
        world.await_stored()
        assert_in_parity(world)


def test_an_index_build_on_an_unsharded_source_makes_reads_live_until_a_recount(
    make_world, monkeypatch
):
    monkeypatch.delenv("TRUETALLY_TEST_SHARD_KEY", raising=False)
    world = make_world()
    world.add_project(studies=2)
    world.raw_vote("p1-0")
    world.studies.create_index("title")
    assert world.check(selections=[SCREENING])[SCREENING]["started"] == 1
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1
