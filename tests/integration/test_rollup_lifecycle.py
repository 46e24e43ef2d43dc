"""Creating, replacing, auditing and dropping rollups, and reading through all of it."""

import threading
import time
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from bson import CodecOptions, UuidRepresentation
from pymongo import AsyncMongoClient
from pymongo.errors import OperationFailure

from tests.support.rollups.shop import CONFIG, Shop
from tests.support.rollups.trial import in_threads
from truetally.cli.local.process import wait_until
from truetally.core.errors import InvalidPipeline, RollupNotFound, UnsupportedPipeline
from truetally.projector.rollups.projection import RollupProjection
from truetally.reader import AsyncReader, Reader

MARCH = datetime(2024, 3, 1)


def sales(key="$shop", start=MARCH, **tests):
    group = {"_id": key, "n": {"$sum": 1}, "total": {"$sum": "$price"}}
    return [{"$match": {"state": "paid", "at": {"$gte": start}, **tests}}, {"$group": group}]


def fill(shop, count=60):
    shop.orders.insert_many(
        {
            "_id": n,
            "state": ("paid", "new")[n % 2],
            "shop": n % 3,
            "price": n,
            "at": MARCH + timedelta(seconds=n),
        }
        for n in range(count)
    )


@pytest.fixture
def shop(shop):
    fill(shop)
    return shop


def own_collections(shop):
    return {
        it for it in shop.database.list_collection_names() if it.startswith("truetally.rollup.")
    }


def test_create_reports_what_it_built_and_what_it_needs(shop):
    events = []
    report = shop.admin.create_rollup(
        "sales",
        "orders",
        sales(),
        ["channel"],
        claims={"shop": "shop_id"},
        on_progress=events.append,
        on_warning=events.append,
    )
    assert 'createIndex({"at": 1})' in events[0] and report["warnings"] == events[:2]
    assert "has the field 'channel'" in events[1]
    assert events[-1] == {"done": 60, "total": 60}
    assert (report["outcome"], report["state"], report["matches_live"]) == (
        "Created",
        "Fresh",
        True,
    )
    assert report["rows"] == shop.rows().count_documents({}) and report["bytes"] > 0
    assert report["live_seconds"] > 0 and report["stored_seconds"] > 0
    [listed] = shop.reader.rollups()
    assert (listed.example, listed.by, listed.claims) == (
        sales(),
        ("channel",),
        {"shop": "shop_id"},
    )
    shop.ask(sales(shop=1, channel=None))
    assert shop.admin.list_rollups()[0]["reads"] > report["reads"]
    shop.orders.create_index([("state", 1), ("at", 1)])
    assert shop.create(sales(), name="indexed")["warnings"] == []


def test_a_rollup_as_large_as_its_source_says_so_before_it_is_built(shop):
    warned = []

    def note(warning):
        warned.append((warning, own_collections(shop)))

    shop.admin.create_rollup("each", "orders", [{"$sortByCount": "$price"}], on_warning=note)
    [(warning, built)] = warned
    assert "nearly as large" in warning and not built


@pytest.mark.parametrize(("padding", "is_large"), [(0, True), (500, False)])
def test_rows_that_outweigh_small_documents_count_as_large(shop, padding, is_large):
    pings = ({"host": number % 500, "text": "x" * padding} for number in range(2_000))
    shop.orders.database.pings.insert_many(pings)
    warned = []
    shop.admin.create_rollup(
        "hosts", "pings", [{"$sortByCount": "$host"}], on_warning=warned.append
    )
    assert any("nearly as large" in it for it in warned) == is_large


def test_a_sample_tells_dimensions_from_conditions_that_leave_nothing_to_roll_up(shop):
    shop.orders.update_many({}, [{"$set": {"closed": "$at", "rating": "$shop"}}])
    report = shop.create(
        [{"$match": {"closed": {"$ne": None}, "rating": {"$gte": 1}}}, {"$count": "n"}], "at"
    )
    assert (report["dimensions"], report["times"]) == (["rating"], ["at"])


def test_creating_again_keeps_the_rows(shop):
    shop.create(sales())
    rows = own_collections(shop)
    assert shop.create(sales())["outcome"] == "Unchanged"
    later = sales(start=datetime(2024, 5, 5))
    assert shop.create(later)["outcome"] == "Updated"
    assert own_collections(shop) == rows and shop.reader.rollups()[0].example == later


def test_creating_again_rebuilds_rows_that_can_no_longer_serve(shop):
    shop.create(sales())
    shop.orders.drop()
    fill(shop, 10)
    assert shop.create(sales())["outcome"] == "Rebuilt"
    shop.ask(sales())


def test_threads_share_a_reader_while_its_rollup_is_audited(shop):
    shop.create(sales())

    def write_and_read(stopping):
        while not stopping.wait(0.02):
            shop.orders.update_one({"_id": 0}, {"$inc": {"price": 1}})
            shop.ask(sales())

    with in_threads(*[write_and_read] * 3):
        assert [shop.admin.audit_rollup("r")["outcome"] for _ in range(2)] == ["InParity"] * 2


def test_answers_stay_exact_and_stored_until_a_replacement_is_complete(database):
    shop = Shop(database, CONFIG.model_copy(update={"max_recount_documents": 10}))
    fill(shop)
    shop.create(sales())
    old, sources = own_collections(shop), []

    def write_and_read(progress):
        shop.orders.update_many({"shop": len(sources) % 3}, {"$inc": {"price": 1}})
        sources.append(shop.reader.aggregate("orders", sales(channel="web")).read_source)
        shop.ask(sales())

    with shop.reader:
        assert shop.create(sales(), "channel", on_progress=write_and_read)["outcome"] == "Replaced"
    assert (sources[0], sources[-1]) == ("AuthoritativeFallback", "Materialized")
    assert len(own_collections(shop)) == 1 and own_collections(shop) != old


def test_an_interrupted_build_goes_on_from_its_frontier(database):
    shop = Shop(database, CONFIG.model_copy(update={"max_recount_documents": 4}))
    fill(shop)

    def interrupt(progress):
        if progress["done"] > 5:
            raise KeyboardInterrupt

    with shop.reader:
        with pytest.raises(KeyboardInterrupt):
            shop.create(sales(), on_progress=interrupt)
        shop.orders.update_many({}, {"$inc": {"price": 1}})
        shop.ask(sales(), "Rebuilding")
        done = []
        assert shop.create(sales(), on_progress=done.append)["outcome"] == "Created"
        assert done[0]["done"] > 5 and shop.starts() == 1
        shop.ask(sales())


def test_a_running_daemon_builds_folds_and_audits(database):
    shop = Shop(database, CONFIG.model_copy(update={"audit_hours": 0.3 / 3600}))
    fill(shop)

    def write(stopping):
        while not stopping.wait(0.01):
            shop.orders.update_one(
                {"_id": int(time.monotonic() * 1000) % 60}, {"$inc": {"price": 1}}
            )

    def is_audited():
        shop.ask(sales())
        return shop.admin.list_rollups()[0]["audit_outcome"]

    with shop.reader, shop.projector(), in_threads(write):
        shop.create(sales())
        assert wait_until(is_audited) and is_audited() == "InParity"


@pytest.mark.parametrize(
    "damage",
    [
        lambda rows: rows.update_one({}, {"$inc": {"entries.0.v0": 1}}),
        lambda rows: rows.delete_one({}),
        lambda rows: rows.insert_one({**rows.find_one(), "_id": "stray"}),
    ],
)
def test_an_audit_finds_and_repairs_a_damaged_row(shop, damage):
    shop.create(sales())
    assert shop.admin.audit_rollup("r")["outcome"] == "InParity"
    damage(shop.rows())
    report = shop.admin.audit_rollup("r")
    assert (report["outcome"], report["differing_rows"]) == ("Repaired", 1)
    shop.ask(sales())
    assert len(own_collections(shop)) == 1


def test_rows_that_cannot_be_right_are_not_served_and_are_built_again(shop):
    shop.create(sales())
    shop.rows().delete_many({})
    shop.orders.delete_one({"_id": 0})
    shop.ask(sales(), "Stale")
    shop.fold()
    shop.ask(sales())


@pytest.mark.parametrize("victim", ["orders", "rows"])
@pytest.mark.parametrize("is_reader_new", [False, True])
def test_a_dropped_collection_is_noticed(shop, victim, is_reader_new):
    shop.create(sales())
    if not is_reader_new:
        shop.ask(sales())
    (shop.orders if victim == "orders" else shop.rows()).drop()
    shop.orders.insert_one({"state": "paid", "at": MARCH})
    shop.ask(sales(), "SourceChanged")
    shop.fold()
    shop.ask(sales())


def test_a_view_in_place_of_the_source_is_answered_live(shop):
    shop.create(sales())
    shop.ask(sales())
    shop.customers.insert_one({})
    shop.admin.create_rollup("other", "customers", [{"$count": "n"}])
    shop.orders.rename("old")
    shop.database.create_collection("orders", viewOn="old")
    shop.customers.insert_one({})
    shop.fold()
    other = shop.reader.aggregate("customers", [{"$count": "n"}])
    assert (other, other.rollup) == ([{"n": 2}], "other")
    answer = shop.reader.aggregate("orders", sales())
    assert answer == list(shop.orders.aggregate(sales())) and "is a view" in answer.detail
    if not shop.database.client.is_mongos:  # a router gives a view no snapshot
        shop.ask(sales(), "Stale")


def test_a_drop_under_a_running_daemon_is_not_taken_for_damage(shop, monkeypatch, caplog):
    shop.create(sales())
    prepare, dropped = RollupProjection.prepare, threading.Event()

    def drop_first(projection, span):
        if not dropped.is_set():
            shop.admin.drop_rollup("r")
        try:
            return prepare(projection, span)
        finally:
            dropped.set()

    monkeypatch.setattr(RollupProjection, "prepare", drop_first)
    shop.orders.delete_one({"_id": 0})
    with shop.projector():
        assert dropped.wait(60)
    assert "damaged" not in caplog.text and not own_collections(shop)


def test_drop_removes_all_of_it(shop):
    shop.create(sales())
    shop.ask(sales())
    shop.admin.drop_rollup("r")
    shop.ask(sales(), "NoRollup")
    assert not own_collections(shop) and shop.admin.list_rollups() == []
    assert shop.database["truetally.projector"].find_one("position")["times"] == {}
    for action in (shop.admin.drop_rollup, shop.admin.audit_rollup):
        with pytest.raises(RollupNotFound):
            action("r")


@pytest.mark.parametrize(
    ("name", "collection", "pipeline", "error", "named"),
    [
        ("a.b", "orders", sales(), InvalidPipeline, "cannot name"),
        ("r", "order", sales(), InvalidPipeline, "no collection 'order'"),
        ("r", "$cmd", sales(), InvalidPipeline, "not the name"),
        ("r", "orders", sales({"$nonsense": 1}), InvalidPipeline, "MongoDB rejects.*nonsense"),
        ("r", "orders", [*sales(), {"$merge": "x"}], UnsupportedPipeline, "writes"),
        ("r", "view", sales(), UnsupportedPipeline, "is a view"),
        ("r", "series", sales(), UnsupportedPipeline, "time-series"),
    ],
)
def test_bad_input_changes_nothing(shop, name, collection, pipeline, error, named):
    shop.database.create_collection("view", viewOn="orders")
    shop.database.create_collection("series", timeseries={"timeField": "at"})
    before = set(shop.database.list_collection_names())
    with pytest.raises(error, match=named):
        shop.admin.create_rollup(name, collection, pipeline)
    assert set(shop.database.list_collection_names()) == before


def test_any_read_only_pipeline_is_answered_and_says_why_it_is_live(shop):
    shop.create(sales())
    assert "price" in shop.ask(sales(price=4), "NoRollup").detail
    assert (
        "$limit" in shop.ask([{"$sort": {"_id": 1}}, {"$limit": 2}], "UnsupportedPipeline").detail
    )
    assert (
        "KiB" in shop.ask(sales(state={"$nin": list(range(50_000))}), "UnsupportedPipeline").detail
    )
    assert shop.reader.aggregate("orders", sales(), live=True).fallback_reason == "LiveRequested"
    assert shop.reader.aggregate("orders", [{"$indexStats": {}}])[0]["name"] == "_id_"
    assert shop.reader.aggregate("absent", sales()) == []
    shop.database.create_collection("capped", capped=True, size=4096).insert_one({"_id": 1})
    assert shop.reader.aggregate("capped", []) == [{"_id": 1}]
    with pytest.raises(OperationFailure, match=r"MongoDB rejects.*nonsense"):
        shop.reader.aggregate("orders", [*sales(), {"$nonsense": 1}])
    with pytest.raises(UnsupportedPipeline):
        shop.reader.aggregate("orders", [{"$out": "copy"}])


def test_explain_and_count_documents(shop):
    shop.create(sales(), name="shops")
    shop.create(sales("$state"), name="states")
    explained = shop.reader.explain("orders", sales())
    assert explained["rollup"] == "shops"
    assert [it["serves"] for it in explained["rollups"]] == [True, False]
    assert "groups by" in explained["rollups"][1]["reason"]
    for tests, source in (
        ({"state": "paid"}, "Materialized"),
        ({"state": 1}, "Materialized"),
        ({"shop": 1}, "AuthoritativeFallback"),
    ):
        count = shop.reader.count_documents("orders", tests)
        assert (count, count.read_source) == (shop.orders.count_documents(tests), source)


def test_an_unchanged_question_is_answered_from_memory(shop):
    shop.create(sales())
    shop.ask(sales())[0]["n"] = "changed by the caller"
    shop.orders.update_many({}, {"$set": {"unread": 1}})
    reads = shop.admin.list_rollups()[0]["reads"]
    shop.ask(sales())
    assert shop.admin.list_rollups()[0]["reads"] == reads


def test_later_stages_see_other_collections_as_they_are_now(shop):
    names = {"from": "customers", "localField": "_id", "foreignField": "_id", "as": "names"}
    shop.create(sales())
    shop.orders.delete_one({"_id": 0})
    for number in range(2):
        shop.customers.insert_one({"_id": number})
        shop.ask([*sales(), {"$lookup": names}])


def test_answers_are_decoded_with_the_callers_codec(shop):
    codec = CodecOptions(tz_aware=True, uuid_representation=UuidRepresentation.STANDARD)
    database, owner = shop.database.with_options(codec_options=codec), uuid.uuid4()
    database.orders.update_one({"_id": 0}, {"$set": {"state": owner}})
    shop.create(sales(["$state", "$at"]))
    with Reader(database, config=CONFIG) as reader:
        answer = reader.aggregate("orders", sales(["$state", "$at"], state=owner))
    assert answer.rollup == "r" and answer[0]["_id"] == [owner, MARCH.replace(tzinfo=UTC)]


@pytest.mark.anyio
async def test_the_async_reader_gives_the_same(shop, server_uri):
    shop.create(sales())
    shop.orders.insert_many({"state": "paid", "at": MARCH, "shop": n % 200} for n in range(1_500))
    async with (
        AsyncMongoClient(server_uri) as client,
        AsyncReader(client[shop.database.name], config=CONFIG) as reader,
    ):
        answer = await reader.aggregate("orders", [*sales(), {"$sort": {"_id": 1}}])
        assert answer == list(shop.orders.aggregate([*sales(), {"$sort": {"_id": 1}}]))
        assert answer.rollup == (await reader.explain("orders", sales()))["rollup"] == "r"
        assert await reader.count_documents("orders", {"shop": 1}) == shop.orders.count_documents(
            {"shop": 1}
        )


def test_an_audit_passes_a_ranked_row_whose_set_grew_and_shrank_but_not_a_wrong_rank(
    shop, monkeypatch
):
    monkeypatch.setattr("truetally.rollup.rows.PAGE_WEIGHT", 600)
    group = {"_id": "$shop", "n": {"$sum": 1}, "users": {"$addToSet": "$_id"}}
    shop.orders.delete_many({})
    shop.orders.insert_many({"_id": n, "shop": n % 2} for n in range(40))
    shop.create([{"$group": group}, {"$sort": {"n": -1}}, {"$limit": 1}])
    shop.orders.delete_many({"_id": {"$gt": 2}})
    shop.fold()
    assert shop.rows().count_documents({"rank": "unranked"}) == 2
    assert shop.admin.audit_rollup("r")["outcome"] == "InParity"
    for wrong in (0.0, "unranked"):
        assert shop.rows().update_one({"rank": 2.0}, {"$set": {"rank": wrong}}).modified_count
        assert shop.admin.audit_rollup("r")["outcome"] == "Repaired"
