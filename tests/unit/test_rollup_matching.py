"""What an example becomes, and which later pipelines it may serve."""

from datetime import datetime

import pytest

from truetally.rollup import InvalidPipeline, Mismatch, Plan, UnsupportedPipeline, analyse, match

MAY = {"$gte": datetime(2024, 5, 1), "$lt": datetime(2024, 6, 1)}
FILTER = {"state": "paid", "at": MAY, "price": {"$gt": 15}}
DOUBLE = {"$set": {"value": {"$multiply": ["$price", 2]}}}
GROUP = {"_id": {"shop": "$shop", "sku": "$sku"}, "n": {"$sum": 1}, "sum": {"$sum": "$value"}}
SALES = analyse("orders", [{"$match": FILTER}, DOUBLE, {"$group": GROUP}], by=["channel"])


def sales(filter=FILTER, before=(DOUBLE,), **changed):
    return [{"$match": filter}, *before, {"$group": {**GROUP, **changed}}]


def test_tested_fields_are_dimensions_or_time_and_a_threshold_stays_fixed():
    assert (SALES.dimensions, SALES.times) == (("state", "channel"), ("at",))
    assert SALES.fixed == [{"price": {"$gt": 15}}]


@pytest.mark.parametrize(
    "pipeline",
    [
        sales({"price": {"$gt": 15}}),
        sales({"$and": [{"price": {"$gt": 15}}, {"$or": [{"channel.name": None}, {"at": MAY}]}]}),
        sales({**FILTER, "$expr": {"$ne": [{"$toLower": "$state"}, "$channel"]}}),
        sales(before=[{"$addFields": DOUBLE["$set"]}, {"$sort": {"at": 1}}]),
        sales(_id=None, total={"$sum": "$value"}),
        [{"$sort": {"at": 1}}, *sales(), {"$sample": {"size": 1}}],
        [{"$match": FILTER}, {"$count": "orders"}],
    ],
)
def test_other_values_operators_and_later_stages_are_served(pipeline):
    assert isinstance(match(SALES, pipeline), Plan)


@pytest.mark.parametrize(
    ("pipeline", "reason"),
    [
        (sales({"state": "paid"}), "price"),
        (sales({"price": {"$gt": 16}}), "price"),
        (sales({"price": {"$gte": 15}}), "price"),
        (sales({"$or": [{"price": {"$gt": 15}}, {"state": "new"}]}), "price"),
        (sales({**FILTER, "user": 1}), "user"),
        (sales({**FILTER, "states": 1}), "states"),
        (sales({**FILTER, "$nor": [{"state": 1}, {"user": 1}]}), "user"),
        (sales({**FILTER, "$expr": {"$eq": ["$state", "$$ROOT.user"]}}), "user"),
        (sales({**FILTER, "$expr": {"$getField": "user"}}), "whole document"),
        (sales({**FILTER, "$expr": {"$eq": [{"$minute": "$at"}, 5]}}), "computes with at"),
        (sales({**FILTER, "$expr": {"$lt": ["$at", "$$NOW"]}}), "$$NOW"),
        (sales({**FILTER, "$sampleRate": 0.5}), "$sampleRate"),
        (
            sales({**FILTER, "at": {"$in": [datetime(1900 + n, 1, 1) for n in range(60)]}}),
            "instants",
        ),
        (sales(before=[]), "Before the grouping"),
        (sales(before=[DOUBLE, {"$match": {"state": "paid"}}]), "Before the grouping"),
        (
            sales(before=[{"$set": {"value": {"$multiply": ["$price", 2.0]}}}]),
            "Before the grouping",
        ),
        (sales(before=[DOUBLE, {"$limit": 5}]), "$limit"),
        (sales(_id={"sku": "$sku", "shop": "$shop"}), "groups by"),
        (sales(_id="$shop"), "groups by"),
        (sales(sum={"$avg": "$value"}), "$avg"),
        (sales(n={"$sum": True}), "true"),
        (sales(n={"$sum": 1.0}), "1.0"),
    ],
)
def test_a_pipeline_that_only_resembles_it_is_not(pipeline, reason):
    outcome = match(SALES, pipeline)
    assert isinstance(outcome, Mismatch) and reason in outcome.reason


def test_unwound_rows_do_not_count_documents():
    tags = analyse("orders", [{"$unwind": "$tags"}, {"$sortByCount": "$tags"}])
    assert isinstance(match(tags, [{"$count": "n"}]), Mismatch)


def test_first_is_served_only_in_its_own_order():
    def first(direction):
        return [{"$sort": {"at": direction}}, {"$group": {"_id": 1, "x": {"$first": "$x"}}}]

    assert isinstance(match(analyse("orders", first(1)), first(-1)), Mismatch)


@pytest.mark.parametrize(
    ("pipeline", "named"),
    [
        (sales(all={"$push": "$sku"}), r"\$push.*second \$group"),
        (sales(_id={"$rand": {}}), r"\$group uses \$rand"),
        (sales(before=[{"$set": {"age": "$$NOW"}}]), r"\$set uses \$\$NOW"),
        (sales(before=[{"$lookup": {"from": "x", "pipeline": [], "as": "y"}}]), r"\$lookup"),
        (sales({"$text": {"$search": "x"}}), r"\$text"),
        ([*sales(), {"$out": "x"}], r"Stage 4, \$out, writes"),
        ([{"$match": FILTER}], "groups nothing"),
        ([{"$facet": {"page": [{"$limit": 1}]}}], "'page' groups nothing"),
    ],
)
def test_a_refusal_names_the_stage(pipeline, named):
    with pytest.raises(UnsupportedPipeline, match=named):
        analyse("orders", pipeline)


def nested(levels):
    value = 1
    for _ in range(levels):
        value = {"$abs": value}
    return sales(_id=value)


def endless():
    value = {}
    value["$abs"] = value
    return sales(_id=value)


@pytest.mark.parametrize(
    ("pipeline", "named"),
    [
        ({"$group": GROUP}, "list of stages"),
        ([{"$match": {}, "$limit": 1}], "Stage 1"),
        ([{"state": "paid"}], "Stage 1"),
        ([{"$group": 5}], r"\$group is malformed"),
        (sales({"state": {1, 2}}), "cannot take"),
        (sales({"state": 2**64}), "cannot take"),
        (sales({"state": {"$in": list(range(50_000))}}), "256 KiB"),
        (sales(before=[DOUBLE] * 100), "102 stages"),
        (nested(70), "64 levels"),
        (nested(100_000), "64 levels"),
        (endless(), "64 levels"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_what_is_no_pipeline_or_is_past_a_limit_is_refused(pipeline, named):
    with pytest.raises(InvalidPipeline, match=named):
        analyse("orders", pipeline)
