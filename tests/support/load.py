"""Writers and readers that keep going through a fault, and check everything they are told."""

import asyncio
import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from pymongo.errors import PyMongoError

from tests.support.world import SCREENING, eventually, vote
from truetally.core.errors import CommitUnknown, StatisticsBundleSnapshotUnavailable
from truetally.core.times import format_time, from_timestamp
from truetally.hook import AsyncHook
from truetally.mongo.connection import connect_async
from truetally.reader import SYSTEM, AsyncReader
from truetally.review import CATALOGUE

STUDIES = 12


class Load:
    """Works on the project p1, which needs `STUDIES` studies."""

    def __init__(self, world):
        self.world = world
        self.stopping = threading.Event()
        self.workers = []
        self.writes = []
        self.stored = Counter()
        self.acknowledged = ""

    def keep_writing(self, name, write):
        """An operation is repeated until it is acknowledged, as an application would."""
        rng = random.Random(name)
        for number in itertools.count():
            if self.stopping.is_set():
                return
            study = f"p1-{rng.randrange(STUDIES)}"
            votes = [vote(it, rng.choice(["include", "exclude"])) for it in ("m1", "m2")]
            update = {"$set": {"screenings": votes[: rng.randrange(3)]}, "$inc": {"writes": 1}}
            written = None
            while written is None:
                with suppress(PyMongoError, CommitUnknown):
                    written = write(study, update, f"{name}-{number}")
                time.sleep(0.02)
            self.acknowledged = max(self.acknowledged, format_time(from_timestamp(written)))
            self.writes.append(study)

    def keep_reading(self, name, read):
        while not self.stopping.wait(0.02):
            acknowledged = self.acknowledged
            try:
                bundle = read()
            except StatisticsBundleSnapshotUnavailable:
                continue
            assert bundle.as_of >= acknowledged
            with suppress(PyMongoError):  # the oracle's own reads meet the fault too
                self.world.compare("p1", bundle)
                self.stored[name] += bundle.read_source == "Materialized"

    def write(self, study, update, operation):
        with self.world.database.client.start_session() as session:
            self.world.hook.update(study, update, operation=operation, session=session)
            return session.operation_time

    def write_asynchronously(self):
        with asyncio.Runner() as runner:
            database = connect_async(self.world.uri)
            hook = AsyncHook(database, CATALOGUE, self.world.config)

            async def write(study, update, operation):
                async with database.client.start_session() as session:
                    await hook.update(study, update, operation=operation, session=session)
                    return session.operation_time

            try:
                self.keep_writing("async", lambda *it: runner.run(write(*it)))
            finally:
                runner.run(database.client.close())

    def read(self, writers):
        reader = self.world.new_reader(writers=writers)
        self.keep_reading(writers, lambda: reader.query("p1", [SCREENING], caller=SYSTEM))

    def read_asynchronously(self):
        with asyncio.Runner() as runner:
            database = connect_async(self.world.uri)
            reader = AsyncReader(database, CATALOGUE, self.world.config)
            try:
                self.keep_reading(
                    "async", lambda: runner.run(reader.query("p1", [SCREENING], caller=SYSTEM))
                )
            finally:
                runner.run(reader.close())
                runner.run(database.client.close())

    def await_progress(self, count=5):
        """Until there are more writes, every reader has more stored answers, and all is folded."""
        writes, stored, acknowledged = len(self.writes), self.stored.copy(), self.acknowledged

        def has_progressed():
            for worker in self.workers:
                if worker.done():
                    worker.result()
            gained = min(self.stored[it] - stored[it] for it in ("any", "declared", "async"))
            return (
                min(gained, len(self.writes) - writes) >= count
                and format_time(from_timestamp(self.world.position())) > acknowledged
            )

        eventually(has_progressed, 120)


@contextmanager
def under_load(world):
    load = Load(world)
    with ThreadPoolExecutor(5) as threads:
        load.workers = [
            threads.submit(load.keep_writing, "sync", load.write),
            threads.submit(load.write_asynchronously),
            threads.submit(load.read, "any"),
            threads.submit(load.read, "declared"),
            threads.submit(load.read_asynchronously),
        ]
        try:
            load.await_progress()
            yield load
            load.await_progress()
        finally:
            load.stopping.set()
    for worker in load.workers:
        worker.result()
    written = world.studies.find({"writes": {"$gt": 0}})
    assert {study["_id"]: study["writes"] for study in written} == Counter(load.writes)
    world.await_stored()
    assert_in_parity(world)


def assert_in_parity(world):
    assert {it["result"] for it in world.admin.audit("p1")["families"].values()} == {"InParity"}
    assert world.store.own("mismatches").count_documents({}) == 0
