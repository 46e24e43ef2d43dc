"""Rollups over HTTP, from a sidecar that has no catalogue."""

import codecs
import csv
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from uuid import uuid4

import pytest
from bson import Binary, ObjectId, json_util
from click.testing import CliRunner
from pymongo.read_concern import ReadConcern

from tests.support.shop import TODAY, order, sales
from tests.support.sidecar import SCREENING, SECRET, SidecarProcess, bearer, refusal
from tests.support.world import eventually
from truetally.cli.main import main

WEEK = {"$gte": TODAY - timedelta(days=6, hours=5), "$lt": TODAY - timedelta(days=1)}


def holder(shop_id="north", rollups=("sales",), **claims):
    return bearer(shop_id=shop_id, rollups=list(rollups), **claims)


def ask(shop, match=None, name="sales", headers=None, route="query", sidecar=None):
    body = json_util.dumps({"match": match or {}})
    http = (sidecar or shop.sidecar).http
    return http.post(f"/api/rollups/{name}/{route}", content=body, headers=headers or holder())


def documents(response):
    assert response.status_code == 200, response.text
    return json_util.loads(response.text)["documents"]


def revenue(response):
    return sum(it["revenue"] for it in documents(response))


def events(shop, headers, name="sales"):
    return shop.sidecar.events(None, headers, f"/api/rollups/{name}/events")


@pytest.mark.parametrize(
    "match",
    [
        {},
        {"placed": WEEK},
        {"placed": {"$gt": TODAY - timedelta(days=35)}, "channel": "app"},
        {"channel": {"$in": ["web", "phone", None]}},
        {"channel": {"$nin": ["web"], "$exists": True}},
        {"channel": {"$gte": "b", "$ne": "x"}},
        {"channel": "$channel"},
    ],
)
def test_the_answer_is_mongodbs_own_for_the_example_with_these_conditions(shop, match):
    response = ask(shop, match)
    assert documents(response) == shop.database.orders.aggregate(sales(**match)).to_list()
    answer = response.json()
    assert list(answer) == ["read_source", "fallback_reason", "rollup", "as_of", "documents"]
    assert (answer["read_source"], answer["rollup"]) == ("Materialized", "sales")


def test_a_write_is_in_the_next_answer(shop):
    for count in (1, 2):
        shop.database.orders.insert_one(order("fresh"))
        assert revenue(ask(shop, headers=holder("fresh"))) == 10 * count


def test_requests_that_wait_together_get_their_own_shop_and_their_own_write(shop):
    def write_and_read(shop_id):
        shop.database.orders.insert_one(order(shop_id))
        least = committed.count_documents({"shop": shop_id})
        seen = revenue(ask(shop, headers=holder(shop_id)))
        assert 10 * least <= seen <= 10 * committed.count_documents({"shop": shop_id})

    # A plain read would also count other threads' writes that are not yet acknowledged.
    committed = shop.database.orders.with_options(read_concern=ReadConcern("majority"))
    shop.database.orders.insert_many(order("large") for _ in range(200))
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(write_and_read, ["small", "large"] * 60))


@pytest.mark.parametrize(
    "body",
    [
        '{"pipeline": [{"$count": "n"}]}',
        '{"match": {}, "live": true}',
        '{"match": []}',
        '{"match": {"shop": "south"}}',
        '{"match": {"state": "test"}}',
        '{"match": {"channel.length": 3}}',
        '{"match": {"$or": [{"channel": "web"}]}}',
        '{"match": {"$expr": true}}',
        '{"match": {"channel": {"$regex": "w"}}}',
        '{"match": {"channel": {"$regularExpression": {"pattern": "w", "options": ""}}}}',
        '{"match": {"channel": {"$in": [{"$regularExpression": {"pattern": "", "options": ""}}]}}}',
        '{"match": {"channel": {"$not": {"$eq": "web"}}}}',
        '{"match": {"channel": {"$eq": {"$ne": 1}}}}',
        '{"match": {"channel": {"$eq": "web", "a": 1}}}',
        '{"match": {"channel": {"$in": "web"}}}',
        '{"match": {"channel": {"$in": [' + "1," * 1000 + "1]}}}",
        '{"match": {"channel": {"$exists": "yes"}}}',
        '{"match": {"channel": {"$oid": "nonsense"}}}',
        '{"match": {"channel": {"$numberLong": "99999999999999999999"}}}',
        '{"match": {"channel": {"a\\u0000b": 1}}}',
        '{"match": {"channel": ' + "[" * 20 + "]" * 20 + "}}",
        '{"match": {"placed": {"$gte": "2026-03-01"}}}',
        '{"match": {"placed": {"$gte": {"$date": "last week"}}}}',
    ],
    ids=lambda body: body[:60],
)
def test_anything_but_the_range_and_the_by_fields_is_refused(shop, body):
    response = shop.sidecar.http.post("/api/rollups/sales/query", content=body, headers=holder())
    assert refusal(response)[0] == 422


def test_forbidden_and_unknown_rollups_look_alike(shop):
    http = shop.sidecar.http
    unknown = ask(shop, name="nothing", headers=holder(rollups=["nothing"]))
    assert refusal(unknown) == (404, "RollupNotFound")
    for headers in (
        bearer(shop_id="north"),
        bearer(shop_id="north", rollups="wholesales"),
        holder(rollups=["other"]),
        *(holder(it) for it in (None, "", [], {"$ne": ""}, [{"$ne": ""}], True)),
    ):
        answers = [ask(shop, {"state": 1}, headers=headers, route=it) for it in ("query", "export")]
        answers += [
            http.get(f"/api/rollups/sales/{it}", headers=headers) for it in ("events", "values")
        ]
        assert {(it.status_code, it.text) for it in answers} == {(404, unknown.text)}
        assert http.get("/api/rollups", headers=headers).json() == {"items": []}
    assert http.get("/api/rollups", headers={"Authorization": ""}).status_code == 401


def test_a_claim_decides_the_shop_and_nothing_shows_another(shop):
    http, south = shop.sidecar.http, holder("south")
    assert revenue(ask(shop, headers=south)) == 30_000
    assert revenue(ask(shop, headers=holder(["north", "south"]))) == 30_450
    listed = http.get("/api/rollups", headers=south)
    assert "north" not in listed.text
    [item] = listed.json()["items"]
    assert (item["time"]["field"], item["by"][0]["field"]) == ("placed", "channel")
    for headers, channels in ((south, ["phone"]), (holder(), ["app", "web"])):
        [field] = http.get("/api/rollups/sales/values", headers=headers).json()["fields"]
        assert sorted(field["values"]) == channels


def test_a_match_on_a_bound_field_only_narrows_it_and_ids_keep_their_types(shop):
    ids = [ObjectId(), Binary.from_uuid(uuid := uuid4()), 7, "7"]
    shop.database.typed.insert_many({"shop": it, "total": 10**n} for n, it in enumerate(ids))
    pipeline = [{"$group": {"_id": None, "revenue": {"$sum": "$total"}}}]
    shop.admin.create_rollup("typed", "typed", pipeline, ["shop"], claims={"shop": "shop_id"})

    def total(claim, match=None):
        return revenue(ask(shop, match, "typed", holder(claim, ["typed"])))

    assert [total(it) for it in (str(ids[0]), str(uuid), 7, "7")] == [1, 10, 100, 1000]
    assert total(7, {"shop": "7"}) == 0
    assert total(7, {"shop": {"$exists": True}}) == 100


def test_events_tell_of_ones_own_shop_alone(shop):
    orders = shop.database.orders
    with events(shop, holder("a")) as (first, a), events(shop, holder("b")) as (_, b):
        for _ in range(2):
            moving = orders.insert_one(order("a")).inserted_id
            heard = next(a)
        assert heard["data"] == {"revision": heard["id"], "scope": "rollup", "family": None}
        assert first < heard["id"] <= ask(shop).json()["as_of"]

        orders.update_one({"_id": moving}, {"$set": {"shop": "b"}})
        moved = next(b)["id"]
        assert moved > heard["id"] and next(a)["id"] == moved
        orders.delete_one({"_id": moving})
        deleted = next(b)["id"]
        orders.insert_one(order("a"))
        assert next(a)["id"] > deleted


def test_among_many_shops_only_the_one_that_changed_is_told(shop):
    with ExitStack() as exits:
        streams = [exits.enter_context(events(shop, holder(f"m{n}")))[1] for n in range(70)]
        shop.database.orders.insert_one(order("m37"))
        first = next(streams.pop(37))["id"]
        shop.database.orders.insert_many(order(f"m{n}") for n in range(70))
        assert all(next(frames)["id"] > first for frames in streams)


def test_a_reconnect_tells_only_of_what_ones_own_shop_missed(shop):
    last_id = ask(shop).json()["as_of"]
    shop.database.orders.insert_one(order("c"))
    with events(shop, {**holder("c"), "Last-Event-ID": last_id}) as (first, frames):
        assert first == last_id < next(frames)["id"]
    with events(shop, {**holder("d"), "Last-Event-ID": last_id}) as (_, frames):
        before = ask(shop).json()["as_of"]
        shop.database.orders.insert_one(order("d"))
        assert next(frames)["id"] > before


def test_a_joined_change_is_told_to_the_shops_that_it_affects_until_the_drop(shop):
    shop.database.products.insert_many({"_id": it, "kind": "tea"} for it in (1, 2, 3))
    shop.database.orders.create_index("product")
    lookup = {"from": "products", "localField": "product", "foreignField": "_id", "as": "of"}
    pipeline = [{"$lookup": lookup}, {"$unwind": "$of"}, {"$sortByCount": "$of.kind"}]
    shop.admin.create_rollup("kinds", "orders", pipeline, claims={"shop": "shop_id"})
    with (
        events(shop, holder("north", ["kinds"]), "kinds") as (_, north),
        events(shop, holder("south", ["kinds"]), "kinds") as (_, south),
    ):
        shop.database.products.update_one({"_id": 3}, {"$set": {"kind": "coffee"}})
        first = next(south)["id"]
        shop.database.products.delete_one({"_id": 2})
        assert next(north)["id"] > first
        shop.admin.drop_rollup("kinds")
        assert list(south) == []


def test_a_download_opens_in_a_spreadsheet_and_runs_nothing(shop):
    shop.database.notes.insert_many([{"text": "=1+1", "n": -2}, {"text": "Zoë", "n": 1}])
    pipeline = [{"$group": {"_id": {"text": "$text"}, "n": {"$sum": "$n"}}}, {"$sort": {"n": 1}}]
    shop.admin.create_rollup("notes", "notes", pipeline)
    file = ask(shop, name="notes", headers=holder(rollups=["notes"]), route="export")
    assert file.content.startswith(codecs.BOM_UTF8)
    rows = csv.reader(io.StringIO(file.content.decode("utf-8-sig")))
    assert list(rows) == [["_id.text", "n"], ["'=1+1", "-2"], ["Zoë", "1"]]


def test_a_failing_pipeline_quotes_no_document(shop):
    shop.database.odd.insert_one({"n": "1"})
    shop.admin.create_rollup("odd", "odd", [{"$group": {"_id": {"$toInt": "$n"}}}])
    shop.database.odd.insert_one({"n": "a secret"})
    response = ask(shop, name="odd", headers=holder(rollups=["odd"]))
    assert refusal(response) == (422, "InvalidPipeline")
    assert "secret" not in response.text


def test_rollups_need_no_catalogue_whether_or_not_one_is_named(shop):
    assert shop.sidecar.http.get("/readyz").status_code == 200
    assert refusal(shop.sidecar.query("p1", SCREENING))[0] == 404
    with SidecarProcess({"TRUETALLY_URI": shop.uri}, max_response_bytes=1000) as usual:
        eventually(lambda: usual.http.get("/readyz").is_success)
        assert revenue(ask(shop, {"placed": WEEK}, sidecar=usual)) == 75
        assert refusal(ask(shop, sidecar=usual)) == (413, "StatisticsResponseCapacityExceeded")


def test_a_link_asks_for_the_claims_that_a_rollup_binds(shop):
    def link(*arguments):
        environment = {"TRUETALLY_URI": shop.uri, "TRUETALLY_JWT_SECRET": SECRET}
        return CliRunner().invoke(main, ["link", *arguments], env=environment)

    assert "Add --claim shop_id=VALUE" in link("sales").stderr
    assert "is no claim of sales" in link("sales", "--claim", "shop=south").stderr
    assert "no project or rollup 'sale'" in link("sale").stderr
    address, _, token = (
        link("sales", "--claim", "shop_id=south").stdout.strip().partition("&token=")
    )
    assert address == "http://127.0.0.1:8080/#rollup=sales"
    assert revenue(ask(shop, headers={"Authorization": f"Bearer {token}"})) == 30_000
