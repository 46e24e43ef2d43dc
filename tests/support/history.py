from contextlib import contextmanager

from tests.support.world import eventually
from truetally.projector.leader import Leader


def take(world, project="p1"):
    return world.admin.run_job("checkpoint", project)


def manifests(world, **selector):
    return list(world.store.own("checkpoints").find(selector).sort("as_of"))


def page_ids(world):
    return set(world.store.own("checkpoint_pages").distinct("_id"))


@contextmanager
def leading(world):
    """The lease with no tasks, so that a test decides what runs and on which day."""
    leader = eventually(lambda: Leader.elect(world.store, "test"))
    try:
        yield leader
    finally:
        leader.resign()
