"""Reads through the library, against the live `$facet` and against themselves at other sizes."""

import random
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

from pymongo.database import Database

from benchmarks import data
from benchmarks.facet import live_figures, same_figures
from benchmarks.harness import Bench, Result, alternate, require_equal
from truetally.core import Breakdown
from truetally.mongo.cursor import Cursor
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.reader import SYSTEM, Bundle, Reader
from truetally.review import CATALOGUE
from truetally.source.parts import PartCounter, breakdowns_for
from truetally.source.tally import Tally
from truetally.store.activity import catalogue_watches
from truetally.store.config import Config
from truetally.store.controls import read_controls

FACET = "live $facet"
# studies: (target when unchanged, target just after a write)
_TARGETS = {1_000: (None, None), 100_000: (2_000, 147)}


def stored_overview(reader: Reader, name: str) -> Bundle:
    bundle = reader.query(name, caller="u0")
    require_equal(bundle.fallback_reason, None, "the fallback reason")
    assert bundle.blocks
    return bundle


def one_shot(database: Database[Any], name: str) -> Bundle:
    with Reader(database, CATALOGUE) as reader:
        return stored_overview(reader, name)


def check(database: Database[Any], bundle: Bundle, name: str, all_families: bool = False) -> None:
    figures = live_figures(database, name, all_families)
    require_equal(same_figures(bundle, figures), figures, name)


def least_after_a_write(database: Database[Any], stream: Any) -> None:
    database.command("hello")
    ids = [event["documentKey"]["_id"] for event in iter(stream.try_next, None)]
    for _ in ("before", "after") if ids else ():
        database.studies.find_one({"_id": ids[-1]}, {"screenings": 1})


def _least_at_first(admin: Admin) -> None:
    store = admin.store
    at = run_sync(store.now())
    cursor = Cursor(
        store.database, run_sync(store.topology()), catalogue_watches(store, folding=False), at
    )
    run_sync(cursor.open())
    run_sync(read_controls(store, "p", at))
    store.rows.find({}, limit=10).to_list()
    run_sync(cursor.close())


def against_facet(bench: Bench) -> Iterator[Result]:
    for full, (unchanged_target, written_target) in _TARGETS.items():
        size = bench.size(full)
        with bench.database("reads") as database, Reader(database, CATALOGUE) as reader:
            admin = data.load(database, [data.project("p")], size)
            ours, facet = (
                partial(stored_overview, reader, "p"),
                partial(live_figures, database, "p"),
            )
            write = partial(data.raw_vote, database, random.Random(1), "p", size)
            actions: dict[str, Callable[[], object]] = {"ours": ours, "facet": facet}
            repeats, rounds = {"ours": 50, "floor": 50, "new": 5}, 30 if full < 10_000 else 5
            with bench.projector(database):
                hello = partial(database.command, "hello")
                extra = {
                    "floor": hello,
                    "new": partial(one_shot, database, "p"),
                    "new floor": partial(_least_at_first, admin),
                }
                idle = alternate({**actions, **extra}, rounds, repeats)
                with database.studies.watch(
                    [{"$project": {"documentKey": 1}}], max_await_time_ms=0
                ) as stream:
                    floor = partial(least_after_a_write, database, stream)
                    busy = alternate(actions, rounds, repeats, before=write)
                    busy |= alternate({"floor": floor}, rounds, repeats, before=write)
                check(database, ours(), "p")
                at = f"{size:,} studies"
                yield Result(
                    f"Overview, unchanged, {at}",
                    idle["ours"],
                    "ms",
                    FACET,
                    idle["facet"],
                    target=unchanged_target,
                )
                yield Result(
                    f"Overview, just after a write, {at}",
                    busy["ours"],
                    "ms",
                    FACET,
                    busy["facet"],
                    target=written_target,
                )
                yield Result(
                    f"Overview, new reader each time, {at}",
                    idle["new"],
                    "ms",
                    FACET,
                    idle["facet"],
                    target=1 if full == 1_000 else None,
                )
                yield Result(
                    f"Floor: a new cursor, the controls and the rows, {at}",
                    idle["new floor"],
                    "ms",
                    FACET,
                    idle["facet"],
                )
                yield Result(f"Floor: one `hello`, {at}", idle["floor"], "ms", FACET, idle["facet"])
                yield Result(
                    f"Floor: `hello`, the event, an empty batch and two reads by id, {at}",
                    busy["floor"],
                    "ms",
                    FACET,
                    busy["facet"],
                )
                if full > 10_000:
                    yield from recounts(database, admin, reader, at)


def _group_only(admin: Admin, breakdowns: Sequence[Breakdown]) -> None:
    """The recount's scans, side by side, with nothing classified."""

    def scan(breakdown: Breakdown) -> None:
        counter = PartCounter(CATALOGUE, breakdown, Tally(CATALOGUE, "p", frozenset()))
        pipeline = [{"$match": {"project_id": "p"}}, *counter.stages()]
        admin.store.source.aggregate_raw_batches(pipeline).to_list()

    with ThreadPoolExecutor() as threads:
        list(threads.map(scan, breakdowns))


def recounts(
    database: Database[Any], admin: Admin, reader: Reader, at: str, target: float = 1
) -> Iterator[Result]:
    listed = reader.describe("p", caller=SYSTEM)["selections"]
    everything = [it for it in listed if not it["metric"].startswith("reviewer-")]
    shown = frozenset(it.metric for it in reader.query("p", caller=SYSTEM))
    live = partial(reader.query, "p", everything, caller=SYSTEM, live=True)
    times = alternate(
        {
            "live": live,
            "facet": partial(live_figures, database, "p", all_families=True),
            "floor": partial(_group_only, admin, CATALOGUE.breakdowns),
            "overview floor": partial(_group_only, admin, breakdowns_for(CATALOGUE, shown)),
            "rebuild": partial(admin.rebuild, "p"),
            "overview": partial(reader.query, "p", caller=SYSTEM, live=True),
            "overview facet": partial(live_figures, database, "p"),
        },
        rounds=3,
    )
    check(database, live(), "p", all_families=True)
    yield Result(
        f"Live fallback, all families, {at}",
        times["live"],
        "ms",
        FACET,
        times["facet"],
        target=target,
    )
    yield Result(
        f"Floor: the server's grouping alone, {at}", times["floor"], "ms", FACET, times["facet"]
    )
    yield Result(
        f"Rebuild, all families, {at}", times["rebuild"], "ms", FACET, times["facet"], target=target
    )
    yield Result(
        f"Live fallback, overview, {at}",
        times["overview"],
        "ms",
        FACET,
        times["overview facet"],
        target=target,
    )
    yield Result(
        f"Floor: the server's grouping for the overview, {at}",
        times["overview floor"],
        "ms",
        FACET,
        times["overview facet"],
    )


def at_scale(bench: Bench) -> Iterator[Result]:
    rng, huge, fleet = random.Random(2), bench.size(1_000_000), bench.size(10_000)
    with ExitStack() as exits:
        small, large, many = (
            exits.enter_context(bench.database(it)) for it in ("small", "large", "many")
        )
        data.load(small, [data.project("p")], bench.size(1_000))
        data.fill(many, [data.project(f"p{n}", members=4, questions=2) for n in range(fleet)], 10)
        unlimited = {"TRUETALLY_BACKFILLS_PER_SECOND": "10000"}
        command = "truetally.cli", "enable", "--all"
        with bench.process(many, *command, env=unlimited, stdout=subprocess.DEVNULL) as enabling:
            data.load(large, [data.project("p")], huge)
            require_equal(enabling.wait(), 0, "the exit status of enable")
        # No projector runs, so each first read scans the oplog of the other databases' loading.
        patient = Config(catch_up_seconds=120)
        readers = [
            exits.enter_context(Reader(it, CATALOGUE, patient)) for it in (small, large, many)
        ]
        names = iter(rng.sample(range(fleet), fleet))
        first = alternate(
            {"first": lambda: stored_overview(readers[2], f"p{next(names)}")}, fleet - 1
        )
        times = alternate(
            {
                "small": partial(stored_overview, readers[0], "p"),
                "large": partial(stored_overview, readers[1], "p"),
                "many": lambda: stored_overview(readers[2], f"p{rng.randrange(fleet)}"),
            },
            rounds=20,
            repeats=dict.fromkeys(("small", "large", "many"), 50),
        )
        check(large, stored_overview(readers[1], "p"), "p")
        itself = "itself at 1,000 studies"
        yield Result(
            f"Overview, {huge:,} studies", times["large"], "ms", itself, times["small"], "cost", 1.5
        )
        among = f"Overview, any of {fleet:,} projects"
        yield Result(among, times["many"], "ms", itself, times["small"], "cost", 1.5)
        yield Result(
            f"{among}, its first read", first["first"], "ms", itself, times["small"], "cost"
        )
        with bench.projector(many):
            hot = alternate(
                {
                    "hot": partial(stored_overview, readers[2], "p0"),
                    "facet": partial(live_figures, many, "p0"),
                },
                rounds=20,
                repeats={"hot": 20},
                before=partial(data.raw_vote, many, rng, "p0", 10),
            )
        check(many, stored_overview(readers[2], "p0"), "p0")
        yield Result(
            f"One hot project of 10 studies among {fleet:,}, just after a write",
            hot["hot"],
            "ms",
            FACET,
            hot["facet"],
        )
