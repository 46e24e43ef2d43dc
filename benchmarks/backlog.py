"""Catching up on raw updates. Each consumer is started, paused while they are made, then timed."""

import itertools
import signal
import statistics
import subprocess
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any, NamedTuple

from pymongo.database import Database

from benchmarks import data
from benchmarks.harness import Bench, Result, peak_megabytes, require_equal, seconds, until
from benchmarks.reads import check, one_shot
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.projector.repairs import unfresh_tenants
from truetally.store import clock, stream_filter
from truetally.store.controls import Position
from truetally.store.store import Store

_MISSING = (
    "Debezium needs Java 17 and benchmarks/requirements.txt. `make bench` installs the latter."
)


class Run(NamedTuple):
    seconds: float
    megabytes: float
    drain_seconds: float = 0.0


class Scenario:
    def __init__(self, bench: Bench, database: Database[Any], admin: Admin, ids: list[str]) -> None:
        self._bench = bench
        self._database = database
        self._store: Store = admin.store
        self._ids = ids
        self._turns = itertools.count()

    def compare(self, kinds: list[str], rounds: int) -> dict[str, Run]:
        runs = [{kind: self._run(kind) for kind in kinds} for _ in range(rounds)]
        return {
            kind: Run(*map(statistics.median, zip(*(run[kind] for run in runs), strict=True)))
            for kind in kinds
        }

    def _run(self, kind: str) -> Run:
        store, bench = self._store, self._bench
        arguments = ("benchmarks.consumers", kind, len(self._ids))
        if kind == "ours":
            arguments = ("truetally.cli", "run")
        with bench.process(self._database, *arguments, stdout=subprocess.PIPE) as process:
            if kind == "ours":
                store.tenants.update_one({"_id": "p0"}, {"$inc": {"nudges": 1}})
                self._await_current(run_sync(clock.now(store)))
                until(lambda: not store.jobs.find_one({"finished_at": None}))
            elif b"ready\n" not in process.stdout:
                raise RuntimeError(_MISSING if kind == "debezium" else f"{kind} did not start")
            process.send_signal(signal.SIGSTOP)
            try:
                start = run_sync(clock.now(store))
                end = self._update()
                drain = seconds(lambda: self._drain(start)) if kind == "ours" else 0.0
            finally:
                process.send_signal(signal.SIGCONT)
            run = Run(seconds(lambda: self._await_current(end)), peak_megabytes(process.pid), drain)
        check(self._database, one_shot(self._database, "p0"), "p0")
        return run

    def _update(self) -> ClusterTime:
        """One member casts a vote on each study, or reverses it."""
        decision = ("include", "exclude")[next(self._turns) % 2]
        vote = {"member_id": "m10", "stage_id": "s0", "decision": decision}
        others = {"$filter": {"input": "$screenings", "cond": {"$ne": ["$$this.member_id", "m10"]}}}
        update = [{"$set": {"screenings": {"$concatArrays": [others, [vote]]}}}]
        for start in range(0, len(self._ids), 20_000):
            self._database.studies.update_many(
                {"_id": {"$in": self._ids[start : start + 20_000]}}, update
            )
        return run_sync(clock.now(self._store))

    def _drain(self, start: ClusterTime) -> None:
        """Reads the projector's own stream and does nothing with it."""
        with self._store.database.watch(
            stream_filter.pipeline(self._store, True),
            full_document="whenAvailable",
            full_document_before_change="whenAvailable",
            start_at_operation_time=to_timestamp(start + 1),
            max_await_time_ms=0,
            batch_size=4_096,
        ) as stream:
            events = sum(event["coll"] == "studies" for event in iter(stream.try_next, None))
        require_equal(events, len(self._ids), "events drained")

    def _await_current(self, time: ClusterTime) -> None:
        store = self._store
        until(
            lambda: (Position.parse(store.control.find_one({"_id": "position"})).time or 0) >= time
        )
        until(lambda: not unfresh_tenants(store))


def _peers(*others: str) -> list[str]:
    if find_spec("pydbzengine"):
        return ["ours", *others, "debezium"]
    print(f"Skipped: {_MISSING}")
    return ["ours", *others]


def _against_debezium(work: str, runs: dict[str, Run], target: float) -> Iterator[Result]:
    if theirs := runs.get("debezium"):
        ours, peer = runs["ours"], "Debezium embedded"
        yield Result(work, ours.seconds, "s", peer, theirs.seconds, target=target)
        yield Result(
            f"{work}: peak memory", ours.megabytes, "MB", peer, theirs.megabytes, target=10
        )


def one_project(bench: Bench) -> Iterator[Result]:
    size = bench.size(100_000)
    with bench.database("backlog") as database:
        admin = data.load(database, [data.project("p0")], size)
        ids = [f"p0-{number}" for number in range(size)]
        runs = Scenario(bench, database, admin, ids).compare(_peers("watch"), rounds=2)
    work = f"Backlog of {size:,} updates, one project"
    yield Result(
        work, runs["ours"].seconds, "s", "plain watch() loop", runs["watch"].seconds, target=5
    )
    yield from _against_debezium(work, runs, 10)


def scattered(bench: Bench) -> Iterator[Result]:
    projects, each = bench.size(1_000, least=2), 1_000
    with bench.database("scattered") as database:
        admin = data.load(database, [data.project(f"p{n}") for n in range(projects)], each)
        ids = [f"p{n}-{number}" for number in range(0, each, 10) for n in range(projects)]
        runs = Scenario(bench, database, admin, ids).compare(_peers(), rounds=1)
    work, ours = f"Backlog of {len(ids):,} updates over {projects:,} projects", runs["ours"]
    yield Result(
        work, ours.seconds, "s", "only draining the stream", ours.drain_seconds, target=0.9
    )
    yield from _against_debezium(work, runs, 2)
