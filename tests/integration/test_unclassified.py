"""A few documents that fit no bucket cost no scan, and scans keep to their limit."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from pymongo import MongoClient, monitoring

from tests.support import generate, oracle
from tests.support.world import SCREENING, vote
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.store.config import Config

STAGE = "stage-annotation@stage:s1"
MAYBE = {"project_id": "p1", "screenings": [vote("m1", "maybe")]}


class Scans(monitoring.CommandListener):
    """Counts the groupings of a whole project, and holds each for a moment so that they overlap."""

    def __init__(self):
        self.total, self.most, self._running, self._lock = 0, 0, set(), threading.Lock()

    def started(self, event):
        pipeline = str(event.command.get("pipeline"))
        if (
            event.command.get("aggregate") == "studies"
            and "$group" in pipeline
            and "$in'" not in pipeline
        ):
            with self._lock:
                self._running.add(event.request_id)
                self.total, self.most = self.total + 1, max(self.most, len(self._running))
            time.sleep(0.05)

    def succeeded(self, event):
        with self._lock:
            self._running.discard(event.request_id)

    failed = succeeded


@pytest.fixture
def watched(world):
    scans = Scans()
    with MongoClient(world.uri, event_listeners=[scans]) as client:
        config = Config(**world.settings, max_live_calculations=2)
        with Reader(client.get_default_database(), CATALOGUE, config) as reader:
            yield reader, scans


def test_stored_answers_equal_live_ones_without_a_scan(world, watched):
    (reader, scans), rng = watched, random.Random(3)
    project = world.add_random_project("p1", 3, 30, enable=False)
    world.studies.insert_many(
        generate.random_study(rng, project, malformed=True) for _ in range(25)
    )
    world.admin.enable("p1")
    selections, ids = oracle.all_selections(project)[:100], world.studies.distinct("_id")
    with ExitStack() as running:
        for step in range(24):
            if step == 12:
                running.enter_context(world.projector())
            for key in rng.sample(ids, 3):
                study = generate.random_study(rng, project, key, malformed=rng.random() < 0.4)
                world.studies.replace_one({"_id": key}, study)
            if step % 8 == 7:
                state = ("deleted", "visible")[step // 8 % 2]
                world.projects.update_one({}, {"$set": {"searches.1.state": state}})
            stored = world.stored(selections=selections, reader=reader)
            live = world.reader.query("p1", selections, caller=SYSTEM, live=True)
            assert stored.blocks == live.blocks
    assert any("unclassified" in block.values for block in stored)
    assert scans.total == 0


def test_the_examples_follow_a_swap_that_leaves_every_count_as_it_was(world):
    def examples(caller):
        return world.reader.query("p1", STAGE, caller=caller)[STAGE]["unclassified"].get("examples")

    world.add_project(studies=2)
    world.raw_vote("p1-0", decision="maybe")
    assert (examples("u1")[0]["id"], examples("u2")) == ("p1-0", None)
    world.studies.update_one({"_id": "p1-0"}, {"$unset": {"screenings": ""}})
    world.raw_vote("p1-1", decision="maybe")
    assert (examples("u2"), examples("u1")[0]["id"]) == (None, "p1-1")


def test_declared_writers_leave_the_ids_in_the_ledger(make_world):
    world = make_world(writers="declared")
    world.add_project(studies=2)
    world.hook.insert({"_id": "odd", "project_id": "p1", "sessions": 7})
    assert world.stored()[STAGE]["unclassified"]["examples"] == [{"id": "odd", "field": "sessions"}]


def test_past_the_known_ids_only_blocks_of_several_families_are_live(world):
    world.add_project(studies=2, enable=False)
    world.studies.insert_many(dict(MAYBE) for _ in range(1_001))
    world.admin.enable("p1")
    found = world.stored(selections=[SCREENING])[SCREENING]["unclassified"]
    assert (found["count"], len(found["examples"])) == (1_001, 10)
    assert world.check(selections=[STAGE]).fallback_reason == "Incompatible"


def test_lost_ids_make_the_answer_live_until_an_audit(world):
    world.add_project(studies=2, enable=False)
    world.studies.insert_one(dict(MAYBE))
    world.admin.enable("p1")
    assert world.store.rows.delete_many({"ids": {"$exists": True}}).deleted_count == 1
    assert world.check(selections=[STAGE]).fallback_reason == "Incompatible"
    world.admin.audit("p1")
    world.stored()


@pytest.mark.parametrize("why", ["examples", "shadow", "scopes"])
def test_every_scan_keeps_to_the_limit(world, watched, why):
    reader, scans = watched
    world.add_project(studies=2, enable=why == "shadow")
    world.studies.insert_one(dict(MAYBE))
    world.admin.set_switch("shadow", why == "shadow")

    def read(_):
        if why == "scopes":
            return reader.describe("p1", caller=SYSTEM)
        return reader.query("p1", SCREENING, caller=SYSTEM)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(read, range(8)))
    # A calculation of every family runs the three breakdowns side by side.
    assert 0 < scans.most <= (6 if why == "scopes" else 2)
