"""Values that are hard to take back out of a stored result, before and after the fold."""

from datetime import datetime, timedelta

import bson
import pytest
from bson import Decimal128, Int64, ObjectId
from bson.raw_bson import RawBSONDocument

from truetally.core.errors import InvalidPipeline

INF, NAN = float("inf"), float("nan")
MARCH = datetime(2024, 3, 1)
DAY = {"$dateToString": {"date": "$at", "format": "%Y-%m-%d", "timezone": "America/New_York"}}


def grouped(key=None, match=None, **outputs):
    return [{"$match": match or {}}, {"$group": {"_id": key, "n": {"$sum": 1}, **outputs}}]


def since(start, end=datetime(2025, 1, 1)):
    return {"at": {"$gte": start, "$lt": end}}


def test_a_sum_forgets_whatever_is_deleted(shop):
    visitors = [1e300, NAN, INF, -INF, 0.1, Int64(1), Int64(2**63 - 1), Decimal128("1.500")]
    shop.orders.insert_many({"k": k, "x": x} for k in range(len(visitors)) for x in (1, 2, "text"))
    shop.orders.insert_many({"k": "decimal", "x": Decimal128(x)} for x in ("0.5", "2"))
    shop.orders.insert_many({"k": "double", "x": x} for x in (0.1, 0.2, 1e-300))
    pipeline = grouped("$k", total={"$sum": "$x"}, mean={"$avg": "$x"})
    shop.create(pipeline)
    before = shop.ask(pipeline)
    shop.orders.insert_many({"k": k, "x": x, "visitor": 1} for k, x in enumerate(visitors))
    shop.orders.insert_one({"k": "decimal", "x": Decimal128("0.001"), "visitor": 1})
    shop.orders.insert_one({"k": "double", "x": 1e300, "visitor": 1})
    shop.ask_before_and_after_a_fold(pipeline)
    shop.orders.delete_many({"visitor": 1})
    after = shop.ask_before_and_after_a_fold(pipeline)
    assert sorted(map(bson.encode, after)) == sorted(map(bson.encode, before))
    assert shop.starts() == 1


def test_rows_that_overflow_and_cancel_give_mongodbs_type(shop):
    large = {"int": 2**31 - 1, "long": Int64(2**63 - 1)}
    shop.orders.insert_many(
        {"k": k, "side": sign, "x": type(x)(sign * x)}
        for k, x in large.items()
        for sign in (1, 1, 1, -1, -1, -1)
    )
    shop.create(grouped("$k", total={"$sum": "$x"}), "side")
    totals = shop.ask(grouped("$k", total={"$sum": "$x"}))
    assert {it["_id"]: type(it["total"]) for it in totals} == {"int": int, "long": Int64}
    totals = shop.ask(grouped("$k", {"side": 1}, total={"$sum": "$x"}))
    assert {it["_id"]: type(it["total"]) for it in totals} == {"int": Int64, "long": float}
    shop.orders.insert_many(
        {"k": "long", "side": it, "x": Int64(it * 2**62)} for it in [1, -1] * 200
    )
    shop.ask(grouped("$k", total={"$sum": "$x"}), "UncountedDocuments")


def test_keys_keep_their_types_and_missing_is_null_only_as_mongodb_has_it(shop):
    values = [1.0, 1, True, None, [1.0], [1], {"a": Int64(2)}, {"a": 2}, -0.0, 0]
    shop.orders.insert_many([{}, *({"_id": n, "k": it} for n, it in enumerate(values))])
    keys = ["$k", {"k": "$k"}, {"k": "$k", "other": "$other"}]
    pipeline = [
        {"$facet": {f"f{n}": grouped(key, set={"$addToSet": "$k"}) for n, key in enumerate(keys)}}
    ]
    shop.create(pipeline)
    shop.ask(pipeline, has_twins=True)
    shop.orders.delete_many({"_id": {"$in": [0, 4, 6, 8]}})
    shop.ask_before_and_after_a_fold(pipeline)


def test_values_that_python_cannot_hold_reach_rows_unchanged(shop):
    elements = [
        b"\x06k\0",
        b"\x02k\0\2\0\0\0\xff\0",
        b"\x02k\0\2\0\0\0\xfe\0",
    ]
    bodies = [b"\x07_id\0" + ObjectId().binary + it + b"\0" for it in elements]
    shop.orders.insert_many(
        RawBSONDocument((len(it) + 4).to_bytes(4, "little") + it) for it in bodies
    )
    shop.orders.insert_one({"k": {"$id": 1, "$ref": "x"}})
    counted = [*grouped("$k", best={"$max": "$k"}), {"$sortByCount": {"$type": "$_id"}}]
    shop.create(counted, "k")
    shop.ask(counted)
    shop.orders.delete_one({"k": {"$type": "string"}})
    shop.ask_before_and_after_a_fold(
        [{"$match": {"k": {"$type": ["string", "undefined"]}}}, *counted]
    )


def test_a_filter_sees_dimensions_through_arrays_as_on_the_source(shop):
    values = [[{"x": 1}, {"y": 1}], [{"x": 1}], [], [5], 5, {"x": [1, None]}, {"x": {"y": 2}}, None]
    shop.orders.insert_many([{}, *({"a": it} for it in values)])
    shop.create(grouped(match={"a.x": 1}))
    for test in (None, 1, {"$exists": False}, {"$ne": 1}, {"$size": 2}, {"$type": "null"}):
        shop.ask(grouped(match={"a.x": test}))
    assert shop.ask(grouped(match={"a.x.y": 2})) == [{"_id": None, "n": 1}]
    assert shop.ask(grouped(match={"a.x": "absent"})) == []


def test_any_instants_across_a_change_of_clocks(shop):
    shop.orders.insert_many({"at": MARCH + timedelta(minutes=97 * n)} for n in range(700))
    shop.create(grouped(DAY, since(MARCH)))
    change = datetime(2024, 3, 10, 7)
    for start in (change, change - timedelta(milliseconds=1), MARCH + timedelta(minutes=97)):
        shop.ask(grouped(DAY, since(start, datetime(2024, 4, 2, 5, 3))))
        shop.ask(grouped(DAY, {"at": {"$gt": start}}))
        shop.ask(
            grouped(DAY, {"$or": [{"at": {"$lte": start}}, since(datetime(2024, 4, 1, 0, 1))]})
        )


def test_an_array_of_dates_is_counted_once(shop):
    dates = [MARCH + timedelta(minutes=it) for it in (10, 20, 5_000)]
    shop.orders.insert_many([{"at": dates}, {"at": dates[::2]}, {"at": dates[1]}, {"at": []}])
    shop.create(grouped(match=since(MARCH)))
    just_the_second = since(dates[1], dates[1] + timedelta(minutes=1))
    assert shop.ask(grouped(match=just_the_second)) == [{"_id": None, "n": 3}]


def test_a_document_that_fails_matters_only_to_pipelines_that_reach_it(shop):
    shop.orders.insert_many({"at": MARCH, "shop": n % 2, "qty": 1 + n} for n in range(30))
    shop.orders.insert_many({"at": "yesterday", "shop": 0} for _ in range(5))

    def shares(match):
        return grouped(DAY, match, total={"$sum": {"$divide": [8, "$qty"]}})

    shop.create(shares(since(MARCH)), "shop")
    shop.orders.insert_one({"at": MARCH, "shop": 1, "qty": 0})
    shop.ask_before_and_after_a_fold(shares({"shop": 0, **since(MARCH)}))
    for reaching in ({"shop": 0}, since(MARCH)):
        with pytest.raises(InvalidPipeline, match="MongoDB rejects"):
            shop.reader.aggregate("orders", shares(reaching))
    shop.orders.delete_many({"$or": [{"qty": 0}, {"at": "yesterday"}]})
    shop.ask_before_and_after_a_fold(shares({}))
    assert shop.starts() == 1


@pytest.mark.parametrize("field", ["dimension", "key", "value"])
def test_a_huge_value_makes_answers_live_while_it_is_there(shop, field):
    shop.orders.insert_one({"dimension": 1, "key": 1, "value": 1})
    pipeline = grouped("$key", best={"$max": "$value"})
    shop.create(pipeline, "dimension")
    shop.orders.insert_one({"_id": "huge", field: "x" * 9_000_000})
    shop.ask_before_and_after_a_fold(pipeline, reason="UncountedDocuments")
    shop.orders.delete_one({"_id": "huge"})
    shop.ask_before_and_after_a_fold(pipeline)
    assert shop.starts() == 1


def test_the_collections_collation_governs_filters_groups_and_ids(shop):
    shop.database.create_collection("orders", collation={"locale": "en", "strength": 2})
    names = ["apple", "Apple", "Zebra", "banana"]
    shop.orders.insert_many({"_id": f"id{n}", "k": it, "c": it} for n, it in enumerate(names))
    outputs = {"best": {"$max": "$k"}, "set": {"$addToSet": "$k"}}
    shop.create(grouped(None, {"c": "x"}, **outputs))
    assert shop.ask(grouped(None, **outputs), folds_case=True)[0]["best"] == "Zebra"
    shop.orders.delete_one({"_id": "id0"})
    shop.orders.insert_one({"_id": "ID0", "k": "Apple", "c": "APPLE"})
    answer = shop.ask_before_and_after_a_fold(grouped(None, {"c": "apple"}, **outputs))
    assert answer == [{"_id": None, "n": 2, "best": "Apple", "set": ["Apple"]}]


def test_extremes_stay_exact_when_all_the_kept_ones_are_deleted(shop):
    shop.orders.insert_many(
        {"k": n % 2, "x": n, "at": MARCH + timedelta(seconds=n)} for n in range(400)
    )
    order = {"sortBy": {"k": 1, "x": -1}, "output": "$$ROOT"}
    outputs = {"low": {"$min": "$at"}, "high": {"$max": "$x"}, "top": {"$top": order}}
    outputs |= {"first": {"$first": "$x"}, "last": {"$last": "$x"}}
    pipeline = [{"$match": since(MARCH)}, {"$sort": {"x": -1}}, *grouped("$k", **outputs)[1:]]
    shop.create(pipeline)
    for doomed in ({"$gte": 395}, {"$gte": 250}, {"$lt": 100}):
        shop.orders.delete_many({"x": doomed})
        shop.orders.insert_one({"k": 0, "x": 150.5, "at": MARCH + timedelta(seconds=150)})
        shop.ask_before_and_after_a_fold(pipeline)
    assert shop.starts() == 1


def test_a_sort_path_through_an_array_is_left_to_mongodb(shop):
    values = [{"x": 2}, {"x": [1, 3]}, {"x": []}, {}, 5]
    shop.orders.insert_many({"_id": n, "a": it} for n, it in enumerate(values))
    outputs = {"first": {"$first": "$_id"}, "last": {"$last": "$_id"}}
    pipeline = [{"$sort": {"a.x": -1, "_id": 1}}, *grouped(**outputs)]
    shop.create(pipeline)
    assert shop.ask(pipeline) == [{"_id": None, "n": 5, "first": 1, "last": 2}]
    # $sort takes this for null, and $bottom, in one of the two engines, for an empty array.
    shop.orders.replace_one({"_id": 2}, {"a": [7]})
    shop.ask(pipeline, "UncountedDocuments")


def test_a_sort_by_two_arrays_fails_as_it_does_live(shop):
    shop.orders.insert_many([{"a": [1], "b": 2}, {"a": 0, "b": [2]}])
    pipeline = [{"$sort": {"a": 1, "b": 1}}, *grouped(best={"$first": "$b"})]
    shop.create(pipeline)
    assert shop.ask(pipeline)[0]["best"] == [2]
    shop.orders.insert_one({"a": [], "b": [1, 2]})
    with pytest.raises(InvalidPipeline, match="parallel arrays"):
        shop.reader.aggregate("orders", pipeline)


def test_a_set_that_outgrows_its_row_is_spread_over_pages(shop):
    shop.orders.insert_many({"user": f"u{n}"} for n in range(500))
    pipeline = grouped(set={"$addToSet": "$user"})
    shop.create(pipeline)
    for users in (range(400, 2_000), range(1_500, 12_000)):
        pages = shop.rows().count_documents({})
        shop.orders.insert_many({"user": f"u{n}"} for n in users)
        shop.orders.delete_many({"user": {"$regex": "7$"}})
        shop.ask_before_and_after_a_fold(pipeline)
        assert shop.rows().count_documents({}) > pages
    assert shop.admin.audit_rollup("r")["outcome"] == "InParity"
    shop.orders.delete_many({})
    assert shop.ask_before_and_after_a_fold(pipeline) == []
    assert shop.rows().count_documents({}) == 0


def test_a_top_ten_reads_few_rows_and_stays_exact(shop):
    shop.orders.insert_many(
        {"k": n % 500, "x": n * 7 % 1_001, "state": "paid"} for n in range(1_500)
    )
    top = [{"$sort": {"total": -1, "_id": 1}}, {"$skip": 2}, {"$limit": 10}]
    pipeline = [*grouped("$k", {"state": "paid"}, total={"$sum": "$x"}), *top]
    shop.create(pipeline)
    if not shop.database.client.is_mongos:  # a router has no profiler
        shop.database.command("profile", 2)
        shop.ask(pipeline, is_ordered=True)
        shop.database.command("profile", 0)
        reads = shop.database.system.profile.find({"ns": shop.rows().full_name})
        assert 0 < sum(it.get("docsExamined", 0) for it in reads) < 150
    best = shop.ask(pipeline, is_ordered=True)
    shop.orders.delete_many({"k": {"$in": [it["_id"] for it in best]}})
    # Each of these makes one group of several rows, of which none is among the best alone.
    for parts in ([{"k": None}, {}], [{"k": 7.0}, {"k": Int64(7)}]):
        shop.orders.insert_many({"x": 1_400, "state": "paid", **it} for it in parts)
        shop.ask_before_and_after_a_fold(pipeline, is_ordered=True, has_twins=True)


def test_a_join_is_current_from_both_sides(shop):
    shop.customers.insert_many({"_id": n, "code": f"c{n}", "region": "north"} for n in range(3))
    keys = ["c0", "c1", ["c1", "c2"], "c9", None]
    shop.orders.insert_many([{"lines": [{}, 5]}, *({"lines": [{"code": it}]} for it in keys)])
    join = {"from": "customers", "localField": "lines.code", "foreignField": "code", "as": "c"}
    pipeline = [{"$unwind": "$lines"}, {"$lookup": join}, {"$unwind": "$c"}, *grouped("$c.region")]
    shop.create(pipeline)
    for change in (
        lambda: shop.customers.update_one({"_id": 1}, {"$set": {"region": "south"}}),
        lambda: shop.customers.update_one({"_id": 0}, {"$set": {"code": ["c9", "c2"]}}),
        lambda: shop.customers.insert_one({"_id": 3, "region": "nowhere"}),
        lambda: shop.customers.delete_many({"_id": {"$gte": 2}}),
    ):
        change()
        shop.ask_before_and_after_a_fold(pipeline)
    assert shop.starts() == 1
