"""Spreads a test database's studies over the two shards of `servers.sharded_cluster`."""

import os

SHARD_KEYS = {"project": {"project_id": 1}, "hashed": {"_id": "hashed"}}


def shard_studies(database, key):
    """By project, p1 is on shard1, away from the primary shard, and p2 is on shard0."""
    admin, studies = database.client.admin, f"{database.name}.studies"
    admin.command("enableSharding", database.name, primaryShard="shard0")
    admin.command("shardCollection", studies, key=SHARD_KEYS[key])
    if key == "project":
        admin.command("split", studies, middle={"project_id": "p2"})
        admin.command(
            "moveChunk", studies, find={"project_id": "p1"}, to="shard1", _waitForDelete=True
        )


def shard_as_configured(database):
    """Not on a test's own server, nor where a test has made the collection in a way of its own."""
    key = os.environ.get("TRUETALLY_TEST_SHARD_KEY")
    if key and database.client.is_mongos and not database.list_collection_names():
        shard_studies(database, key)
