import pytest
from pymongo import MongoClient

from tests.support import servers
from tests.support.operations import add_reviewed_project, assert_in_parity, total, upload
from tests.support.world import World


@pytest.mark.slow
def test_operations_work_where_the_project_id_is_the_shard_key(tmp_path):
    with servers.sharded_cluster() as cluster, MongoClient(cluster.uri) as client:
        client.admin.command("shardCollection", "review.studies", key={"project_id": "hashed"})
        world = World(client.review, servers.with_database(cluster.uri, "review"))
        with world.exits:
            add_reviewed_project(world)
            world.cli_json("import", "p1", upload(tmp_path))
            (tmp_path / "update.csv").write_text("studyId,m3\np1-0,1\n")
            world.cli_json("bulk-update", "p1", tmp_path / "update.csv")
            world.cli_json("search", "delete", "p1", "x1")
            assert total(world) == world.studies.count_documents({"project_id": "p1"}) == 6
            world.cli_json("question", "delete", "p1", "q1", "--yes")
            world.cli_json("search", "restore", "p1", "x1")
            assert total(world) == 11
            assert_in_parity(world)
