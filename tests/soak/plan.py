"""What a run is to reach, its data, and the little that its processes share."""

import multiprocessing
import random
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.support import generate
from truetally.mongo.connection import connect
from truetally.review import CATALOGUE
from truetally.store.config import Config

PROJECTS = [f"p{number}" for number in range(6)]
STUDIES = [f"{project}-{number}" for project in PROJECTS for number in range(10)]
# Short leases fit more takeovers into a run. The small buffer fills early, so growth shows.
SETTINGS = {"lease_seconds": 2, "operation_lease_seconds": 4, "max_buffer_bytes": 4 << 20}
PROCESSES = multiprocessing.get_context("spawn")
_MAX_LEAD = 0.02


@dataclass(frozen=True)
class Plan:
    seed: int = 1
    reads: int = 100_000
    writes: int = 50_000
    faults: int = 200
    members: int = 3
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

    def turns(self, kind=None):
        """Until the run stops. Reads and writes keep in step, so both last the whole run."""
        while not self.stopping.is_set():
            shares = self.shares()
            if kind and shares[kind] > min(shares.values()) + _MAX_LEAD:
                time.sleep(0.05)
            else:
                yield


class Worker:
    """One thread's work. `expected` is what its acknowledged writes must have left."""

    def __init__(self, board, name):
        self.board, self.name, self.rng = board, name, board.plan.rng(name)
        self.counts, self.failures, self.expected = Counter(), [], {}

    def fail(self, message):
        self.failures.append(f"{self.name}: {message}")
        self.board.stopping.set()


def run_workers(board, workers):
    def run(worker):
        try:
            worker.run()
        except Exception:
            worker.fail(traceback.format_exc())

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(run, workers))
    board.results.put([(it.counts, it.failures, it.expected) for it in workers])
