"""`enable --all` over many small tenants, against one `$group` over all their documents."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, require_equal, seconds
from benchmarks.reads import check, stored_overview
from truetally.core import Catalogue, Count, Family, Tenant
from truetally.mongo.ids import RAW
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE

_DOCUMENTS = 100
_STATES = ("open", "waiting", "solved", "closed")
_TARGET = 10


def _by_state(ticket: dict[str, Any]) -> Iterator[Count]:
    yield Count((ticket["state"],))


TICKETS = Catalogue(
    "tickets",
    collection="tickets",
    tenant=Tenant("desk"),
    families=[
        Family(
            "states",
            footprint=["state"],
            classify=_by_state,
            views={"desk": lambda context: {it: context.row()[it,] for it in _STATES}},
        )
    ],
)


def enable_all(bench: Bench) -> Iterator[Result]:
    """Until every tenant is Fresh. The daemon takes their first checkpoints afterwards."""
    tenants = bench.size(10_000)
    yield _tickets(bench, tenants)
    yield from _reviews(bench, tenants)


def _tickets(bench: Bench, tenants: int) -> Result:
    rng = random.Random(6)
    tickets = (
        {"desk": f"d{number % tenants}", "state": rng.choice(_STATES)}
        for number in range(tenants * _DOCUMENTS)
    )
    with bench.database("tickets") as database, Reader(database, TICKETS) as reader:
        admin = Admin(database, TICKETS)
        admin.init()
        data.insert(database, "tickets", tickets)
        result = _timed(admin, "tickets", {"desk": "$desk", "state": "$state"}, tenants)
        bundle = reader.query("d0", caller=SYSTEM)
        counted = {
            it: database.tickets.count_documents({"desk": "d0", "state": it}) for it in _STATES
        }
        require_equal((bundle.fallback_reason, bundle["states@desk"]), (None, counted), "tickets")
    return result


def _reviews(bench: Bench, tenants: int) -> Iterator[Result]:
    with bench.database("reviews") as database, Reader(database, CATALOGUE) as reader:
        data.fill(database, [data.project(f"p{number}") for number in range(tenants)], _DOCUMENTS)
        key = {"project": "$project_id", "votes": "$screenings.decision"}
        result = _timed(Admin(database, CATALOGUE), "studies", key, tenants)
        check(database, stored_overview(reader, "p0"), "p0")
        yield result
        stored = Admin(database, CATALOGUE).store.rows.with_options(codec_options=RAW)
        rows = stored.find().to_list()
        least = seconds(lambda: database.scratch_rows.insert_many(rows)) + (result.baseline or 0)
    work = f"Floor: that $group, and inserting its {len(rows):,} rows ready-made"
    yield Result(work, least, "s", result.against, result.baseline, "cost")


def _timed(admin: Admin, documents: str, key: dict[str, str], tenants: int) -> Result:
    group = partial(admin.store.source.aggregate, [{"$group": {"_id": key, "n": {"$sum": 1}}}])
    baseline = alternate({"group": lambda: group().to_list()}, 3)["group"] / 1000
    ours = seconds(
        lambda: require_equal(admin.enable_all()["projects"], {"Rebuilt": tenants}, "all")
    )
    work = f"`enable --all`, {tenants:,} tenants of {_DOCUMENTS} {documents}"
    return Result(work, ours, "s", "one $group", baseline, "cost", _TARGET)
