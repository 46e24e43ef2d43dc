"""The oplog, the snapshot window, the network and the catalogue change under the stream."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import tools
from tests.support.proxy import Proxy
from tests.support.tools import TAPPED, Tap, failing
from tests.support.world import SCREENING, eventually, vote
from truetally.core import Catalogue, Count, Family, Tenant
from truetally.mongo.connection import connect
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader

# The oplog is cut only behind a checkpoint.
SMALL_OPLOG = ("--oplogSize", "1", "--syncdelay", "1")


def roll_oplog_past(world, timestamp, keep_up=lambda: None):
    oplog = world.database.client.local["oplog.rs"]

    def has_rolled():
        world.database.unwatched.insert_one({"filler": "x" * 50_000})
        keep_up()
        return oplog.find_one(sort=[("$natural", 1)])["ts"] > timestamp

    eventually(has_rolled, 180)


@pytest.mark.slow
def test_the_position_keeps_ahead_of_an_oplog_that_only_other_collections_fill():
    with tools.own_world(*SMALL_OPLOG, heartbeat_seconds=0.1) as world:
        world.add_project(studies=3)
        before = tools.eras(world), tools.states(world)
        with world.projector():
            world.await_fold()
            roll_oplog_past(world, world.position(), keep_up=lambda: time.sleep(0.1))
        world.raw_vote("p1-0")
        with world.projector():
            world.await_fold()
        world.stored()
        assert (tools.eras(world), tools.states(world)) == before


def test_an_oplog_that_rolled_past_a_stopped_projector_costs_one_restart():
    with tools.own_world(*SMALL_OPLOG) as world:
        world.add_project(studies=3)
        world.stored()
        world.raw_vote("p1-0")
        roll_oplog_past(world, world.database.command("ping")["operationTime"])
        assert world.check(reader=world.new_reader()).fallback_reason == "StreamUnavailable"
        restarts = tools.metric("stream_restarts_total", cause="history-lost")
        with world.projector():
            world.await_fold()
            assert world.await_stored()[SCREENING]["started"] == 1
        assert tools.metric("stream_restarts_total", cause="history-lost") == restarts + 1


def test_a_large_unrelated_backlog_between_two_writes_is_passed(world):
    world.add_project(studies=2)
    before = tools.eras(world), tools.states(world)
    world.raw_vote("p1-0")
    world.database.unwatched.insert_many({"n": 0} for _ in range(15_000))
    world.database.unwatched.update_many({}, {"$inc": {"n": 1}})
    world.raw_vote("p1-1")
    world.check()
    with world.projector():
        world.await_fold()
    assert world.await_stored()[SCREENING]["started"] == 2
    assert (tools.eras(world), tools.states(world)) == before


def test_a_large_backlog_of_updates_is_folded_in_pieces(make_world):
    world = make_world(max_fold_events=1_000)
    world.add_project(studies=500)
    before = tools.eras(world), tools.states(world)
    for number in range(10):
        votes = [vote(f"m{number}", "include")]
        world.studies.update_many({}, {"$set": {"screenings": votes}})
    with world.projector():
        world.await_fold()
    assert world.stored(selections=[SCREENING])[SCREENING]["started"] == 500
    assert (tools.eras(world), tools.states(world)) == before


@pytest.mark.slow
def test_a_proxy_that_falls_silent_fails_health_and_the_stream_reopens(make_world, client):
    world = make_world(health_seconds=2)
    world.add_project(studies=3)
    with closing(Proxy(client.address[1])) as proxy:
        database = connect(
            f"mongodb://127.0.0.1:{proxy.port}/{world.database.name}?directConnection=true"
        )
        parts = database, *world.parts[1:]
        with database.client, Projector(*parts).running() as projector, Reader(*parts) as reader:
            world.await_fold()
            world.stored(reader=reader)
            proxy.fall_silent()
            world.raw_vote("p1-0")
            eventually(lambda: not projector.health.is_alive)
            proxy.recover()
            world.await_fold()
            tools.await_recovery(world, reader=reader)
            eventually(lambda: projector.health.is_ready)


def by_field(name, field):
    return Family(
        name,
        footprint=[field],
        classify=lambda order: [Count(order.get(field))],
        views={"all": lambda it: {str(key[0]): count for key, count in it.row().items()}},
    )


def orders(*families):
    return Catalogue("shop", collection="orders", tenant=Tenant("shop"), families=families)


def test_a_changed_catalogue_resumes_and_rebuilds_only_the_changed_family(database):
    kept = by_field("kept", "status")
    old, new = orders(kept, by_field("other", "size")), orders(kept, by_field("other", "colour"))
    admin = Admin(database, old)
    admin.init()
    database.orders.insert_one({"shop": "a", "status": "new", "size": "S", "colour": "red"})
    admin.enable("a")
    before = admin.store.tenants.find_one()["families"]
    database.orders.update_one({}, {"$set": {"status": "paid", "colour": "blue"}})
    with Projector(database, new).running(), Reader(database, new) as reader:
        eventually(lambda: reader.query("a", caller=SYSTEM).read_source == "Materialized")
        values = [block.values for block in reader.query("a", caller=SYSTEM)]
    assert values == [{"paid": 1}, {"blue": 1}]
    after = admin.store.tenants.find_one()["families"]
    assert (after["kept"] == before["kept"], after["other"] == before["other"]) == (True, False)
    with Reader(database, old) as reader:
        assert reader.query("a", caller=SYSTEM)["other@all"] == {"S": 1}


def test_fifty_families_and_many_requests_share_one_cursor(world, client):
    catalogue = orders(*(by_field(f"family{n}", f"field{n}") for n in range(50)))
    database, admin = Tap(world).parts[0], Admin(world.database, catalogue)
    admin.init()
    admin.enable("a")
    ours = {"ns": {"$regex": f"^{database.name}"}, "cursor.tailable": True}
    cursors = [{"$currentOp": {"idleCursors": True}}, {"$match": ours}]

    def request(number):
        world.database.orders.insert_one({"shop": "a"})
        return reader.query("a", [f"family{number % 50}@all"], caller=SYSTEM).blocks[0].values

    with Reader(database, catalogue) as reader, ThreadPoolExecutor(16) as pool:
        assert max(it["None"] for it in pool.map(request, range(200))) == 200
        assert len(client.admin.aggregate(cursors).to_list()) == 1
    assert client.admin.aggregate(cursors).to_list() == []


def test_a_project_over_capacity_is_not_recounted_for_every_write(make_world):
    world = make_world(max_row_buckets=3)
    world.add_project(studies=6)
    for number in range(6):
        votes = [vote(f"m{n}", "include") for n in range(number)]
        world.studies.update_one({"_id": f"p1-{number}"}, {"$set": {"screenings": votes}})
    recounts, started = tools.metric("rebuild_seconds_count"), time.monotonic()
    with world.projector():
        for number in range(8):
            world.raw_vote("p1-5", f"late{number}")
            world.await_fold()
        eventually(lambda: world.check().fallback_reason == "StatisticsScopeCapacityExceeded")
        # The pause doubles, from 50 ms at the least.
        doublings = int((time.monotonic() - started) / 0.05).bit_length()
        assert tools.metric("rebuild_seconds_count") - recounts <= doublings + 1
        world.studies.update_many({}, {"$unset": {"screenings": ""}})
        world.await_stored()


def test_a_stream_that_always_fails_makes_reads_live_and_is_replaced_by_a_recount(world):
    world.add_project(studies=2)
    world.raw_vote("p1-0")
    parts = Tap(world).parts
    stream = {"namespace": f"{world.database.name}.$cmd.aggregate", "errorCode": 51156}
    with failing(world, TAPPED, ["getMore"], **stream), Reader(*parts) as reader:
        assert world.check(reader=reader).fallback_reason == "StreamUnavailable"
        with Projector(*parts).running():
            eventually(lambda: tools.cause(world) == "stream-stalled")
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1
