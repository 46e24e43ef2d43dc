"""Reads and folding through a router, with one project on one shard and the other shard idle."""

import random
import time
from collections.abc import Iterator
from functools import partial

from benchmarks import data
from benchmarks.harness import Bench, Result, alternate, require_equal, until
from tests.support import servers
from tests.support.sharding import shard_studies
from truetally.core.times import from_timestamp
from truetally.hook import Hook
from truetally.mongo.connection import connect
from truetally.mongo.driver import run_sync
from truetally.projector import Projector
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.store.config import Config
from truetally.store.position import read_position

_SCREENING = ["project-screening@project"]


def through_a_router(bench: Bench) -> Iterator[Result]:
    size = bench.size(10_000)
    for journal_ms in (100, 5):
        figures = measure(size, bench.size(20, least=3), journal_ms)
        for kind in ("default", "declared"):
            for when in ("unchanged", "after a write"):
                work = f"Two shards, journal every {journal_ms} ms: {kind} read, {when}"
                live = figures[f"live ms, {when}"]
                yield Result(
                    work, figures[f"{kind} ms, {when}"], "ms", f"`--live`, {size:,} studies", live
                )
    yield Result("Two shards: one projector's fold", figures["projector events/s"], "events/s")


def measure(studies: int = 10_000, rounds: int = 30, journal_ms: int = 100) -> dict[str, float]:
    """Median milliseconds of each kind of read, and the events folded per second.

    Every server has one member, so a default read waits for the config server's next journal
    flush. `journal_ms` is the interval between those; 100 is MongoDB's default.
    """
    with servers.sharded_cluster(parameters={"journalCommitInterval": journal_ms}) as cluster:
        database = connect(servers.with_database(cluster.uri, "bench") + "?w=majority")
        with database.client:
            shard_studies(database, "project")
            admin = data.load(database, [data.project("p1")], studies)
            folded = _events_per_second(database, admin.store)
            with Projector(database, CATALOGUE).running():
                return {**_reads(database, rounds), "projector events/s": folded}


def _reads(database, rounds: int) -> dict[str, float]:
    rng = random.Random(0)
    with (
        Reader(database, CATALOGUE) as default,
        Reader(database, CATALOGUE, Config(writers="declared")) as declared,
    ):

        def read(reader: Reader, live: bool = False) -> None:
            bundle = reader.query("p1", _SCREENING, caller=SYSTEM, live=live)
            require_equal(bundle.read_source == "Materialized", not live, "being served from rows")

        def pause() -> None:
            # Back to back, reads would fall into step with the journal's flushes.
            time.sleep(rng.random() / 10)

        def write() -> None:
            pause()
            decision = rng.choice(("include", "exclude"))
            votes = [{"member_id": "m0", "stage_id": "s0", "decision": decision}]
            hook.update(rng.choice(ids), {"$set": {"screenings": votes}})

        hook, ids = Hook(database, CATALOGUE), database.studies.distinct("_id")
        reads = {
            "default": partial(read, default),
            "declared": partial(read, declared),
            "live": partial(read, default, live=True),
        }
        return {
            f"{name} ms, {when}": milliseconds
            for when, before in (("unchanged", pause), ("after a write", write))
            for name, milliseconds in alternate(reads, rounds, before=before).items()
        }


def _events_per_second(database, store) -> float:
    """From the projector's start until it has folded one update of every study."""
    vote = {"member_id": "late", "stage_id": "s0", "decision": "include"}
    with database.client.start_session() as session:
        update = {"$push": {"screenings": vote}}
        events = database.studies.update_many({"project_id": "p1"}, update, session=session)
        written = from_timestamp(session.operation_time)
    started = time.perf_counter()
    # Folding is what is measured, so the projector may not recount instead.
    with Projector(database, CATALOGUE, Config(min_skip_events=1 << 60)).running():
        until(lambda: run_sync(read_position(store)).times[store.prefix] >= written)
        return events.modified_count / (time.perf_counter() - started)
