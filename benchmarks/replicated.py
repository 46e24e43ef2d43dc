"""Reads on three members, where proving an answer current costs more."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pymongo import ReadPreference
from pymongo.database import Database

from benchmarks import data
from benchmarks.facet import live_figures
from benchmarks.harness import Bench, Result, alternate, require_equal
from benchmarks.reads import FACET, check, least_after_a_write, stored_overview
from benchmarks.sidecar import requests
from tests.support import servers
from truetally.mongo.connection import connect
from truetally.reader import Reader
from truetally.review import CATALOGUE


def three_members(bench: Bench) -> Iterator[Result]:
    size = bench.size(100_000)
    with servers.three_members(
        "--wiredTigerCacheSizeGB", "2", election_timeout_ms=10_000
    ) as members:
        database = connect(servers.with_database(members.uri, "bench") + "&w=majority")
        with database.client, Reader(database, CATALOGUE) as reader:
            data.load(database, [data.project("p")], size)
            write = partial(data.raw_vote, database, random.Random(9), "p", size)
            reads = {
                "ours": partial(stored_overview, reader, "p"),
                "find_one": partial(database.projects.find_one, {"_id": "p"}),
                "floor": partial(_hellos, database),
                "facet": partial(live_figures, database, "p"),
            }
            repeats, oplog = (
                {"ours": 50, "find_one": 50, "floor": 50},
                database.client.local["oplog.rs"],
            )
            reads["ours"]()
            confirmations = partial(oplog.count_documents, {"o.msg": "linearizable read"})
            before = confirmations()
            idle, busy = alternate(reads, 6, repeats), alternate(reads, 6, repeats, write)
            require_equal(confirmations(), before, "the oplog entries that reads wrote")
            check(database, stored_overview(reader, "p"), "p")
            least = _least_after_a_write(database, write)
    work = f"Three members: overview of {size:,} studies"
    yield Result(f"{work}, unchanged", idle["ours"], "ms", FACET, idle["facet"], target=800)
    yield Result(
        f"{work}, unchanged", idle["ours"], "ms", "a `find_one`", idle["find_one"], "cost", 4
    )
    yield Result("Floor: a `hello` to each member", idle["floor"], "ms", FACET, idle["facet"])
    yield Result(f"{work}, just after a write", busy["ours"], "ms", FACET, busy["facet"])
    yield Result("Floor: its commands alone", least, "ms", FACET, busy["facet"])


def _hellos(database: Database[Any]) -> None:
    for member in (ReadPreference.PRIMARY, ReadPreference.SECONDARY, ReadPreference.SECONDARY):
        database.command("hello", read_preference=member)


def sidecar(bench: Bench) -> Iterator[Result]:
    with servers.three_members(election_timeout_ms=10_000) as members:
        address = ",".join(it.address for it in members.members)
        yield from requests(replace(bench, address=address, replica_set=servers.SET_NAME), target=2)


def _least_after_a_write(database: Database[Any], write: Callable[[], None]) -> float:
    keys = [{"$project": {"documentKey": 1}}]
    with database.studies.watch(keys, max_await_time_ms=0) as stream:

        def least() -> None:
            for _ in range(2):
                database.command("hello", read_preference=ReadPreference.SECONDARY)
            least_after_a_write(database, stream)

        return alternate({"floor": least}, 300, before=write)["floor"]
