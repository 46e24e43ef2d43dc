"""A pipeline may read shards that its own collection is not on."""

from datetime import datetime

import pytest
from pymongo import MongoClient

from tests.support import servers
from truetally.projector import Admin
from truetally.reader import Reader

GROUP = {"$group": {"_id": "$shop", "orders": {"$sum": 1}}}
JOIN = {"$lookup": {"from": "notes", "localField": "_id", "foreignField": "shop", "as": "notes"}}


@pytest.fixture(scope="module")
def cluster():
    with servers.sharded_cluster() as deployment:
        yield deployment


@pytest.fixture(scope="module")
def client(cluster):
    with MongoClient(cluster.uri) as client:
        yield client


@pytest.fixture(scope="module")
def other_router(cluster):
    routing = "--configdb", f"config/{cluster.config_server.address}"
    with servers.server(*routing, program="mongos") as router:
        router.start()
        with MongoClient(router.address) as client:
            yield client


def test_later_stages_see_writes_to_other_shards_through_other_routers(database, other_router):
    admin, notes = database.client.admin, f"{database.name}.notes"
    admin.command("enableSharding", database.name, primaryShard="shard0")
    admin.command("shardCollection", notes, key={"_id": 1})
    admin.command("moveChunk", notes, find={"_id": 0}, to="shard1")
    database.orders.insert_many({"shop": "a"} for _ in range(20))
    database.create_collection("noted", viewOn="notes", pipeline=[])
    Admin(database).create_rollup("shops", "orders", [GROUP])
    of_view = {"$lookup": {**JOIN["$lookup"], "from": "noted"}}
    asked = [
        ([GROUP, JOIN], False, "shops"),
        ([GROUP, JOIN], True, None),
        ([GROUP, {"$facet": {"all": [JOIN]}}, {"$replaceWith": {"$first": "$all"}}], True, None),
        ([GROUP, of_view], False, None),
    ]
    with Reader(database) as reader:
        for written, (pipeline, live, rollup) in enumerate(asked * 4, 1):
            # Many at once put that shard's clock ahead of the others'.
            other_router[database.name].notes.insert_many([{} for _ in range(200)])
            other_router[database.name].notes.insert_one({"shop": "a"})
            answer = reader.aggregate("orders", pipeline, live=live)
            assert (len(answer[0]["notes"]), answer.rollup) == (written, rollup)


def test_views_time_series_and_capped_collections_are_answered(database):
    database.create_collection("capped", capped=True, size=10_000)
    database.create_collection("series", timeseries={"timeField": "at"})
    database.create_collection("view", viewOn="capped", pipeline=[])
    for name in ("capped", "series"):
        database[name].insert_one({"shop": "a", "at": datetime(2026, 1, 1)})
    with Reader(database) as reader:
        for name in ("capped", "series", "view"):
            assert reader.aggregate(name, [GROUP]) == [{"_id": "a", "orders": 1}]
