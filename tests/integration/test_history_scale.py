from datetime import UTC, datetime

import orjson
import pytest

from tests.support.history import leading, manifests, page_ids, take
from truetally.projector.history.sweep import Sweep
from truetally.reader import SYSTEM

pytestmark = pytest.mark.slow


def test_a_checkpoint_of_9000_blocks_is_whole_and_shares_what_did_not_change(world):
    project = world.add_project(studies=50, enable=False)
    project["members"] += [{"id": f"n{n}"} for n in range(296)]
    project["stages"] += [{"id": f"t{n}", "questions": ["q1"]} for n in range(14)]
    world.projects.replace_one({"_id": "p1"}, project)
    world.admin.enable("p1")
    before = page_ids(world)
    world.raw_vote("p1-0")
    taken = take(world)["checkpoint_id"]
    past, present = (
        orjson.loads(world.reader.export("p1", caller=SYSTEM, format="json", **options))["blocks"]
        for options in ({"checkpoint_id": taken}, {})
    )
    assert len(past) > 9000
    assert past == present
    assert len(page_ids(world) - before) < len(before) / 2
    stored = sum(len(page["data"]) for page in world.store.own("checkpoint_pages").find())
    assert stored < manifests(world)[-1]["bytes"] / 5


def test_a_sweep_of_10000_idle_projects_writes_nothing(world):
    world.add_project(studies=1)
    idle = world.store.revisions.find_one({"_id": "p1"})
    world.store.revisions.insert_many({**idle, "_id": f"idle-{n}"} for n in range(10_000))
    with leading(world) as leader:
        before = world.store.projector.find_one({"_id": "position"})
        Sweep(leader)(datetime.now(UTC))
        assert world.store.projector.find_one({"_id": "position"}) == before
