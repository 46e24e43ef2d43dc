"""The reading process. Each answer is compared with the oracle at the answer's own snapshot."""

import threading
import time
from functools import lru_cache

import bson
from bson import Timestamp
from cachetools import LRUCache, cached
from pymongo import MongoClient
from pymongo.errors import PyMongoError

from tests.soak.plan import PROJECTS, Worker, run_workers
from tests.support import oracle
from truetally.core.errors import StatisticsBundleSnapshotUnavailable
from truetally.reader import SYSTEM, Reader

# With several members each proof costs a replicated write, which waiting requests share.
_THREADS = 16
_READS_PER_PROJECT_TURN = 32
_BUNDLES_PER_PROJECT = 40
_FRESH_READERS = 0.01
_FORCED_LIVE = 0.01
_PATIENCE_SECONDS = 120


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
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return b"".join(database.projects.aggregate_raw_batches(pipeline, readConcern=snapshot))
        except PyMongoError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


@lru_cache(128)
def expected(source, selection):
    project, switches, state, *studies = _decode(source)
    tracking, hidden = switches["values"].get("tracking", False), state.get("hidden", [])
    return oracle.expected(project, studies, selection, tracking, hidden)


_decode = lru_cache(8)(bson.decode_all)


def fault_in(bundle, selections, source, acknowledged):
    """What is wrong with the answer, if anything."""
    seconds, increment = map(int, bundle.as_of.split("."))
    if (seconds << 32 | increment) < acknowledged:
        return f"STALE answer: a write at {divmod(acknowledged, 1 << 32)} was acknowledged before"
    for selection, block in zip(selections, bundle.blocks, strict=True):
        if block.values != (values := expected(source, selection)):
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
            except StatisticsBundleSnapshotUnavailable as error:
                self.counts["typed errors", type(error).__name__] += 1

    def _check(self, reader):
        # The threads crowd on one project at a time, and so on its cached rows.
        turn = self.board.reads.value // _READS_PER_PROJECT_TURN
        project_id = PROJECTS[turn % len(PROJECTS)]
        selections = self.rng.choice(self._bundles[project_id])
        acknowledged, live = self.board.acknowledged.value, self.rng.random() < _FORCED_LIVE
        bundle = reader.query(project_id, selections, caller=SYSTEM, live=live)
        at = Timestamp(*map(int, bundle.as_of.split(".")))
        source = source_at(reader.store, self._witness, project_id, at)
        if fault := fault_in(bundle, selections, source, acknowledged):
            self.fail(f"{project_id} as of {bundle.as_of} ({bundle.read_source}): {fault}")
        self.counts["answers", bundle.fallback_reason or "Materialized"] += 1
        self.board.note_read()


def read(board):
    parts = board.parts()
    # The witness has no application name, so no fail point applies to it.
    with parts[0].client, MongoClient(board.uri) as client, Reader(*parts) as reader:
        witness = client.get_default_database()
        checkers = [Checker(board, f"reader{n}", parts, reader, witness) for n in range(_THREADS)]
        run_workers(board, checkers)
