"""Inputs that nothing was tuned on, each at two sizes, to show how time and memory grow."""

import random
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from bson import ObjectId

from benchmarks import data
from benchmarks.facet import live_figures
from benchmarks.harness import Bench, Result, alternate, require_equal, run_command, seconds, until
from benchmarks.reads import FACET, check, stored_overview
from examples.orders import ORDERS
from truetally.hook import Hook
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE, commands
from truetally.store.position import read_position

_SHOP = ObjectId("65a000000000000000000001")
_SMALLER = "a tenth of the size"
_ANSWERS = 1_000


def _order(rng: random.Random) -> dict[str, Any]:
    return {
        "shop": {"ref": _SHOP},
        "state": rng.choice(("paid", "shipped", "refunded")),
        "placed": datetime(2026, 1, 1) + timedelta(seconds=rng.randrange(365 * 86_400)),
        "total": {"cents": rng.randrange(100, 20_000), "currency": "EUR"},
    }


def _growth(work: str, runs: list[tuple[float, float]]) -> Iterator[Result]:
    (small_seconds, small_memory), (large_seconds, large_memory) = runs
    yield Result(work, large_seconds, "s", _SMALLER, small_seconds, "cost", 10)
    yield Result(f"{work}: peak memory", large_memory, "MB", _SMALLER, small_memory, "cost", 10)


def _fold(bench: Bench, admin: Admin, option: tuple[str, str]) -> None:
    store = admin.store
    now = run_sync(store.now())
    with bench.projector(store.database, *option):
        until(lambda: run_sync(read_position(store)).times.get(store.prefix, 0) >= now)


def orders(bench: Bench) -> Iterator[Result]:
    """Every order has its own time and price."""
    rng, runs, size = random.Random(4), [], bench.size(200_000, least=200)
    sums = {"_id": "$state", "orders": {"$sum": 1}, "revenue_cents": {"$sum": "$total.cents"}}
    with bench.database("orders") as database, Reader(database, ORDERS) as reader:
        admin, option = Admin(database, ORDERS), ("--catalogue", "examples.orders:ORDERS")
        admin.init()
        for count in (size // 10, size - size // 10):
            admin.disable(_SHOP)
            data.insert(database, "orders", (_order(rng) for _ in range(count)))
            folding = seconds(partial(_fold, bench, admin, option))
            runs.append(run_command(bench, database, "enable", _SHOP, *option))

        def by_hand() -> dict[str, Any]:
            groups = database.orders.aggregate([{"$match": {"shop.ref": _SHOP}}, {"$group": sums}])
            return {group.pop("_id"): group for group in groups}

        ours = partial(reader.query, _SHOP, "sales@shop", caller=SYSTEM)
        actions = {"ours": ours, "group": by_hand, "live": partial(ours, live=True)}
        with bench.projector(database, *option):
            times = alternate(
                actions, 3, {"ours": 50}, lambda: database.orders.insert_one(_order(rng))
            )
        require_equal((ours().fallback_reason, ours()["sales@shop"]), (None, by_hand()), "orders")
    yield Result(
        f"{size:,} orders, just after a write", times["ours"], "ms", "live $group", times["group"]
    )
    yield Result(
        f"{size:,} orders, live fallback",
        times["live"],
        "ms",
        "live $group",
        times["group"],
        target=0.7,
    )
    yield Result("A projector's start, and its fold of new orders", count / folding, "orders/s")
    yield from _growth(f"{size:,} orders, `enable`", runs)


def heavy_studies(bench: Bench) -> Iterator[Result]:
    runs, size = [], bench.size(2_000)
    with bench.database("heavy") as database, Reader(database, CATALOGUE) as reader:
        for name, count in (("few", size // 10), ("p", size)):
            data.load(database, [data.project(name, questions=300)], count, _ANSWERS)
            runs.append(run_command(bench, database, "rebuild", name))
        rng, hook = random.Random(5), Hook(database, CATALOGUE)
        write = partial(data.raw_vote, database, rng, "p", size)

        def vote() -> None:
            hook.apply(commands.submit_vote("p", f"p-{rng.randrange(size)}", "m1", "s0", "include"))

        with bench.projector(database):
            reads = {
                "ours": partial(stored_overview, reader, "p"),
                "facet": partial(live_figures, database, "p"),
            }
            times = alternate(reads, 5, {"ours": 20}, write)
            writes = alternate({"hook": vote, "plain": write}, 50)
        check(database, stored_overview(reader, "p"), "p")
    work = f"{size:,} studies of 100 KB with {_ANSWERS:,} answers"
    yield Result(f"{work}, overview just after a write", times["ours"], "ms", FACET, times["facet"])
    yield Result(f"{work}, vote", writes["hook"], "ms", "plain update", writes["plain"], "cost")
    yield from _growth(f"{work}, `rebuild`", runs)
