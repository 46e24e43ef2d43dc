"""The reading process. Each answer is compared with the oracle at the answer's own snapshot."""

import threading
import warnings
from contextlib import ExitStack, suppress
from functools import lru_cache

import bson
from bson import Timestamp
from cachetools import LRUCache, cached
from pymongo import MongoClient

from tests.soak.plan import PROJECTS, PacedChecker, Worker, patiently, run_workers
from tests.soak.study_rollups import RollupChecker
from tests.support import bakery, oracle
from tests.support.accidents import forked
from tests.support.world import read_at
from truetally.core.errors import StatisticsBundleSnapshotUnavailable
from truetally.core.times import parse_time
from truetally.reader import SYSTEM, Reader

# Enough that requests wait for one another's proof, and share it.
_THREADS = 16
_READS_PER_PROJECT_TURN = 32
_BUNDLES_PER_PROJECT = 40
_FRESH_READERS = 0.01
_FORCED_LIVE = 0.01
_INTERRUPTED = 0.005
_READS_PER_CHILD = 5
_FORK_SECONDS = 3


# A snapshot never changes, so answers that share one share the fetch.
@cached(
    LRUCache(32),
    key=lambda store, database, project_id, at: (database.name, project_id, at),
    condition=threading.Condition(),
)
def source_at(store, database, project_id, at):
    """The bytes of all that a project's answers depend on. `store` only gives names."""

    def also(collection, selector, *stages):
        pipeline = [{"$match": selector}, *stages]
        return {"$unionWith": {"coll": collection.name, "pipeline": pipeline}}

    pipeline = [
        {"$match": {"_id": project_id}},
        also(store.control, {"_id": "switches"}),
        also(store.tenants, {"_id": project_id}, {"$project": {"hidden": 1}}),
        also(store.source, {"project_id": project_id}),
    ]
    snapshot = {"level": "snapshot", "atClusterTime": at}
    return patiently(
        lambda: b"".join(database.projects.aggregate_raw_batches(pipeline, readConcern=snapshot))
    )


@lru_cache(128)
def expected(source, selection):
    project, switches, state, *studies = _decode(source)
    tracking, hidden = switches["values"].get("tracking", False), state.get("hidden", [])
    return oracle.expected(project, studies, selection, tracking, hidden)


_decode = lru_cache(8)(bson.decode_all)


def fault_in(bundle, selections, source, acknowledged):
    """What is wrong with the answer, if anything."""
    return _fault(bundle, {it: expected(source, it) for it in selections}, acknowledged)


def _fault(bundle, right_values, acknowledged):
    if parse_time(bundle.as_of) < acknowledged:
        return f"STALE answer: a write at {divmod(acknowledged, 1 << 32)} was acknowledged before"
    for (selection, values), block in zip(right_values.items(), bundle.blocks, strict=True):
        if block.values != values:
            return f"WRONG answer for {selection}: {block.values}, and the oracle has {values}"
    return None


class Checker(Worker):
    def __init__(self, board, name, parts, reader, witness):
        super().__init__(board, name)
        self._parts, self._reader, self._witness = parts, reader, witness
        self._bundles = {it: self._choose_bundles(it) for it in PROJECTS}

    def _choose_bundles(self, project_id):
        project = self.board.plan.project(project_id)
        # The other searches come and go.
        selections = oracle.all_selections({**project, "searches": project["searches"][:1]})
        return [
            tuple(dict.fromkeys(["project-screening@project", *self.rng.sample(selections, 2)]))
            for _ in range(_BUNDLES_PER_PROJECT)
        ]

    def run(self):
        for _ in self.board.turns("reads"):
            try:
                if self.rng.random() < _FRESH_READERS:
                    with Reader(*self._parts) as reader:
                        self._check(reader)
                    self.counts["readers", "fresh"] += 1
                else:
                    self._check(self._reader)
                    self.counts["readers", "long-lived"] += 1
                self.board.note_read()
            except StatisticsBundleSnapshotUnavailable as error:
                self.counts["typed errors", type(error).__name__] += 1

    def _check(self, reader, fetch=source_at):
        # The threads crowd on one project at a time, and so on its cached rows.
        turn = self.board.reads.value // _READS_PER_PROJECT_TURN
        project_id = PROJECTS[turn % len(PROJECTS)]
        selections = self.rng.choice(self._bundles[project_id])
        acknowledged, live = self.board.acknowledged.value, self.rng.random() < _FORCED_LIVE
        if self.rng.random() < _INTERRUPTED:
            with self.interrupted("read"):
                reader.query(project_id, selections, caller=SYSTEM, live=live)
        bundle = reader.query(project_id, selections, caller=SYSTEM, live=live)
        at = Timestamp(*map(int, bundle.as_of.split(".")))
        source = fetch(reader.store, self._witness, project_id, at)
        if fault := fault_in(bundle, selections, source, acknowledged):
            self.fail(f"{project_id} as of {bundle.as_of} ({bundle.read_source}): {fault}")
        self.counts["answers", bundle.fallback_reason or "Materialized"] += 1


class Forker(Checker):
    """Forks while the other threads read, and has the child use the reader that it inherits."""

    def run(self):
        for _ in self.board.turns("reads", keeps_step=False):
            with forked(self._check_in_child):
                self.counts["accidents", "fork"] += 1
            self.board.stopping.wait(_FORK_SECONDS)

    def _check_in_child(self):
        for _ in range(_READS_PER_CHILD):
            with suppress(StatisticsBundleSnapshotUnavailable):
                # The cache may be waiting for a thread that the child does not have.
                self._check(self._reader, source_at.__wrapped__)
        assert not self.failures, self.failures


class BakeryChecker(PacedChecker):
    """Reads the second catalogue in one edition, whichever the leading projector has."""

    pause_seconds = 0.1

    def __init__(self, board, edition, reader, witness):
        super().__init__(board, f"bakery {edition}")
        self._edition, self._reader, self._orders = edition, reader, witness.orders

    def check(self):
        acknowledged = self.board.acknowledged.value
        bundle = self._reader.query("a", bakery.SIZES, caller=SYSTEM)
        orders = patiently(lambda: read_at(self._orders, {}, bundle.as_of))
        right_values = {bakery.SIZES: bakery.expected(orders, self._edition)}
        if fault := _fault(bundle, right_values, acknowledged):
            self.fail(f"as of {bundle.as_of} ({bundle.read_source}): {fault}")
        self.counts["second catalogue", bundle.fallback_reason or "Materialized"] += 1


def read(board):
    warnings.filterwarnings("ignore", "MongoClient opened before fork|coroutine .* never awaited")
    parts = database, _, config = board.parts()
    with database.client, ExitStack() as exits:
        # The witness has no application name, so no fail point applies to it.
        witness = exits.enter_context(MongoClient(board.uri)).get_default_database()
        reader = exits.enter_context(Reader(*parts))
        workers = [Checker(board, f"reader{n}", parts, reader, witness) for n in range(_THREADS)]
        workers.append(Forker(board, "forker", parts, reader, witness))
        workers.append(RollupChecker(board, reader, witness))
        for edition, catalogue in bakery.EDITIONS.items():
            of_edition = exits.enter_context(Reader(database, catalogue, config))
            workers.append(BakeryChecker(board, edition, of_edition, witness))
        run_workers(board, workers)
