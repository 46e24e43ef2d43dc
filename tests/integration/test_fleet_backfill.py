"""Many small tenants are backfilled together, as exactly as one at a time."""

import random

from tests.support import generate, tools
from tests.support.history import manifests
from tests.support.tools import Tap
from tests.support.world import SCREENING, eventually
from truetally.projector import Admin, batch_backfill, fleet_job

NAMES = [f"p{number}" for number in range(1, 7)]


def test_a_batch_is_exact_under_writes_and_after_damage(make_world, monkeypatch):
    world, rng = make_world(max_recount_documents=400), random.Random(2)
    # The last is too large to be counted with others.
    sizes = dict.fromkeys([f"q{number}" for number in range(11)], 20) | {"z": 41}
    projects = [
        world.add_random_project(name, seed, size, enable=False)
        for seed, (name, size) in enumerate(sizes.items())
    ]

    def move_a_study(number):
        key = f"q{rng.randrange(11)}-{rng.randrange(20)}"
        world.studies.replace_one(
            {"_id": key}, generate.random_study(rng, rng.choice(projects), key)
        )

    with world.projector(), tools.meanwhile(move_a_study, 0.02):
        assert sum(world.admin.enable_all()["projects"].values()) == 12
    for name in sizes:
        world.stored(name)
    world.admin.set_switch("write", False)
    world.store.rows.update_many({}, {"$set": {"buckets.[99]": 1}})
    world.admin.set_switch("write", True)
    alone, reconcile = [], fleet_job.reconcile
    monkeypatch.setattr(fleet_job, "reconcile", lambda *it: alone.append(it[1]) or reconcile(*it))
    assert world.admin.enable_all()["projects"] == {"Rebuilt": 12}
    assert "z" in alone and "q0" not in alone
    for name in ("q0", "q10", "z"):
        tools.assert_in_parity(world, name)
    assert manifests(world, tenant="q0")[-1]["trigger"] == "repair"


def test_a_tenant_disabled_during_the_count_is_not_made_fresh(world, monkeypatch):
    for name in NAMES:
        world.add_project(name, studies=2, enable=False)
    count = batch_backfill._count

    def count_then_disable(*arguments):
        counted = count(*arguments)
        world.admin.disable("p2")
        return counted

    monkeypatch.setattr(batch_backfill, "_count", count_then_disable)
    assert world.admin.enable_all()["projects"] == {"Rebuilt": 5, "Inconclusive": 1}
    assert {it["lifecycle"] for it in tools.states(world, "p2").values()} == {"Stale"}
    world.stored("p3")


def test_a_batch_that_is_left_to_single_recounts_is_scanned_once(world, monkeypatch):
    for name in NAMES:
        world.add_project(name, studies=1, enable=False)
        world.raw_vote(f"{name}-0", decision="perhaps")
    scans, count = [], batch_backfill._count
    monkeypatch.setattr(batch_backfill, "_count", lambda *it: scans.append(it[1]) or count(*it))
    monkeypatch.setattr(fleet_job, "SLICE_SECONDS", 0)
    assert world.admin.enable_all()["projects"] == {"Rebuilt": 6}
    assert scans == [NAMES]


def test_a_large_fleet_takes_few_commands_and_leaves_its_checkpoints_to_the_daemon(make_world):
    world = make_world(max_recount_documents=200)
    settings = world.add_project("p", enable=False)
    world.projects.insert_many({**settings, "_id": f"p{number}"} for number in range(299))
    world.studies.insert_many({"project_id": f"p{n % 299}", "search_id": "x1"} for n in range(598))
    tap = Tap(world)
    enabled = Admin(*tap.parts).enable_all()
    assert (enabled["projects"], enabled["checkpoints_owed"]) == ({"Rebuilt": 300}, 300)
    assert tap.count("aggregate", world.studies) < 30 and tap.count("commitTransaction") < 100
    assert world.store.control.find_one({"_id": "samples:project-screening"})["samples"]
    assert world.stored("p298")[SCREENING]["total"] == 2
    with world.projector():
        eventually(lambda: manifests(world, tenant="p0", trigger="backfill"))
