"""The demo's shop: a year of generated orders, their rollups, and customers who keep buying."""

import math
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from random import Random
from typing import NamedTuple

from pymongo.database import Database

from truetally.cli.demo import MARK
from truetally.mongo.queries import Document
from truetally.projector import Admin

_YEAR = timedelta(days=365)
_BATCH = 5000
_BY = {"sales": ["channel", "country"], "top-products": ["channel"], "orders": ["channel"]}

# Each with how often it is chosen.
_CHANNELS = {"Web": 5, "App": 3, "Store": 2}
_COUNTRIES = {"Germany": 8, "France": 6, "Netherlands": 4, "Spain": 3, "Austria": 2, "Ireland": 1}
_STATES = {"shipped": 80, "paid": 12, "refunded": 5, "cancelled": 3}
_PRICES = {
    "Espresso beans": 14.5,
    "Filter coffee": 11.9,
    "Green tea": 7.5,
    "Paper filters": 4.2,
    "Stoneware mug": 16.0,
    "Milk jug": 19.5,
    "French press": 34.0,
    "Hand grinder": 59.0,
    "Digital scale": 42.5,
    "Gooseneck kettle": 74.0,
    "Travel flask": 27.0,
    "Espresso machine": 189.0,
}
_POPULARITY = [1 / rank for rank in range(1, len(_PRICES) + 1)]


class Timing(NamedTuple):
    rollup: str
    stored_seconds: float | None
    live_seconds: float | None


def _pipelines(now: datetime) -> dict[str, list[Document]]:
    def last(days: int) -> Document:
        return {"placed": {"$gte": now - timedelta(days=days), "$lt": now}}

    sold = {"state": {"$in": ["paid", "shipped"]}}
    measures = {"revenue": {"$sum": "$total"}, "orders": {"$sum": 1}}
    day = {"$dateTrunc": {"date": "$placed", "unit": "day"}}
    amount = {"$multiply": ["$items.price", "$items.quantity"]}
    return {
        "sales": [
            {"$match": {**last(90), **sold}},
            {"$group": {"_id": day, **measures, "average_order": {"$avg": "$total"}}},
            {"$sort": {"_id": 1}},
        ],
        "top-products": [
            {"$match": {**last(90), **sold}},
            {"$unwind": "$items"},
            {
                "$group": {
                    "_id": "$items.product",
                    "revenue": {"$sum": amount},
                    "units": {"$sum": "$items.quantity"},
                }
            },
            {"$sort": {"revenue": -1}},
            {"$limit": 10},
        ],
        "orders": [
            {"$match": last(365)},
            {
                "$facet": {
                    "totals": [
                        {"$match": sold},
                        {"$group": {"_id": None, **measures, "largest_order": {"$max": "$total"}}},
                    ],
                    "by_country": [
                        {"$match": sold},
                        {"$group": {"_id": "$country", **measures}},
                        {"$sort": {"revenue": -1}},
                    ],
                    "by_state": [{"$sortByCount": "$state"}],
                }
            },
        ],
    }


class DemoShop:
    """Its orders are written with the plain driver, as any application would write them."""

    def __init__(self, database: Database[Document], orders: int) -> None:
        collections = (database[name] for name in _numbered("demo_orders", "_"))
        self._orders = next(it for it in collections if not it.find_one({MARK: {"$ne": True}}))
        self._per_year = orders
        self._rng = Random()

    def prepare(self, admin: Admin, advance: Callable[[float, float], None]) -> list[Timing]:
        """A second run adds the orders since the first, and finds its rollups as they were."""
        now = datetime.now(UTC).replace(tzinfo=None)
        self._orders.create_index("placed")
        latest = self._orders.find_one(sort=[("placed", -1)])
        orders = self._history(max(latest["placed"], now - _YEAR) if latest else now - _YEAR, now)
        pipelines = _pipelines(now)
        while batch := list(islice(orders, _BATCH)):
            self._orders.insert_many(batch)
            advance(1 - (now - batch[-1]["placed"]) / _YEAR, 1 + len(pipelines))
        others = {
            it["name"] for it in admin.list_rollups() if it["collection"] != self._orders.name
        }
        timings = []
        for done, (wanted, pipeline) in enumerate(pipelines.items(), 2):
            name = next(it for it in _numbered(wanted, "-") if it not in others)
            # The warning that a small shop needs no rollups is no news here.
            created = admin.create_rollup(
                name, self._orders.name, pipeline, by=_BY[wanted], on_warning=lambda text: None
            )
            timings.append(Timing(name, created["stored_seconds"], created["live_seconds"]))
            advance(done, 1 + len(pipelines))
        return timings

    def trade(self) -> None:
        """A new order, or now and then a refund."""
        if self._rng.random() < 0.9:
            self._orders.insert_one(self._order(datetime.now(UTC)))
            return
        refund = {"$set": {"state": "refunded"}}
        self._orders.find_one_and_update({"state": "paid"}, refund, sort=[("placed", -1)])

    def _history(self, start: datetime, end: datetime) -> Iterator[Document]:
        """Business grows, rises towards the weekend, and has better and worse months."""
        placed = start
        while True:
            age = (end - placed) / _YEAR
            week = 1 + 0.22 * math.sin(2 * math.pi * (placed.weekday() - 3) / 7)
            season = 1 + 0.15 * math.sin(placed.toordinal() / 11)
            rate = self._per_year * (1.3 - 0.6 * age) * week * season
            placed += _YEAR * self._rng.expovariate(rate)
            if placed >= end:
                return
            yield self._order(placed)

    def _order(self, placed: datetime) -> Document:
        rng = self._rng
        products = set(rng.choices(list(_PRICES), _POPULARITY, k=rng.randint(1, 3)))
        quantities = {product: rng.choice((1, 1, 1, 2)) for product in products}
        channel, country, state = (
            rng.choices(list(it), list(it.values()))[0] for it in (_CHANNELS, _COUNTRIES, _STATES)
        )
        return {
            "placed": placed,
            "state": state,
            "channel": channel,
            "country": country,
            "items": [
                {"product": it, "price": _PRICES[it], "quantity": n} for it, n in quantities.items()
            ],
            "total": round(sum(_PRICES[it] * n for it, n in quantities.items()), 2),
            MARK: True,
        }


def _numbered(name: str, separator: str) -> Iterator[str]:
    yield name
    yield from (f"{name}{separator}{number}" for number in count(2))
