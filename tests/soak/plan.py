"""What a run is to reach, its data, and the little that its processes share."""

import multiprocessing
import random
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from pymongo.errors import PyMongoError

from tests.support import generate, servers
from tests.support.accidents import Cancelled, Interrupted, interrupted_at
from tests.support.world import eventually
from truetally.core.errors import StatisticsBundleSnapshotUnavailable
from truetally.mongo.connection import connect
from truetally.review import CATALOGUE
from truetally.store.config import Config

PROJECTS = [f"p{number}" for number in range(6)]
STUDIES = [f"{project}-{number}" for project in PROJECTS for number in range(10)]
ORDERS = [f"order-{number}" for number in range(20)]
# One shard has three members, so that it can lose its primary.
REPLICATED_SHARD = "shard1"
DEPLOYMENTS = {
    "single": servers.single_member,
    "three": servers.three_members,
    "sharded": partial(servers.sharded_cluster, replicated=[REPLICATED_SHARD]),
}
# Short leases fit more takeovers into a run. The small buffer fills early, so growth shows.
SETTINGS = {"lease_seconds": 2, "operation_lease_seconds": 4, "max_buffer_bytes": 4 << 20}
PROCESSES = multiprocessing.get_context("spawn")
_MAX_LEAD = 0.02
_KINDS = "reads", "writes"
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    reads: int = 100_000
    writes: int = 50_000
    faults: int = 200
    deployment: str = "three"
    minutes: float = 40.0

    def rng(self, purpose):
        return random.Random(f"{self.seed}:{purpose}")

    def project(self, project_id):
        """As it starts. Its members, stages and questions keep their ids."""
        project = generate.random_project(self.rng(project_id), project_id)
        for search in project["searches"]:
            search["state"] = "visible"
        return project


class Board:
    """Shared between the processes of a run."""

    def __init__(self, plan, uri):
        self.plan, self.uri = plan, uri
        self.reads, self.writes = PROCESSES.Value("Q"), PROCESSES.Value("Q")
        # The latest cluster time of any acknowledged write.
        self.acknowledged = PROCESSES.Value("Q")
        self.stopping = PROCESSES.Event()
        self.results = PROCESSES.Queue()
        self._held = {kind: PROCESSES.Event() for kind in _KINDS}
        self._at_work = {kind: PROCESSES.Value("i") for kind in _KINDS}

    def parts(self):
        return connect(self.uri), CATALOGUE, Config(**SETTINGS)

    def note_read(self):
        with self.reads.get_lock():
            self.reads.value += 1

    def note_write(self, committed):
        with self.writes.get_lock():
            self.writes.value += 1
            if committed:
                now = committed.time << 32 | committed.inc
                self.acknowledged.value = max(self.acknowledged.value, now)

    def shares(self):
        return {
            "reads": self.reads.value / self.plan.reads,
            "writes": self.writes.value / self.plan.writes,
        }

    def turns(self, kind, keeps_step=True):
        """Until the run stops. Reads and writes keep in step, so both last the whole run."""
        while not self.stopping.is_set():
            # Counted before it looks, or `holding` could miss a turn that is about to begin.
            with self._working(kind):
                must_wait = self._held[kind].is_set() or (keeps_step and self._is_ahead(kind))
                if not must_wait:
                    yield
            if must_wait:
                time.sleep(0.05)

    @contextmanager
    def holding(self, kind):
        """No turn of this kind is under way in the block."""
        self._held[kind].set()
        try:
            eventually(lambda: self._at_work[kind].value == 0, _PATIENCE_SECONDS)
            yield
        finally:
            self._held[kind].clear()

    def _is_ahead(self, kind):
        shares = self.shares()
        is_ahead = shares[kind] > min(shares.values()) + _MAX_LEAD
        return is_ahead and not self._held["writes"].is_set()

    @contextmanager
    def _working(self, kind):
        count = self._at_work[kind]
        with count.get_lock():
            count.value += 1
        try:
            yield
        finally:
            with count.get_lock():
                count.value -= 1


class Worker:
    """One thread's work. `expected` is what its acknowledged writes must have left."""

    def __init__(self, board, name):
        self.board, self.name, self.rng = board, name, board.plan.rng(name)
        self.counts, self.failures, self.expected = Counter(), [], {}

    def fail(self, message):
        self.failures.append(f"{self.name}: {message}")
        self.board.stopping.set()

    @contextmanager
    def interrupted(self, name):
        """Raises an exception at some point of the block, unless the block is over by then."""
        step, kind = int(2 ** self.rng.uniform(3, 13)), self.rng.choice([Interrupted, Cancelled])
        with interrupted_at(step, kind) as hit:
            yield
        self.counts["accidents", f"interrupted {name}"] += len(hit)


class PacedChecker(Worker):
    """Checks an answer, and then pauses, for as long as the run lasts."""

    pause_seconds: float

    def run(self):
        for _ in self.board.turns("reads", keeps_step=False):
            with suppress(StatisticsBundleSnapshotUnavailable):
                self.check()
            time.sleep(self.pause_seconds)


def patiently(fetch):
    """The oracle's own reads meet the faults too."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return fetch()
        except PyMongoError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def run_workers(board, workers):
    def run(worker):
        try:
            worker.run()
        except Exception:
            worker.fail(traceback.format_exc())

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(run, workers))
    board.results.put([(it.counts, it.failures, it.expected) for it in workers])
