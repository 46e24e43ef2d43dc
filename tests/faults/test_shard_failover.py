"""A shard of three members loses its primary under load. No answer is wrong or stale."""

import pytest
from pymongo import MongoClient

from tests.support import servers
from tests.support.load import STUDIES, under_load
from tests.support.sharding import shard_studies
from tests.support.world import World


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["shard0", "shard1"], ids=["primary shard", "other shard"])
def test_a_shard_that_loses_its_primary_loses_nothing(failing, monkeypatch):
    """The primary shard also holds the rows and the lease, and most writes span both shards."""
    monkeypatch.delenv("TRUETALLY_TEST_SHARD_KEY", raising=False)
    with servers.sharded_cluster(replicated=[failing]) as cluster:
        shard, uri = cluster.shard_sets[failing], servers.with_database(cluster.uri, "failover")
        with MongoClient(uri) as client:
            shard_studies(client.failover, "hashed")
            world = World(client.failover, uri)
            world.add_project(studies=STUDIES)
            with world.exits, world.projector(), under_load(world) as load:
                killed = shard.primary()
                killed.kill()
                successor = shard.primary()
                load.await_progress()
                killed.start()
                load.await_progress()
                # A frozen primary closes no connection, and wakes believing that it still leads.
                successor.pause()
                try:
                    shard.primary()
                finally:
                    successor.resume()
