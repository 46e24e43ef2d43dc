import random
import threading
from contextlib import contextmanager

import pytest

from tests.support import generate
from tests.support.world import SCREENING, eventually, vote
from truetally.core.errors import LeaseLost
from truetally.mongo.driver import run_sync
from truetally.projector.catalogue import CatalogueProjection
from truetally.projector.fold import Fold
from truetally.projector.projection import TooManyRows
from truetally.store import jobs


def results(report):
    return {family["result"] for family in report["families"].values()}


@contextmanager
def writing(world, project):
    stop, rng, written = threading.Event(), random.Random(1), []

    def write():
        while not stop.wait(0.002):
            key = f"p1-{rng.randrange(30)}"
            world.studies.replace_one({"_id": key}, generate.random_study(rng, project, key))
            written.append(key)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert written


def test_backfill_audit_and_rebuild_are_exact_under_write_load(world):
    project = world.add_random_project("p1", seed=3, studies=30, enable=False)
    with world.projector(), writing(world, project):
        for _ in range(2):
            world.admin.enable("p1")
            world.stored()
            assert results(world.admin.audit("p1")) == {"InParity"}
            assert results(world.admin.rebuild("p1")) == {"Rebuilt"}
            world.stored()
            world.admin.disable("p1")


def test_an_audit_of_a_project_that_is_not_kept_is_inconclusive(world):
    world.add_project(studies=1, enable=False)
    assert results(world.admin.audit("p1")) == {"Inconclusive"}


def test_backfill_skips_what_is_current(world):
    world.add_project(studies=1)
    assert results(world.admin.enable("p1")) == {"AlreadyCurrent"}


def test_a_fleet_backfill_shows_progress_can_be_cancelled_and_resumes(make_world):
    world = make_world(backfills_per_second=4, backfill_tenants=2)
    for number in range(8):
        world.add_project(f"p{number}", studies=1, enable=False)
    with world.projector():
        world.await_fold()

    def interrupt(progress):
        assert progress["total"] == 8
        if progress["done"] >= 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        world.admin.enable_all(interrupt)
    job = world.store.jobs.find_one({"kind": "backfill"})
    assert job["state"] == "cancelled"
    outcome = world.admin.enable_all()["projects"]
    assert outcome["AlreadyCurrent"] >= 2 and outcome["AlreadyCurrent"] + outcome["Rebuilt"] == 8
    world.stored("p7")


def test_a_requested_audit_is_run_by_the_lease_holder_for_admins(world):
    world.add_project(studies=1)
    job = world.reader.request_job("p1", "audit", caller="u1")
    assert world.reader.request_job("p1", "audit", caller="u1")["id"] == job["id"]
    with world.projector():
        eventually(lambda: run_sync(jobs.find_job(world.store, job["id"])).is_finished)
    assert results(world.reader.job("p1", job["id"], caller="u1")["result"]) == {"InParity"}


def test_a_row_over_its_ceiling_makes_its_family_and_dependants_live(make_world):
    world = make_world(max_row_buckets=2)
    world.add_project(studies=3)
    with world.projector():
        world.raw_vote("p1-0", decision="include")
        world.raw_vote("p1-1", decision="exclude")
        world.await_fold()
        for selection in (SCREENING, "stage-annotation@stage:s1"):
            eventually(
                lambda it=selection: (
                    world.check(selections=[it]).fallback_reason
                    == "StatisticsScopeCapacityExceeded"
                )
            )
        world.stored(selections=["search-population@project"])
        world.studies.delete_one({"_id": "p1-1"})
        world.admin.rebuild("p1")
        world.await_stored()


@pytest.mark.parametrize("stop_after", [None, 1, 2])
def test_a_wide_backlog_is_folded_once_even_if_the_leader_stops_between_pieces(
    make_world, monkeypatch, stop_after
):
    world, names = make_world(), ["p1", "p2", "p3", "p4"]
    for name in names:
        world.add_project(name, studies=45)
    world.studies.update_many({}, {"$push": {"screenings": vote("m1", "include")}})
    # A shard key can be changed in one document at a time.
    for key in world.studies.distinct("_id", {"_id": {"$regex": "^p1-1"}}):
        world.studies.update_one({"_id": key, "project_id": "p1"}, {"$set": {"project_id": "p4"}})
    world.hook.update("p2-0", {"$set": {"project_id": "p3"}})
    parts, write = [], Fold.write

    def interrupted(fold, session):
        if sum(it.time <= fold._span.through for it in fold._span.events) > 50:
            raise TooManyRows
        parts.append(fold)
        if len(parts) - 1 == stop_after:
            for name in names:
                world.stored(name, reader=world.new_reader())
            raise LeaseLost("stopped between two parts")
        write(fold, session)

    monkeypatch.setattr(Fold, "write", interrupted)
    with world.projector():
        world.await_fold()
    assert len(parts) >= 4
    for name in names:
        world.stored(name, reader=world.new_reader(writers="declared"))
        assert results(world.admin.audit(name)) == {"InParity"}


def test_a_large_backlog_of_updates_is_recounted_rather_than_folded(make_world):
    world = make_world(min_skip_events=100)
    world.add_project(studies=1_000)
    world.hook.update("p1-0", {"$set": {"search_id": "x2"}})
    world.studies.update_many({}, {"$set": {"screenings": [vote("m1", "include")]}})
    with world.projector():
        world.await_fold()
        assert world.await_stored(selections=[SCREENING])[SCREENING]["started"] == 1_000
        world.await_stored(selections=[SCREENING], reader=world.new_reader(writers="declared"))
    assert world.store.control.find_one({"_id": "build"})["cause"] == "backlog"


def test_the_rest_of_such_a_backlog_is_not_read(make_world, monkeypatch):
    world, sizes, prepare = make_world(min_skip_events=100), [], CatalogueProjection.prepare
    if world.database.client.is_mongos:
        pytest.skip("on shards nothing is decided before the horizon")

    def noting(projection, span):
        sizes.append(len(span.events))
        return prepare(projection, span)

    world.add_project(studies=1_000)
    for number in range(12):
        world.studies.update_many({}, {"$set": {"screenings": [vote(f"m{number}", "include")]}})
    monkeypatch.setattr(CatalogueProjection, "prepare", noting)
    with world.projector():
        assert world.await_stored(selections=[SCREENING])[SCREENING]["started"] == 1_000
        world.await_fold()
    assert 0 < max(sizes) <= 5_000


def test_the_position_passes_a_large_folds_own_writes_before_any_heartbeat(make_world):
    world = make_world(heartbeat_seconds=3_600)
    if world.database.client.is_mongos:
        pytest.skip("a router has no oplog")
    world.add_project(studies=1_200)
    with world.database.client.start_session() as session:
        update = {"$set": {"screenings": [vote("m1", "include")]}}
        session.with_transaction(lambda it: world.studies.update_many({}, update, session=it))
    oplog = world.database.client.local["oplog.rs"]
    folds = {"ts": {"$gt": session.operation_time}, "o.applyOps.ns": world.store.rows.full_name}
    with world.projector():
        fold = eventually(lambda: oplog.find_one(folds))
        eventually(lambda: world.position() >= fold["ts"])
