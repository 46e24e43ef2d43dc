"""Reads on three members and through a router, where proving an answer current costs more."""

import random
from collections.abc import Iterator
from functools import partial

from benchmarks import data
from benchmarks import sharded as routed
from benchmarks.facet import live_figures
from benchmarks.harness import Bench, Result, alternate
from benchmarks.reads import FACET, check, stored_overview
from tests.support import servers
from truetally.mongo.connection import connect
from truetally.reader import Reader
from truetally.review import CATALOGUE


def replicated(bench: Bench) -> Iterator[Result]:
    size = bench.size(10_000)
    with servers.three_members(election_timeout_ms=10_000) as members:
        database = connect(servers.with_database(members.uri, "bench") + "&w=majority")
        with database.client, Reader(database, CATALOGUE) as reader:
            data.load(database, [data.project("p")], size)
            write = partial(data.raw_vote, database, random.Random(9), "p", size)
            reads = {
                "ours": partial(stored_overview, reader, "p"),
                "facet": partial(live_figures, database, "p"),
            }
            for when, before in (("unchanged", None), ("just after a write", write)):
                times = alternate(reads, 10, {"ours": 20}, before)
                work = f"Three members: overview, {when}, {size:,} studies"
                yield Result(work, times["ours"], "ms", FACET, times["facet"])
            check(database, stored_overview(reader, "p"), "p")


def sharded(bench: Bench) -> Iterator[Result]:
    size = bench.size(10_000)
    for journal_ms in (100, 5):
        figures = routed.measure(size, bench.size(20, least=3), journal_ms)
        for kind in ("default", "declared"):
            for when in ("unchanged", "after a write"):
                work = f"Two shards, journal every {journal_ms} ms: {kind} read, {when}"
                live = figures[f"live ms, {when}"]
                yield Result(
                    work, figures[f"{kind} ms, {when}"], "ms", f"`--live`, {size:,} studies", live
                )
    yield Result("Two shards: one projector's fold", figures["projector events/s"], "events/s")
