"""Reading MongoDB's log, and gathering its queries by shape."""

import json
from datetime import datetime

import pytest

from truetally.core.errors import UnreadableFile
from truetally.rollup.slow_queries import MAX_LINE, SlowQueries
from truetally.rollup.suggestions import advise, gather

BY_STATE = {"$group": {"_id": "$state", "cents": {"$sum": "$cents"}}}


def entry(pipeline=(BY_STATE,), millis=100, options=(), outside=(), **attributes):
    command = {"aggregate": "orders", "pipeline": pipeline, **dict(options)}
    attributes = {"ns": "shop.orders", "command": command, "durationMillis": millis, **attributes}
    return json.dumps({"id": 51803, "msg": "Slow query", "attr": attributes, **dict(outside)})


def since(day):
    return {"$match": {"placed": {"$gte": {"$date": f"2026-03-{day:02}T00:00:00.000Z"}}}}


def shapes_of(*lines):
    return gather(SlowQueries("shop").in_log(lines))


def test_calls_with_other_values_and_endings_are_one_shape_and_the_costliest_leads():
    later_batch = {"aggregate": "orders", "pipeline": [since(2), BY_STATE]}
    first, second = shapes_of(
        entry(millis=250),
        entry([since(1), BY_STATE]),
        "Mar  1 host mongod[7]: " + entry([since(2), BY_STATE, {"$limit": 3}]),
        entry(command={"getMore": 1}, originatingCommand=later_batch),
    )
    assert (first.calls, first.milliseconds, second.calls, second.milliseconds) == (2, 300, 1, 250)
    assert first.example[0] == {"$match": {"placed": {"$gte": datetime(2026, 3, 2)}}}
    assert advise(first) == (True, (), None, ())


def test_a_count_command_is_the_pipeline_of_count_documents():
    [shape] = shapes_of(
        entry(command={"$db": "shop", "count": "orders", "query": {"state": "paid"}})
    )
    assert shape.example == [
        {"$match": {"state": "paid"}},
        {"$group": {"_id": 1, "n": {"$sum": 1}}},
    ]


def test_a_threshold_becomes_a_dimension_only_if_the_calls_change_it():
    def calls(*ages):
        return [entry([{"$match": {"age": {"$gt": age}}}, BY_STATE]) for age in ages]

    assert advise(*shapes_of(*calls(18, 18))) == (True, (), None, ())
    assert advise(*shapes_of(*calls(18, 21))) == (True, ("age",), None, ())


def test_a_constant_that_changes_in_the_grouping_is_pointed_out():
    [shape] = shapes_of(
        *(entry([{"$group": {"_id": {"$gt": ["$cents", limit]}}}]) for limit in (5, 6))
    )
    assert advise(shape).can_be_served and "groups by" in advise(shape).reason


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (entry([{"$group": {"_id": 1, "all": {"$push": "$a"}}}]), "$push"),
        (entry([since(1)]), "groups nothing"),
        (entry(options={"collation": {"locale": "fr"}}), "collation"),
    ],
)
def test_what_no_rollup_can_serve_says_why(line, cause):
    advice = advise(*shapes_of(line))
    assert not advice.can_be_served and cause in advice.reason


@pytest.mark.parametrize(
    ("line", "omission"),
    [
        (entry(outside={"truncated": {"command": {}}}), "truncated"),
        (
            json.dumps({"ns": "shop.a", "command": {"$truncated": "{ count: "}, "millis": 1}),
            "truncated",
        ),
        (entry()[:-20], "unreadable"),
        (entry("###"), "unreadable"),
        (entry(millis="soon"), "unreadable"),
        (entry(millis=float("nan")), "unreadable"),
        pytest.param('{"msg": "count", "a": ' + "[" * 100_000, "unreadable", id="deep"),
        (entry(options={"fromMongos": True}), "from_mongos"),
        (entry(ns="blog.orders"), "other_database"),
        (entry([{"$sample": {"size": 5}}, BY_STATE]), None),
        (entry([since(1)], options={"readConcern": {"atClusterTime": 1}}), None),
        (entry(appName="truetally"), None),
        (entry(ns="shop.truetally.rollups"), None),
        (entry([BY_STATE, {"$out": "copy"}]), None),
        (entry([{"$changeStream": {}}]), None),
        (entry(ok=0, errName="FailedToParse"), None),
        (entry(command={"explain": {"aggregate": "orders"}}), None),
    ],
)
def test_an_entry_that_cannot_be_used_is_left_out_and_counted(line, omission):
    queries = SlowQueries("shop")
    assert len(list(queries.in_log([line, entry()]))) == 1
    assert queries.left_out == ({omission: 1} if omission else {})


@pytest.mark.parametrize(
    ("lines", "message"),
    [([], "No line"), (["name,count"], "No line"), ([entry(), "x" * (MAX_LINE + 1)], "Line 2")],
    ids=["empty", "a table", "endless"],
)
def test_what_is_no_log_is_refused(lines, message):
    with pytest.raises(UnreadableFile, match=message):
        shapes_of(*lines)


def test_an_unsorted_first_is_offered_with_its_condition():
    group = {"$group": {"_id": "$sku", "name": {"$first": "$name"}}}
    unsorted, ordered = shapes_of(entry([group], 2), entry([{"$sort": {"at": 1}}, group], 1))
    assert (advise(unsorted).labels, advise(ordered).labels) == (("name",), ())
