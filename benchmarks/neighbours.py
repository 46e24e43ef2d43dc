"""A small tenant's reads while others write."""

import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
from pymongo.database import Database

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, p95, seconds
from benchmarks.reads import check, least_after_a_write, stored_overview
from truetally.mongo.connection import connect
from truetally.reader import Reader
from truetally.review import CATALOGUE

_LARGE_DOCUMENTS = 200
_BYTES = 200_000
_KEYS = [{"$project": {"documentKey": 1, "clusterTime": 1}}]


def large_documents(bench: Bench) -> Iterator[Result]:
    """Between two reads, another tenant's documents of 200 KB are updated."""
    with bench.database("neighbour") as database, Reader(database, CATALOGUE) as reader:
        data.load(database, [data.project("small"), data.project("large")], _LARGE_DOCUMENTS)
        database.studies.update_many({"project_id": "large"}, {"$set": {"text": "x" * _BYTES}})
        read, rng = {"read": partial(stored_overview, reader, "small")}, random.Random(4)

        def view() -> None:
            key = f"large-{rng.randrange(_LARGE_DOCUMENTS)}"
            database.studies.update_one({"_id": key}, {"$inc": {"views": 1}})

        vote, rounds = (
            partial(data.raw_vote, database, rng, "large", _LARGE_DOCUMENTS),
            bench.size(3_000),
        )
        with bench.projector(database):
            idle = alternate(read, rounds)["read"]
            megabytes = _megabytes()
            for field, write in (("an uncounted", view), ("a counted", vote)):
                busy = alternate(read, rounds, before=write)["read"]
                work = f"A small tenant's read, after {field} update of another's 200 KB"
                yield Result(work, busy, "ms", "when idle", idle, "cost", 3)
            yield Result(
                "That reader's memory", _megabytes(), "MB", "before", megabytes, "cost", 1.2
            )
            counted = [{"$match": {"updateDescription.updatedFields.views": {"$exists": False}}}]
            keys = [*counted, {"$project": {"documentKey": 1}}]
            with database.studies.watch(keys, max_await_time_ms=0) as stream:
                floor = {"floor": partial(least_after_a_write, database, stream)}
                for field, write in (("an uncounted", view), ("a counted", vote)):
                    least = alternate(floor, rounds, before=write)["floor"]
                    work = f"Floor: its commands alone, after {field} update"
                    yield Result(work, least, "ms", "the read when idle", idle, "cost")
        check(database, stored_overview(reader, "large"), "large")


def _megabytes() -> float:
    return psutil.Process().memory_info().rss / 2**20


def _vote_for_ever(uri: str, seed: int, size: int) -> None:
    database, rng = connect(uri), random.Random(seed)
    while True:
        data.raw_vote(database, rng, "busy", size)


@contextmanager
def _voters(uri: str, count: int, size: int) -> Iterator[None]:
    spawn = multiprocessing.get_context("spawn")
    voters = [spawn.Process(target=_vote_for_ever, args=(uri, n, size)) for n in range(count)]
    for voter in voters:
        voter.start()
    try:
        time.sleep(3)
        yield
    finally:
        for voter in voters:
            voter.kill()
            voter.join()


def _least_amid_writes(database: Database[Any], stream: Any) -> None:
    """No batch need be empty, so it stops at the first event after its start."""
    started, ids = database.command("hello")["operationTime"], []
    for event in iter(stream.try_next, None):
        ids.append(event["documentKey"]["_id"])
        if event["clusterTime"] > started:
            break
    for _ in ("before", "after"):
        database.studies.find({"_id": {"$in": ids}}, {"screenings": 1}).to_list()


def saturated(bench: Bench) -> Iterator[Result]:
    size = bench.size(10_000)
    with bench.database("saturated") as database, Reader(database, CATALOGUE) as reader:
        data.load(database, [data.project("quiet"), data.project("busy")], size)
        reads = {
            "quiet": partial(reader.query, "quiet", caller="u0"),
            "busy": partial(reader.query, "busy", caller="u0"),
            "find_one": partial(database.projects.find_one, {"_id": "quiet"}),
        }
        with (
            bench.projector(database),
            _voters(bench.uri("saturated"), 4, size),
            database.studies.watch(_KEYS, max_await_time_ms=0) as stream,
        ):
            reads["floor"] = partial(_least_amid_writes, database, stream)
            samples: dict[str, list[float]] = {name: [] for name in reads}
            for _ in range(bench.size(500)):
                for name, read in reads.items():
                    samples[name].append(1000 * seconds(read))
        check(database, stored_overview(reader, "busy"), "busy")
    for name, work in (("quiet", "another tenant's"), ("busy", "that tenant's")):
        yield Result(
            f"Four processes vote flat out: p95 of {work} overview",
            p95(samples[name]),
            "ms",
            "a `find_one`",
            p95(samples["find_one"]),
            "cost",
            5,
        )
    floor, single = p95(samples["floor"]), p95(samples["find_one"])
    yield Result("Floor: p95 of its commands alone", floor, "ms", "a `find_one`", single, "cost")
