"""One seeded round: random rollups, read while others write and the projector is killed."""

import json
import math
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from random import Random
from unittest.mock import patch

from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests.support.rollups import oracle
from tests.support.rollups.documents import CUSTOMERS, Mess
from tests.support.rollups.pipelines import later_pipeline, new_case
from tests.support.servers import drop_database, with_database
from truetally.core.errors import InvalidPipeline
from truetally.projector import Admin
from truetally.reader import Reader
from truetally.store.config import Config

ORDERS = 250
# Builds take several ranges, and a killed holder soon loses its lease.
SETTINGS = {"lease_seconds": 2, "max_recount_documents": 600, "catch_up_seconds": 5}
# With these, a few hundred documents exhaust rows' extremes and spread their sets over pages.
SMALL_ROWS = {"truetally.rollup.extremes.KEPT": 2, "truetally.rollup.rows.PAGE_WEIGHT": 600}
PROJECTOR = """
import json, sys, unittest.mock, pymongo, truetally.projector
for name, value in json.loads(sys.argv[2]).items():
    unittest.mock.patch(name, value).start()
print(flush=True)
truetally.projector.Projector(pymongo.MongoClient(sys.argv[1]).get_default_database()).run()
"""


class WrongAnswer(AssertionError):
    pass


def run_round(
    server_uri, seed, *, rollups=4, answers=200, askers=1, seconds=math.inf, has_projector=True
):
    """Returns how many answers were compared, by where they came from. Raises WrongAnswer.

    No question is begun after `seconds`.
    """
    pick = Random(seed)
    is_collated = pick.random() < 0.15
    mess = Mess(pick, is_collated or pick.random() < 0.4, pick.choice([0.0, 0.02, 0.05, 0.2]))
    uri = with_database(server_uri, f"rollups_{seed}_{os.getpid()}")
    patches, config, counts = SMALL_ROWS if seed % 2 else {}, Config(**SETTINGS), Counter()
    with ExitStack() as stack:
        enter = stack.enter_context
        client = enter(MongoClient(uri, w="majority", datetime_conversion="DATETIME_AUTO"))
        database = client.get_default_database()
        stack.callback(drop_database, database)
        for name, value in patches.items():
            enter(patch(name, value))
        fill(database, mess, is_collated)
        cases = {f"r{number}": new_case(mess) for number in range(rollups)}
        enter(writers(database, mess, seed, counts))
        if has_projector:
            enter(killed_projector(uri, patches, Random(seed), counts))
        admin = Admin(database, config=config)
        for name, case in cases.items():
            admin.create_rollup(name, "orders", case.example, case.by, on_warning=len)

        reader = enter(Reader(database, config=config))
        check = Check(database, reader, seed, mess.has_twins, is_collated)
        asked = list(questions(mess, list(cases.values()), answers))
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(askers) as threads:
            sources = threads.map(lambda it: time.monotonic() < deadline and check(*it), asked)
            counts.update(filter(None, sources))

        # A fold that finds its rows impossible starts over, which would hide its mistake.
        counts["started over"] = sum(it.starts - 1 for it in reader.rollups())
        for name, case in cases.items():
            if (found := admin.audit_rollup(name))["outcome"] == "Repaired":
                raise WrongAnswer(f"seed {seed}: {found} for {case.example}")
    return counts


def questions(mess, cases, number):
    """Some repeat a recent one, which the reader may remember."""
    pick, recent = mess.random, []
    for _ in range(number):
        if recent and pick.random() < 0.15:
            yield pick.choice(recent)
        else:
            recent = [later_pipeline(mess, pick.choice(cases)), *recent[:2]]
            yield recent[0]


def fill(database, mess, is_collated):
    collation = {"collation": {"locale": "en", "strength": 2}} if is_collated else {}
    for name, size in (("orders", ORDERS), ("customers", CUSTOMERS)):
        database.create_collection(name, **collation)
        if database.client.is_mongos and not is_collated:
            namespace = database[name].full_name
            database.client.admin.command("shardCollection", namespace, key={"_id": "hashed"})
        database[name].insert_many([mess.document(name, number) for number in range(size)])
    for field in mess.random.sample(["at", "customer", "state", "meta.seen", "items.seller"], 3):
        database.orders.create_index(field)
    if mess.random.random() < 0.5:
        database.customers.create_index("code")


class Check:
    def __init__(self, database, reader, seed, has_twins, is_collated):
        self.database, self.reader, self.seed = database, reader, seed
        self.rules = {"has_twins": has_twins, "folds_case": is_collated}

    def __call__(self, pipeline, is_ordered):
        """Returns where the answer came from."""
        with self.database.client.start_session() as session:
            self.database.marks.insert_one({}, session=session)
            acknowledged = session.operation_time
        try:
            answer = self.reader.aggregate("orders", pipeline)
        except InvalidPipeline:
            return "rejected by MongoDB"
        if answer.as_of < f"{acknowledged.time:010}.{acknowledged.inc:010}":
            raise WrongAnswer(f"seed {self.seed}: {answer.as_of} is before {acknowledged}")
        rules = {**self.rules, "is_ordered": is_ordered}
        for asked in (pipeline, oracle.with_sizes(pipeline)):
            try:
                expected = oracle.own_answer(self.database, "orders", asked, answer.as_of)
            except OperationFailure as error:
                expected = str(error)
                # Its optimizer moves a $sort above an $unwind, onto documents that never reach it.
                if "parallel arrays" in expected and any("$unwind" in it for it in pipeline):
                    return "rejected by MongoDB"
                break
            if oracle.is_same(answer, expected, **rules):
                return answer.fallback_reason or "Materialized"
        raise WrongAnswer(
            f"seed {self.seed}: {vars(answer)}\n{pipeline}\n"
            f"ours:   {list(answer)}\ntheirs: {expected}"
        )


@contextmanager
def writers(database, mess, seed, counts):
    """Two threads write in bursts, so that answers come from folded rows and from tails."""

    def write(number, stopping):
        own = Mess(Random(f"{seed}/{number}"), mess.has_twins, mess.odd_share)
        while not stopping.wait(own.random.choice([0.005, 0.02, 0.05, 0.6])):
            if own.random.random() < 0.75:
                own.write(database, ORDERS)
                counts["writes"] += 1
                continue
            with database.client.start_session() as session:
                session.with_transaction(
                    lambda it: [own.write(database, ORDERS, it) for _ in range(6)]
                )
            counts["transactions"] += 1

    with in_threads(lambda it: write(0, it), lambda it: write(1, it)):
        yield


@contextmanager
def killed_projector(uri, patches, pick, counts):
    command = [sys.executable, "-c", PROJECTOR, uri, json.dumps(patches)]
    environment = {
        **os.environ,
        **{f"TRUETALLY_{it.upper()}": str(SETTINGS[it]) for it in SETTINGS},
    }

    def run(stopping):
        while not stopping.is_set():
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
                process.stdout.readline()
                stopping.wait(pick.uniform(1, 8))
                assert process.poll() is None, "the projector ended by itself"
                process.kill()
            counts["projector kills"] += 1

    with in_threads(run):
        yield


@contextmanager
def in_threads(*works):
    stopping = threading.Event()
    with ThreadPoolExecutor(len(works)) as threads:
        running = [threads.submit(work, stopping) for work in works]
        try:
            yield
        finally:
            stopping.set()
        for it in running:
            it.result()
