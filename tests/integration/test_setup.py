import json
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from pymongo import MongoClient

from tests.support import servers
from tests.support.secure import run_plan
from tests.support.world import World, eventually
from truetally.cli.local.process import free_port
from truetally.cli.main import main
from truetally.core.errors import InvalidConfiguration
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.review import CATALOGUE
from truetally.store import lease, schema
from truetally.store.config import Config


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def source_of(database):
    """Whether images are on, and the names of the indexes."""
    [studies] = database.list_collections(filter={"name": "studies"})
    has_images = studies["options"].get("changeStreamPreAndPostImages", {}).get("enabled", False)
    shard_keys = {"_id_hashed", "project_id_1"} if database.client.is_mongos else set()
    return has_images, database.studies.index_information().keys() - shard_keys


def findings(world):
    checks = world.cli_json("doctor", exit_code=1)["checks"]
    return {it["check"]: it["remedy"] for it in checks if it["result"] == "finding"}


def test_init_says_when_no_server_answers():
    uri = f"mongodb://127.0.0.1:{free_port()}/shop?serverSelectionTimeoutMS=100"
    result = run("init", "--uri", uri)
    assert result.exit_code == 1 and result.stderr.startswith("ServerUnreachable")


def test_a_standalone_server_is_refused_untouched():
    with servers.standalone() as deployment, MongoClient(deployment.uri) as client:
        for command in ("init", "doctor", "status", "uninstall"):
            result = run(command, "--uri", deployment.uri + "shop")
            assert result.exit_code == 1 and "--replSet" in result.output
        assert "shop" not in client.list_database_names()


def test_doctor_finds_a_missing_index_and_init_mends_it_without_images(world):
    world.add_project(studies=2, enable=False)
    assert world.cli("doctor").exit_code == 0
    world.store.ledger.drop_index("pending")
    assert findings(world).keys() == {"indexes"}
    assert world.cli_json("init")["changes"] == 1
    assert source_of(world.database)[0] is False
    assert world.cli_json("doctor")["ok"]


@pytest.mark.slow
def test_doctor_finds_short_windows_and_token_set_refuses_lost_history():
    parameters = {"minSnapshotHistoryWindowInSeconds": 1}
    with (
        servers.single_member("--oplogSize", "1", "--syncdelay", "1", parameters=parameters) as it,
        MongoClient(it.uri) as client,
    ):
        world = World(client.shop, servers.with_database(it.uri, "shop"))
        world.add_project(studies=1)
        early = world.cli_json("token", "show")["time"]

        def is_lost():
            client.other.filler.insert_one({"text": "x" * 200_000})
            return world.cli("token", "verify").exit_code

        eventually(is_lost, 120)
        assert world.cli_json("token", "verify", exit_code=1)["cause"] == "history-lost"
        assert findings(world).keys() == {"oplog window", "snapshot window"}
        status = world.cli_json("status")
        assert status["lag_seconds"] is None and status["oplog_headroom_seconds"] <= 1
        assert "oplog" in world.cli_json("token", "set", early, "-y", exit_code=1)["message"]
        client.admin.command("setParameter", minSnapshotHistoryWindowInSeconds=300)
        world.cli_json("token", "reset", "--yes")
        world.stored()
        world.exits.close()


def test_uninstall_leaves_the_database_as_it_found_it(world):
    world.add_project(studies=2)
    assert world.cli("uninstall", input="n\n").exit_code == 1
    assert world.cli_json("uninstall", "--dry-run")["removed"]
    world.stored()
    assert world.cli("uninstall", input="y\n").exit_code == 0
    assert sorted(world.database.list_collection_names()) == ["projects", "studies"]
    assert source_of(world.database) == (False, {"_id_"})
    assert (world.studies.count_documents({}), world.projects.count_documents({})) == (2, 1)
    assert world.cli_json("query", "p1", exit_code=1)["error"] == "NotInitialised"
    assert "truetally init" in findings(world)["set-up"]
    assert world.cli_json("uninstall")["removed"] == []


def test_uninstall_keeps_the_images_and_index_that_were_there_before(database):
    database.create_collection("studies", changeStreamPreAndPostImages={"enabled": True})
    database.studies.create_index(["project_id", "search_id"], name="theirs")
    admin = Admin(database, CATALOGUE)
    admin.init()
    admin.uninstall()
    assert source_of(database) == (True, {"_id_", "theirs"})


def test_the_last_catalogue_to_go_removes_what_they_shared(database):
    first, second = (Admin(database, CATALOGUE, Config(prefix=it)) for it in ("one_", "two_"))
    first.init()
    second.init()
    assert len(first.uninstall()["kept"]) == 2
    assert run_sync(schema.missing_setup(second.store)) == []
    second.uninstall()
    assert source_of(database) == (False, {"_id_"})


def test_a_prefix_that_leads_to_the_users_collections_is_refused(database):
    database.app_jobs.insert_one({"_id": "theirs"})
    admin = Admin(database, CATALOGUE, Config(prefix="app_"))
    for action in (admin.init, admin.uninstall):
        with pytest.raises(InvalidConfiguration, match="app_jobs"):
            action()
    assert database.list_collection_names() == ["app_jobs"]


def test_uninstall_is_refused_while_a_projector_runs(world):
    world.add_project(studies=1)
    with world.projector():
        eventually(lambda: run_sync(lease.current_holder(world.store)))
        assert "Stop every" in world.cli_json("uninstall", "--yes", exit_code=1)["message"]
    world.stored()


def test_the_printed_commands_are_repeatable_beside_the_users_own_index(database, client):
    database.create_collection("studies", validator={"project_id": {"$exists": True}})
    database.studies.create_index(["project_id", "search_id"], name="theirs")
    admin = Admin(database, CATALOGUE)
    plan = admin.setup_plan()
    plan["commands"] = [step for step in plan["commands"] if step["database"] != "admin"]
    for _ in range(2):
        run_plan(client, plan)
    assert admin.init() == []


@pytest.mark.skipif(not shutil.which("node"), reason="needs node to run the script")
def test_the_script_runs_the_same_commands_as_the_data_whatever_the_name():
    # Printing needs no server.
    uri = f"mongodb://127.0.0.1:{free_port()}/o'b%0A%E2%80%A8`);é"
    script, plan = (run("init", "--print", "--uri", uri, *it).stdout for it in ((), ("--json",)))
    recorder = "ran = []; db = {getSiblingDB: name => ({runCommand: it => ran.push([name, it])})};"
    program = f"{recorder}\n{script}\nconsole.log(JSON.stringify(ran));"
    ran = subprocess.run(["node"], input=program, capture_output=True, text=True, check=True).stdout
    assert json.loads(ran) == [
        [it["database"], it["command"]] for it in json.loads(plan)["commands"]
    ]
