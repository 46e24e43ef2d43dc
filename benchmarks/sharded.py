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
    for full, config_members in ((10_000, 1), (10_000, 3), (100_000, 3)):
        size, rounds = bench.size(full), bench.size(12, least=3)
        figures = measure(size, rounds, config_members)
        setting = f"Two shards, a config server of {config_members}"
        for kind in ("default", "declared", "floor"):
            for when in ("unchanged", "after a write"):
                yield Result(
                    f"{setting}: {kind} read, {when}",
                    figures[f"{kind} ms, {when}"],
                    "ms",
                    f"`--live`, {size:,} studies",
                    figures[f"live ms, {when}"],
                    target=20 if kind == "default" else None,
                )
    yield Result("Two shards: one projector's fold", figures["projector events/s"], "events/s")


def measure(studies: int, rounds: int, config_members: int) -> dict[str, float]:
    """Median milliseconds of each kind of read, and the events folded per second.

    With a config server of one member, a default read waits for its next journal flush.
    """
    with servers.sharded_cluster(
        parameters={"journalCommitInterval": 100},  # MongoDB's default
        replicated=["config"] if config_members == 3 else [],
    ) as cluster:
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
        # The floor only takes a time that the stream can reach, and reads no event.
        topology, fewest = run_sync(hook.store.topology()), [hook.store.projector.name, "studies"]
        reads = {
            "default": partial(read, default),
            "declared": partial(read, declared),
            "floor": lambda: run_sync(topology.window(fewest, time.monotonic() + 1)),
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
