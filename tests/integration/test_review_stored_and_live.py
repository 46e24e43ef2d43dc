"""The server cuts footprints for a recount, Python for a change. Both must agree."""

import random

import pytest

from tests.support import generate


@pytest.mark.parametrize("seed", range(3))
def test_raw_updates_count_the_same_stored_and_live(world, seed):
    project, rng = world.add_random_project("p1", seed, studies=25), random.Random(seed)
    for _ in range(80):
        update = generate.random_update(rng, project)
        world.studies.update_one({"_id": f"p1-{rng.randrange(25)}"}, update)
    for tracking in (False, True):
        world.admin.set_switch("tracking", tracking)
        world.stored()
        world.check(live=True)


def test_malformed_studies_are_left_out_and_counted_until_they_are_gone(world):
    project, rng = world.add_random_project("p1", 0, studies=20), random.Random(0)
    malformed = [generate.random_study(rng, project, malformed=True) for _ in range(120)]
    inserted = world.studies.insert_many(malformed).inserted_ids
    bundle = world.stored()
    world.check(live=True)
    assert bundle["project-screening@project"]["unclassified"]["count"] > 0
    world.studies.delete_many({"_id": {"$in": inserted}})
    world.stored()
