"""The HTTP sidecar: requests per second, each route's latency, and event streams."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple

import orjson
import uvloop
from bson import json_util
from pymongo.database import Database

from benchmarks import data, rollups
from benchmarks.facet import live_figures
from benchmarks.harness import Bench, Result, alternate, p95, peak_megabytes, require_equal
from benchmarks.http_client import SECRET, Connection, request
from benchmarks.reads import FACET, check, one_shot
from truetally.cli.local.process import free_port
from truetally.core.times import format_time, from_timestamp
from truetally.projector import Admin

_CONNECTIONS = 64
_OVERVIEW = b'{"selections": []}'
_QUERY = request("POST", "current/query", _OVERVIEW)
_PRECOMPUTED = "a precomputed document by find_one"


class Served(NamedTuple):
    database: Database[Any]
    studies: int
    port: int
    pid: int


@contextmanager
def _served(bench: Bench, studies: int) -> Iterator[Served]:
    port, secret = free_port(), {"TRUETALLY_JWT_SECRET": SECRET}
    with bench.database("sidecar") as database:
        data.load(database, [data.project("p")], studies)
        with (
            bench.projector(database),
            bench.process(
                database, "truetally.cli", "serve", "--port", port, env=secret
            ) as process,
        ):
            yield Served(database, studies, port, process.pid)


async def _per_second(port: int, seconds: float, write: Any = None, query: bytes = _QUERY) -> float:
    connections = [await Connection.open(port) for _ in range(_CONNECTIONS)]
    started, answers = time.perf_counter(), 0

    async def ask(connection: Connection) -> None:
        nonlocal answers
        while time.perf_counter() < started + seconds:
            assert b'"Materialized"' in await connection.send(query)
            answers += 1
        connection.close()

    async def keep_writing() -> None:
        while write and time.perf_counter() < started + seconds:
            await asyncio.gather(asyncio.to_thread(write), asyncio.sleep(0.05))

    await asyncio.gather(keep_writing(), *map(ask, connections))
    return answers / (time.perf_counter() - started)


def _rates(
    bench: Bench, queries: dict[int, bytes], write: Callable[[], None] | None = None
) -> list[float]:
    """The median requests a second at each port. The servers take turns."""
    span = max(0.2, 2 * bench.scale)
    rounds = [
        [uvloop.run(_per_second(port, span, write, query)) for port, query in queries.items()]
        for _ in range(5)
    ]
    return [statistics.median(it) for it in zip(*rounds, strict=True)]


def requests(bench: Bench, target: float = 3) -> Iterator[Result]:
    rng, their_port = random.Random(6), free_port()
    with _served(bench, bench.size(10_000)) as (database, studies, port, _):
        bundle = one_shot(database, "p")
        check(database, bundle, "p")
        database.bundles.insert_one({"_id": "p", **bundle.to_dict()})
        options = (
            "--port",
            their_port,
            "--no-access-log",
            "--no-proxy-headers",
            "--no-server-header",
        )
        with bench.process(database, "uvicorn", "benchmarks.precomputed:app", *options):
            ours, theirs = (orjson.loads(uvloop.run(_once(it))) for it in (port, their_port))
            require_equal(ours["blocks"], theirs["blocks"], "the two servers' blocks")
            loads = {
                "": None,
                ", 20 writes a second": lambda: data.raw_vote(database, rng, "p", studies),
            }
            for label, write in loads.items():
                ours, theirs = _rates(bench, {port: _QUERY, their_port: _QUERY}, write)
                yield Result(
                    f"Sidecar, {_CONNECTIONS} connections{label}",
                    ours,
                    "requests/s",
                    _PRECOMPUTED,
                    theirs,
                    target=None if write else target,
                )
            [fixed] = _rates(bench, {their_port: request("POST", "/fixed")})
            [theirs] = _rates(bench, {their_port: _QUERY})
            yield Result(
                "Floor: the same bytes from memory", fixed, "requests/s", _PRECOMPUTED, theirs
            )
            yield replace(_rollup_requests(bench, database, port, their_port), target=target)
            yield _new_ranges(database, port)


def _rollup_requests(bench: Bench, database: Database[Any], port: int, their_port: int) -> Result:
    rollups.load(database, bench.size(100_000, least=500))
    month = rollups.by_day(rollups.START, 30)
    Admin(database).create_rollup("days", "orders", month, on_warning=len)
    answer = {"read_source": "Materialized", "documents": list(database.orders.aggregate(month))}
    database.bundles.replace_one({"_id": "p"}, answer)
    query = request("POST", "/api/rollups/days/query", b"{}")
    ours, theirs = _rates(bench, {port: query, their_port: _QUERY})
    work = f"Sidecar, {_CONNECTIONS} connections, a rollup's 30 days"
    return Result(work, ours, "requests/s", _PRECOMPUTED, theirs)


def _new_ranges(database: Database[Any], port: int) -> Result:
    """One request at a time, each for a range that nobody has asked for."""
    rng = random.Random(9)

    def month() -> rollups.Pipeline:
        return rollups.by_day(rollups.START + timedelta(days=300 * rng.random()), 30)

    with asyncio.Runner() as runner:
        connection = runner.run(Connection.open(port))

        def ours() -> None:
            body = json_util.dumps({"match": month()[0]["$match"]}).encode()
            answer = runner.run(connection.send(request("POST", "/api/rollups/days/query", body)))
            assert b'"Materialized"' in answer

        actions = {"ours": ours, "live": lambda: list(database.orders.aggregate(month()))}
        times = alternate(actions, 20)
        connection.close()
    work = "Sidecar, a new range of 30 days"
    return Result(work, times["ours"], "ms", rollups.LIVE, times["live"])


async def _once(port: int) -> bytes:
    connection = await Connection.open(port)
    try:
        return await connection.send(_QUERY)
    finally:
        connection.close()


def routes(bench: Bench) -> Iterator[Result]:
    for full in (1_000, 100_000):
        with _served(bench, bench.size(full)) as served, asyncio.Runner() as runner:
            yield from _routes(served, runner)


def _routes(served: Served, runner: asyncio.Runner) -> Iterator[Result]:
    connection = runner.run(Connection.open(served.port))

    def call(method: str, path: str, body: bytes = b"") -> Any:
        return lambda: runner.run(connection.send(request(method, path, body)))

    checkpoint = orjson.loads(call("POST", "history/query", _OVERVIEW)())["items"][0][
        "checkpoint_id"
    ]
    reads = {
        "current/query": call("POST", "current/query", _OVERVIEW),
        "history/query": call("POST", "history/query", _OVERVIEW),
        "history/{checkpoint}/query": call("POST", f"history/{checkpoint}/query", _OVERVIEW),
        "scopes": call("GET", "scopes"),
        "export": call("GET", "export"),
    }
    times = alternate(
        {**reads, FACET: lambda: live_figures(served.database, "p")}, 5, dict.fromkeys(reads, 10)
    )
    at = f"{served.studies:,} studies"
    for name in reads:
        yield Result(f"`{name}`, {at}", times[name], "ms", f"the overview's {FACET}", times[FACET])
    if served.studies <= 1_000:

        def fence() -> None:
            opened = orjson.loads(call("POST", "fences", b"{}")())
            call("POST", f"fences/{opened['id']}/release")()

        job = orjson.loads(call("POST", "audits")())["id"]
        others = {name: call("POST", name) for name in ("audits", "rebuilds", "checkpoints")}
        others["jobs/{job}"] = call("GET", f"jobs/{job}")
        others.update(
            {name: call("GET", name) for name in ("/metrics", "/healthz", "/readyz", "/")}
        )
        others["fences, with its release"] = fence
        for name, milliseconds in alternate(others, 20).items():
            yield Result(f"`{name}`", milliseconds, "ms")
    connection.close()


def notifications(bench: Bench) -> Iterator[Result]:
    with _served(bench, bench.size(1_000)) as served:
        one = uvloop.run(_latencies(served, 1, bench.size(60)))
        yield Result("Commit to notification, median", statistics.median(one), "ms")
        yield Result("Commit to notification, p95", p95(one), "ms")
        before, streams = peak_megabytes(served.pid), bench.size(1_000)
        many = statistics.median(uvloop.run(_latencies(served, streams, 20)))
        yield Result(
            f"Commit to the last of {streams:,} event streams",
            many,
            "ms",
            "one stream",
            statistics.median(one),
            "cost",
        )
        yield Result(
            f"Sidecar memory with {streams:,} event streams",
            peak_megabytes(served.pid),
            "MB",
            "one stream",
            before,
            "cost",
        )


async def _latencies(served: Served, streams: int, writes: int) -> list[float]:
    connections = [await Connection.open(served.port) for _ in range(streams)]
    await asyncio.gather(*(it.send(request("GET", "events")) for it in connections))
    rng, samples = random.Random(7), []
    for _ in range(writes):
        await asyncio.sleep(0.05 + 0.05 * rng.random())
        with served.database.client.start_session() as session:
            served.database.studies.insert_one({"project_id": "p"}, session=session)
            committed = time.perf_counter()
            revision = format_time(from_timestamp(session.operation_time)).encode()
        await asyncio.gather(*(it.notified(revision) for it in connections))
        samples.append(1000 * (time.perf_counter() - committed))
    for connection in connections:
        connection.close()
    return samples
