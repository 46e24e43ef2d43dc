"""A recount that groups days and adds amounts in the server gives what the classifier gives."""

import random
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import product

import pytest
from bson import DatetimeMS, Decimal128, Int64, ObjectId, Timestamp

from examples.orders import ORDERS, SALES, classify
from truetally.cli.testing import check_catalogue
from truetally.core import Catalogue, Count, Family, errors
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader

SHOP = ObjectId()
NOON = datetime(2026, 3, 1, 12)
AMOUNTS = [0, 7, -7, Int64(9), 2**32 - 1, 2**32, 2**60, 3.0, 0.0, 0.5, Decimal128("4"), "5", None]
TOTALS = [*({"cents": it} for it in AMOUNTS), {"cents": [1]}, [{"cents": 1}], {}, 5, None]
DATES = [
    *(NOON, datetime(2026, 3, 1), datetime(2026, 3, 1, 23, 59, 59, 999_000), datetime(2026, 3, 2)),
    *(datetime(1969, 12, 31, 23), datetime(1970, 1, 1, 1), datetime(9999, 1, 1, 5)),
    *(DatetimeMS(2**62), Timestamp(5, 1), "2026-03-01", [NOON], 5, None),
]


def catalogue(*families):
    return Catalogue("orders", collection="orders", tenant=ORDERS.tenant, families=families)


def order(placed=NOON, total=None):
    return {"shop": {"ref": SHOP}, "state": "paid", "placed": placed, "total": total}


def live(database, declared, selections):
    with Reader(database, declared) as reader:
        return [it.values for it in reader.query(SHOP, selections, caller=SYSTEM, live=True).blocks]


def test_any_value_counts_as_it_does_with_no_days_or_amounts(database):
    Admin(database, ORDERS).init()
    orders = [order(*it) for it in product(DATES, TOTALS) for _ in range(2)]
    database.orders.insert_many(random.Random(1).sample(orders, len(orders) - 50))
    days = ("2026-03-01", "2026-03-02", "1969-12-31", "1970-01-01", "9999-01-01")
    selections = ["sales@shop", *(f"sales@day:{it}" for it in days)]
    plain = live(database, catalogue(replace(SALES, days=(), amounts=())), selections)
    assert all(it["paid"]["orders"] and it["unclassified"]["count"] for it in plain)
    assert live(database, ORDERS, selections) == plain


def test_the_classifier_runs_for_each_day_and_not_for_each_order(database):
    seen = []

    def noting(document):
        seen.append(document)
        return classify(document)

    declared = catalogue(replace(SALES, classify=noting))
    Admin(database, declared).init()
    database.orders.insert_many(
        order(NOON + timedelta(seconds=n), {"cents": n}) for n in range(100)
    )
    assert live(database, declared, "sales@shop") == [
        {"paid": {"orders": 100, "revenue_cents": 4950}}
    ]
    assert len(seen) == 2


def test_a_family_that_needs_the_hour_and_the_price_still_gets_them(database):
    exact = Family(
        "exact",
        footprint=["placed", "total"],
        classify=lambda it: [Count((it["placed"].hour, it["total"]["cents"]))],
        views={"shop": lambda context: {"buckets": sorted(map(list, context.row()))}},
    )
    declared = catalogue(SALES, exact)
    Admin(database, declared).init()
    database.orders.insert_many(order(NOON + timedelta(hours=n), {"cents": n}) for n in (1, 2))
    assert live(database, declared, ["sales@shop", "exact@shop"]) == [
        {"paid": {"orders": 2, "revenue_cents": 3}},
        {"buckets": [[13, 1], [14, 2]]},
    ]


@pytest.mark.parametrize(
    ("count", "remedy"),
    [
        (lambda it: Count((it["placed"].hour,)), "`days`"),
        (lambda it: Count(((it["placed"] + timedelta(hours=1)).date(),)), "`days`"),
        (lambda it: Count((it["total"]["cents"] > 5_000,)), "`amounts`"),
        (lambda it: Count((), it["total"]["cents"] // 2), "`amounts`"),
    ],
    ids=["the hour", "another zone's day", "a threshold", "rounding"],
)
def test_the_test_helper_catches_a_broken_promise(server_uri, count, remedy):
    broken = replace(SALES, classify=lambda it: [count(it)], views={"shop": lambda context: {}})
    with pytest.raises(AssertionError, match=f"Take it out of {remedy}"):
        check_catalogue(catalogue(broken), [order(total={"cents": 7})] * 2, uri=server_uri)


@pytest.mark.parametrize(
    "wrong", [{"days": "placed"}, {"amounts": ["total"]}, {"days": ["total.cents"]}]
)
def test_days_and_amounts_are_different_paths_of_the_footprint(wrong):
    with pytest.raises(errors.InvalidCatalogue, match="different paths of its footprint"):
        replace(SALES, **wrong)
