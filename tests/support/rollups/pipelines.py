"""Seeded examples, and later pipelines that they should serve."""

from dataclasses import dataclass
from datetime import timedelta

from bson import Regex

from tests.support.rollups.documents import START


def lookup(local, foreign="_id", into="c"):
    return {
        "$lookup": {"from": "customers", "localField": local, "foreignField": foreign, "as": into}
    }


def unwind(path, **options):
    return {"$unwind": {"path": path, **options}}


KEEP = {"preserveNullAndEmptyArrays": True}
ORDER_FIELDS = ["at", "state", "shop", "tags", "meta", "amount", "qty", "user"]
# Stages, and the further values that they make available.
PREPARATIONS = [
    *[([], [])] * 6,
    ([{"$match": {"qty": {"$ne": 3}}}], []),
    (
        [
            {
                "$set": {
                    "state": "$shop",
                    "double": {"$cond": [{"$isNumber": "$qty"}, {"$multiply": ["$qty", 2]}, "x"]},
                }
            }
        ],
        ["$double"],
    ),
    ([{"$project": {**dict.fromkeys(ORDER_FIELDS, 1), "x": "$meta.x"}}], ["$x"]),
    ([{"$project": {"meta": {"x": 0}, "state": False}}, {"$unset": ["shop"]}], []),
    ([{"$addFields": {"size": {"$size": {"$objectToArray": "$$ROOT"}}}}], ["$size"]),
    ([{"$replaceRoot": {"newRoot": {"$mergeObjects": [{"shop": "none"}, "$$ROOT"]}}}], []),
    ([{"$replaceWith": {"_id": "$_id", "amount": "$qty", "state": "$meta", "at": "$closed"}}], []),
    ([{"$set": {"each": {"$divide": [100, "$qty"]}}}], ["$each"]),
    ([{"$unwind": "$tags"}], []),
    ([unwind("$items", includeArrayIndex="i", **KEEP)], ["$items.sku", "$items.qty", "$i"]),
    ([lookup("customer")], [{"$size": "$c"}, {"$sum": "$c.rate"}]),
    ([lookup("customer"), {"$unwind": "$c"}], ["$c.region", "$c.rate"]),
    (
        [lookup("customer", "code"), unwind("$c", **KEEP), {"$match": {"c.rate": {"$ne": 1}}}],
        ["$c.region"],
    ),
    (
        [{"$unwind": "$items"}, lookup("items.seller", "code"), {"$unwind": "$c"}],
        ["$c.region", "$items.qty"],
    ),
    ([lookup("items.seller"), {"$unwind": "$c"}], ["$c.region"]),
    ([{"$set": {"k": {"$toInt": "$shop"}}}, lookup("k"), unwind("$c", **KEEP)], ["$c.region"]),
    (
        [lookup("customer"), {"$unwind": "$c"}, lookup("c.parent", into="p"), {"$unwind": "$p"}],
        ["$p.region", "$c.rate"],
    ),
]
KEYS = [
    *("$state", "$shop", "$tags", "$meta.x", "$meta", "$user", "$qty", {"$type": "$amount"}),
    {"$ifNull": ["$shop", "none"]},
    {"$gt": ["$amount", 10_000]},
]
TIME_KEYS = [
    {"$dateToString": {"date": "$at", "format": "%Y-%m-%d"}},
    {"$dateToString": {"date": "$at", "format": "%m-%d %H", "timezone": "America/New_York"}},
    {"$dateTrunc": {"date": "$at", "unit": "week", "timezone": "Europe/London"}},
    {"$hour": {"date": "$at", "timezone": "Asia/Kolkata"}},
    {"$month": "$at"},
]
VALUES = ["$amount", "$amount", "$qty", "$user", "$at", "$meta.x", "$tags", "$meta", "$shop"]
SUMMED = [
    "$amount",
    "$amount",
    "$qty",
    2,
    0.1,
    {"$cond": [{"$eq": ["$state", "paid"]}, "$amount", 0]},
]
ORDERS = [{"at": 1}, {"amount": -1}, {"state": 1, "qty": -1}, {"meta.x": -1}, {"user": -1}]


@dataclass
class Case:
    example: list
    by: list
    fields: list  # what later pipelines may test
    fixed: dict
    body: list  # from the end of the leading $match through the grouping
    is_plain: bool  # its groups have `n`, and can be sorted by `_id`


def new_case(mess):
    pick = mess.random
    fields = pick.sample(["state", "shop", "tags", "meta.x", "items.sku"], pick.randrange(3))
    times = pick.choice([[], [], ["at"], ["at"], ["at"], ["meta.seen"], ["at", "closed"]])
    by = pick.sample([it for it in ("shop", "meta", "user") if it not in fields], pick.randrange(2))
    fixed = pick.choice(
        [{}, {}, {}, {"amount": {"$gt": 15}}, {"$expr": {"$gt": ["$qty", "$amount"]}}]
    )
    match = {field: mess.word(["paid", "a"]) for field in fields}
    match |= {field: {"$gte": START, "$lt": START + timedelta(days=9)} for field in times}
    stages, values = pick.choice(PREPARATIONS)
    is_plain = False
    if pick.random() < 0.15:
        facets = {f"f{n}": grouping(pick, values)[0] for n in range(pick.randrange(1, 4))}
        body = [{"$facet": {"tags": [{"$unwind": "$tags"}, {"$sortByCount": "$tags"}], **facets}}]
    else:
        body, is_plain = grouping(pick, values)
    ranked = [{"$sort": {"n": -1, "_id": 1}}, {"$limit": 3}] if is_plain else []
    example = [{"$match": {**match, **fixed}}, *stages, *body, *ranked]
    return Case(example, by, [*fields, *times, *by], fixed, [*stages, *body], is_plain)


def grouping(pick, values):
    def part():
        return pick.choice(pick.choice([KEYS, KEYS, TIME_KEYS, values or KEYS]))

    kind = pick.random()
    if kind < 0.05:
        return [{"$count": "n"}], False
    if kind < 0.1:
        return [{"$sortByCount": part()}], False
    outputs, sort = {"n": pick.choice([{"$sum": 1}, {"$count": {}}])}, []
    for number in range(pick.randrange(4)):
        operator = pick.choice(
            [
                "$sum",
                "$sum",
                "$avg",
                "$min",
                "$max",
                "$addToSet",
                "$top",
                "$bottom",
                "$first",
                "$last",
            ]
        )
        order = {**pick.choice(ORDERS), "_id": 1}
        # Ties remain among the copies that $unwind makes, so these take only what copies share.
        output = pick.choice(["$_id", "$amount", ["$user", "$qty"]])
        if operator in ("$sum", "$avg"):
            outputs[f"sum{number}"] = {operator: pick.choice(SUMMED + values)}
        elif operator in ("$top", "$bottom"):
            outputs[f"exact{number}"] = {operator: {"sortBy": order, "output": output}}
        elif operator in ("$first", "$last"):
            outputs[f"exact{number}"], sort = {operator: "$amount"}, [{"$sort": order}]
        else:
            name = "set" if operator == "$addToSet" else "best"
            outputs[f"{name}{number}"] = {operator: pick.choice(VALUES + values)}
    if kind < 0.2:
        bucket = {"groupBy": "$amount", "boundaries": [0, 5_000, 12_000.5], "output": outputs}
        return [*sort, {"$bucket": {**bucket, "default": "other"}}], False
    if kind < 0.35:
        key = pick.choice([{"$toString": {"$gt": ["$qty", 2]}}, {"$type": "$amount"}, "$user"])
        key = {"$cond": [{"$isArray": "$user"}, None, "$user"]} if key == "$user" else key
        return [*sort, {"$group": {"_id": key, **outputs}}], True
    key = pick.choice([None, part(), part(), {"a": part()}, {"a": part(), "b": part()}])
    return [*sort, {"$group": {"_id": key, **outputs}}], False


def later_pipeline(mess, case):
    """A pipeline, and whether it defines the order of its results."""
    pick = mess.random
    tests = [condition_on(mess, field) for field in case.fields if pick.random() < 0.75]
    if len(tests) > 1 and pick.random() < 0.2:
        tests = [{pick.choice(["$or", "$nor"]): tests[:2]}, *tests[2:]]
    matches = [{"$match": it} for it in [*tests, case.fixed]]
    if pick.random() < 0.5:
        matches = [{"$match": {"$and": [*tests, case.fixed]}}]
    last = next(iter(case.body[-1]))
    if last == "$facet" and len(case.body) == 1 and "at" in case.fields:
        facets = {
            name: [*[{"$match": {"at": {"$gt": mess.instant()}}}] * pick.randrange(2), *stages]
            for name, stages in case.body[0]["$facet"].items()
        }
        return [*matches, {"$facet": facets}], False
    afters = [[], [], [], [{"$count": "groups"}]]
    if last in ("$group", "$bucket"):
        afters += [[{"$match": {"n": {"$gt": 1}}}], [{"$group": {"_id": "$n", "m": {"$sum": 1}}}]]
    if case.is_plain and pick.random() < 0.6:
        top = [{"$sort": {"n": -1, "_id": 1}}, {"$limit": pick.randrange(1, 6)}]
        return [*matches, *case.body, *top], True
    after = pick.choice(afters)
    return [*matches, *case.body, *after], last == "$bucket" and not after


def condition_on(mess, field):
    pick = mess.random
    if field in ("at", "closed", "meta.seen"):
        low, high = sorted([mess.instant(), mess.instant()])
        lower, upper = pick.choice(["$gt", "$gte"]), pick.choice(["$lt", "$lte"])
        ranges = [{lower: low, upper: high}] * 6 + [
            {lower: low},
            {upper: high},
            {lower: high, upper: low},
        ]
        others = [low, {"$in": [low, high, None]}, {"$ne": low}, {"$not": {lower: low}}, None]
        others += [{"$type": "date"}, {"$elemMatch": {lower: low}}, {"$gte": "2024"}]
        if pick.random() < 0.1:
            return {"$expr": {"$and": [{lower: [f"${field}", low]}, {"$gt": [high, f"${field}"]}]}}
        return {field: pick.choice(ranges * 3 + others)}
    usual = {"state": ["paid", "new"], "tags": "abc", "items.sku": "pq", "user": ["u1", "u2"]}
    value = mess.word(usual[field]) if field in usual else mess.small(3)
    if field == "meta" and pick.random() < 0.7:
        field = "meta.x"
    if pick.random() < 0.08:
        return {"$expr": {pick.choice(["$eq", "$gt"]): [{"$ifNull": [f"${field}", 0]}, value]}}
    operators = [{"$ne": value}, {"$in": [value, None]}, {"$nin": [value, True]}, {"$gte": value}]
    operators += [
        None,
        {"$exists": pick.random() < 0.5},
        {"$type": pick.choice(["int", "double", "array"])},
    ]
    operators += [
        {"$size": 2},
        {"$all": [value]},
        {"$elemMatch": {"$ne": value}},
        Regex("^[pa]"),
        [],
    ]
    return {field: pick.choice([value] * 8 + operators)}
