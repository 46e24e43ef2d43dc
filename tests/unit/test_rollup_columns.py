"""Which columns of a rollup's answer the dashboard may add up."""

import pytest

from truetally.reader.sidecar.rollups.columns import tables_of, time_zone_of
from truetally.rollup import analyse

WEEK = {"$dateTrunc": {"date": "$placed", "unit": "week", "timezone": "Asia/Tokyo"}}
GROUP = {"_id": "$buyer.city", "n": {"$sum": 1}, "mean": {"$avg": "$x"}, "top": {"$max": "$x"}}
GROUPED = {"_id": "key", "n": "sum", "mean": "other", "top": "max"}


def columns(*pipeline):
    [table] = tables_of(analyse("orders", list(pipeline)))
    return {it["path"]: it for it in table["columns"]}


@pytest.mark.parametrize(
    ("later", "roles"),
    [
        ({"$sort": {"n": -1}}, GROUPED),
        ({"$project": {"_id": 0, "city": "$_id", "count": "$n"}}, {"city": "key", "count": "sum"}),
        ({"$project": {"mean": 0, "top": False}}, {"_id": "key", "n": "sum"}),
        ({"$set": {"n": {"$round": [{"$divide": ["$n", 100]}, 2]}}}, GROUPED),
        (
            {"$set": {"n": {"$divide": ["$n", "$top"]}}},
            {"_id": "key", "mean": "other", "top": "max"},
        ),
        ({"$project": {"n": {"$divide": [100, "$n"]}}}, {"_id": "key"}),
        ({"$project": {"n": {"$add": ["$n", 1]}}}, {"_id": "key"}),
        ({"$group": {"_id": "$n", "cities": {"$sum": 1}}}, {"_id": "key", "cities": "sum"}),
        ({"$replaceWith": {"n": "$mean"}}, {}),
    ],
)
def test_only_what_is_still_a_sum_is_called_one(later, roles):
    assert {path: it["role"] for path, it in columns({"$group": GROUP}, later).items()} == roles


def test_a_key_is_named_after_its_field_or_period():
    assert columns({"$group": GROUP})["_id"]["name"] == "city"
    pipeline = [{"$set": {"when": WEEK}}, {"$sortByCount": "$when"}]
    assert columns(*pipeline)["_id"]["period"] == "week"
    assert time_zone_of(analyse("orders", pipeline)) == "Asia/Tokyo"
