"""Truetally inside an application: its busy threads, its small pool and its odd documents."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from tests.support.world import eventually
from truetally.core.errors import InvalidConfiguration
from truetally.projector import Admin, Projector


def await_fold(bakery):
    before = bakery.now()
    bakery.add()
    eventually(lambda: bakery.check().projection_revision > before, 30)


@pytest.mark.anyio
async def test_an_embedded_projector_keeps_its_lease_while_every_worker_thread_is_busy(make_bakery):
    bakery, released = make_bakery(lease_seconds=2), threading.Event()
    bakery.open()
    embedded = Projector(*bakery.parts)

    def observe():
        """A rival would take over if the lease ran out."""
        eventually(lambda: embedded.health.is_leader)
        with bakery.projector() as rival:
            for _ in range(6):
                await_fold(bakery)
                released.wait(0.5)
                assert embedded.health.is_leader and not rival.health.is_leader

    with ThreadPoolExecutor(1) as thread:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(embedded.serve)
            while not embedded.health.is_leader:
                await anyio.sleep(0.02)
            for _ in range(45):
                tasks.start_soon(anyio.to_thread.run_sync, released.wait)
            observing = thread.submit(observe)
            while not observing.done():
                await anyio.sleep(0.02)
            released.set()
            embedded.stop()
    observing.result()


@pytest.mark.timeout(90)
def test_commands_work_on_a_client_with_one_connection(make_bakery):
    bakery = make_bakery()
    bakery.add(100)
    admin = Admin(*bakery.parts_with(maxPoolSize=1))
    admin.enable("a")
    bakery.churn()
    assert admin.rebuild("a")["families"]["sizes"]["result"] == "Rebuilt"
    assert admin.audit("a")["families"]["sizes"]["result"] == "InParity"
    assert bakery.stored() == 100


def test_a_projector_refuses_a_pool_that_is_too_small_and_works_on_the_one_it_asks_for(bakery):
    with pytest.raises(InvalidConfiguration, match="maxPoolSize of at least 4"):
        Projector(*bakery.parts_with(maxPoolSize=1))
    with Projector(*bakery.parts_with(maxPoolSize=4)).running():
        await_fold(bakery)
        assert bakery.admin.rebuild("a")["families"]["sizes"]["result"] == "Rebuilt"
    assert bakery.stored() == 11


ARRAYS = {"project_id": ["p1", "p2"], "search_id": ["x1", "x2"]}


def test_arrays_in_both_the_tenant_and_the_partition_can_still_be_written(world):
    if world.database.client.is_mongos and os.environ.get("TRUETALLY_TEST_SHARD_KEY") == "project":
        pytest.skip("a shard key cannot hold an array")
    world.add_project(studies=3)
    world.stored()
    world.studies.insert_one({"_id": "raw", **ARRAYS})
    world.studies.update_one({"_id": "p1-0"}, {"$set": ARRAYS})
    world.hook.insert({"_id": "hooked", **ARRAYS})
    world.stored()
    world.check(live=True)


def test_init_accepts_a_collection_that_already_holds_such_arrays(database, make_world):
    database.studies.insert_one(dict(ARRAYS))
    world = make_world()
    world.add_project(studies=3)
    world.stored()
