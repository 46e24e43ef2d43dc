"""Rollups through lost snapshots, failing commands, large transactions and shards."""

import time

import pytest
from pymongo import MongoClient, monitoring
from pymongo.errors import OperationFailure

from tests.support import servers
from tests.support.rollups import oracle
from tests.support.rollups.shop import CONFIG, Shop
from tests.support.rollups.trial import run_round
from tests.support.tools import server_parameter
from truetally.cli.local.process import wait_until

TOTALS = [{"$group": {"_id": "$k", "n": {"$sum": 1}, "total": {"$sum": {"$divide": [8, "$x"]}}}}]
JOIN = {"from": "customers", "localField": "k", "foreignField": "_id", "as": "c"}
REGIONS = [{"$lookup": JOIN}, {"$sortByCount": "$c.region"}]


def fill(shop):
    shop.orders.insert_many({"_id": n, "k": n % 20, "x": 2 ** (n % 4)} for n in range(100))
    shop.customers.insert_many({"_id": n, "region": "north"} for n in range(20))


def change(shop):
    shop.orders.update_many({"k": 1}, {"$set": {"k": 2}})
    shop.orders.delete_one({"k": 3})
    shop.orders.insert_one({"k": 4, "x": 1})


def lose_snapshots(shop):
    as_of = shop.reader.aggregate("other", []).as_of

    def is_lost():
        shop.database.other.insert_one({})
        try:
            oracle.own_answer(shop.database, "other", [], as_of)
        except OperationFailure as error:
            return error.code == 239
        return False

    with server_parameter(shop.database.client, "minSnapshotHistoryWindowInSeconds", 0):
        assert wait_until(is_lost)


@pytest.mark.parametrize(
    ("pipeline", "has_images", "starts"),
    [(TOTALS, False, 2), (TOTALS, True, 1), (REGIONS, True, 2)],
)
def test_an_outage_past_the_snapshot_window(shop, pipeline, has_images, starts):
    fill(shop)
    for name in ("orders", "customers"):
        shop.database.command("collMod", name, changeStreamPreAndPostImages={"enabled": has_images})
    shop.create(pipeline)
    change(shop)
    shop.customers.update_one({"_id": 2}, {"$set": {"region": "south"}})
    lose_snapshots(shop)
    shop.ask(pipeline, "StreamBehind")
    shop.fold()
    shop.ask(pipeline)
    assert shop.starts() == starts


def test_a_reader_that_keeps_reading_needs_no_old_snapshot(shop):
    fill(shop)
    shop.create(TOTALS)
    change(shop)
    shop.ask(TOTALS)
    lose_snapshots(shop)
    shop.ask([*TOTALS, {"$sort": {"_id": 1}}])
    change(shop)
    shop.ask(TOTALS)


@pytest.mark.parametrize(("orders", "starts"), [(10, 1), (20, 2)])
def test_a_transaction_of_more_rows_than_a_fold_may_write(database, orders, starts):
    shop = Shop(database, CONFIG.model_copy(update={"max_fold_rows": 3}))
    fill(shop)
    shop.create(TOTALS)
    with shop.reader, database.client.start_session() as session:
        with session.start_transaction():
            shop.orders.delete_many({"_id": {"$lt": orders}}, session=session)
        shop.ask(TOTALS, "StreamBehind")
        shop.fold()
        shop.ask(TOTALS)
    assert shop.starts() == starts


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        ("aggregate", {"errorCode": 11601}),  # interrupted, which must not pass for a bad document
        ("aggregate", {"closeConnection": True}),
        ("commitTransaction", {"writeConcernError": {"code": 64, "errmsg": "no majority"}}),
    ],
)
def test_builds_and_folds_that_fail_now_and_then_count_everything_once(
    database, uri, command, failure
):
    shop = Shop(database)
    fill(shop)
    shop.create(TOTALS)
    shop.rows().drop()
    config = CONFIG.model_copy(update={"max_recount_documents": 25})
    data = {"failCommands": [command], "appName": "failing", **failure}
    admin = database.client.admin
    with shop.reader, MongoClient(uri, appname="failing") as client:
        with Shop(client.get_default_database(), config).projector():
            for _ in range(6):
                set_to = admin.command(
                    "configureFailPoint", "failCommand", mode={"times": 1}, data=data
                )
                shop.orders.update_many({"k": {"$lt": 5}}, {"$mul": {"x": -1}})
                hit = {"timesEntered": set_to["count"] + 1, "maxTimeMS": 60_000}
                admin.command("waitForFailPoint", "failCommand", **hit)
                time.sleep(0.15)
        shop.fold()
        shop.ask(TOTALS)
        assert shop.admin.audit_rollup("r")["outcome"] == "InParity"


def test_rows_that_are_dropped_during_a_read_are_not_read_as_empty(shop, uri):
    class DropFirst(monitoring.CommandListener):
        def started(self, event):
            if event.command.get("aggregate") == rows and shop.admin.list_rollups():
                shop.admin.drop_rollup("r")

        def succeeded(self, event):
            pass

        failed = succeeded

    fill(shop)
    shop.create(TOTALS)
    rows = shop.rows().name
    with MongoClient(uri, event_listeners=[DropFirst()]) as client:
        other = Shop(client.get_default_database())
        with other.reader:
            assert len(other.reader.aggregate("orders", TOTALS)) == 20
    assert not shop.admin.list_rollups()


@pytest.mark.slow
@pytest.mark.parametrize("deployment", [servers.sharded_cluster, servers.three_members])
def test_every_answer_is_mongodbs_own_on_a_cluster(deployment):
    with deployment() as cluster:
        counts = run_round(cluster.uri, 2, rollups=4, answers=150)
    assert counts["Materialized"] >= 75
