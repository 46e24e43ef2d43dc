"""Rollups of one collection share the fold's reads, but not their troubles."""

import pytest

from tests.support.rollups.shop import CONFIG, Shop
from tests.support.tools import Tap
from truetally.mongo.watches import stages
from truetally.store.config import Config

EXAMPLES = {
    "cents": [{"$group": {"_id": "$shop", "cents": {"$sum": "$cents"}}}],
    "codes": [{"$group": {"_id": None, "codes": {"$sum": {"$toInt": "$code"}}}}],
    "prices": [{"$group": {"_id": "$cents", "orders": {"$sum": 1}}}],
}


def create_all(shop):
    shop.orders.insert_many({"_id": n, "shop": n % 2, "cents": n, "code": "1"} for n in range(40))
    for name, example in EXAMPLES.items():
        shop.create(example, name=name)
    shop.fold()


def starts(shop):
    return {it.name: it.starts for it in shop.reader.rollups()}


def test_the_changed_documents_are_read_once_at_each_snapshot(world):
    if world.database.client.is_mongos:
        pytest.skip("each shard groups its own documents for each rollup")
    tap = Tap(world)
    shop = Shop(tap.parts[0], CONFIG)
    with shop.reader:
        create_all(shop)
        shop.orders.update_one({"_id": 3}, {"$set": {"cents": 7, "code": "5"}})
        tap.commands.clear()
        shop.fold()
        assert tap.count("aggregate", shop.orders) == 2
        for example in EXAMPLES.values():
            shop.ask(example)


def test_a_document_that_one_cannot_count_is_counted_by_the_others(shop):
    create_all(shop)
    shop.orders.update_one({"_id": 3}, {"$set": {"cents": 7, "code": "no number"}})
    shop.fold()
    shop.ask(EXAMPLES["cents"])
    shop.orders.update_one({"_id": 3}, {"$set": {"code": "2"}})
    shop.fold()
    for example in EXAMPLES.values():
        shop.ask(example)
    assert starts(shop) == dict.fromkeys(EXAMPLES, 1)


def test_a_transaction_too_large_for_one_rebuilds_that_one_alone(database):
    shop = Shop(database, Config(catch_up_seconds=30, heartbeat_seconds=0.1, max_fold_rows=4))
    with shop.reader:
        create_all(shop)
        with database.client.start_session() as session, session.start_transaction():
            shop.orders.update_many({}, {"$inc": {"cents": 100}}, session=session)
        shop.fold()
        for example in EXAMPLES.values():
            shop.ask(example)
        assert starts(shop) == {"cents": 1, "codes": 1, "prices": 2}


def test_the_server_tests_each_change_of_their_source_once(world):
    shop = Shop(world.database)
    with shop.reader:
        create_all(shop)
        watches = [it.watches for it in shop.reader.rollups()]
    everything = [watch for own in watches for watch in own]
    clauses = list(map(repr, stages("shop", everything, False)[0]["$match"]["$or"]))
    assert len(set(clauses)) == len(clauses) < len(everything) + 3
