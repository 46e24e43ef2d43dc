"""`status`, `doctor`, the gauges and `uninstall` cover rollups, with a catalogue or without."""

from functools import partial

import orjson
import pytest
from click.testing import CliRunner

from tests.support.secure import run_plan
from tests.support.world import eventually
from truetally.cli.main import main
from truetally.projector import Admin, Projector
from truetally.projector.administration.gauges import DatabaseGauges
from truetally.projector.health import Health
from truetally.reader import Reader

BY_STATE = [{"$group": {"_id": "$state", "orders": {"$sum": 1}}}]
REVIEW = ("--catalogue", "truetally.review:CATALOGUE")


def add_rollup(database):
    database.orders.insert_many({"state": state} for state in ["paid", "sent"] * 20)
    Admin(database).create_rollup("states", "orders", BY_STATE)


def run(uri, *arguments, exit_code=0):
    result = CliRunner().invoke(main, [*arguments, "--uri", uri], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return orjson.loads(result.stdout) if "--json" in arguments else result.stdout


@pytest.fixture
def cli(database, uri):
    """For a database that has one rollup and nothing else."""
    add_rollup(database)
    return partial(run, uri)


def test_status_gives_the_lag_and_the_state_of_rollups(database, cli):
    database.orders.insert_one({"state": "paid"})
    behind = cli("status", "--json")
    assert [(it["name"], it["state"]) for it in behind["rollups"]] == [("states", "Fresh")]
    assert not behind["caught_up"] and behind["lag_seconds"] > 0
    assert [it["remedy"] for it in behind["problems"]] == ["Start one with `truetally run`."]
    assert cli("token", "verify", "--json")["resumable"]
    with Projector(database).running():
        idle = eventually(lambda: (it := cli("status", "--json"))["lag_seconds"] == 0 and it)
    assert idle["problems"] == [] and "states" in cli("status")
    assert "studies" not in database.list_collection_names()


def test_doctor_and_status_name_a_rollup_that_cannot_be_kept(database, cli):
    assert cli("doctor", "--json")["ok"]
    database.orders.rename("real")
    database.command("create", "orders", viewOn="real")
    checks = cli("doctor", "--json", exit_code=1)["checks"]
    [finding] = [it for it in checks if it["result"] == "finding"]
    assert finding["check"] == "rollups" and "is a view" in finding["detail"]
    assert "rollup drop states" in cli("status")


def test_the_gauges_cover_rollups(database, cli):
    admin, health = Admin(database), Health(30)
    admin.audit_rollup("states")
    health.is_leader = True
    gauges = DatabaseGauges(admin.database_store, [], health)
    gauges.measure_what_is_due()
    found = {
        (it.name.removeprefix("truetally_"), *it.labels.values()): it.value
        for family in gauges.collect()
        for it in family.samples
    }
    assert (found["rollups", "Fresh"], found["rollups", "Stale"]) == (1, 0)
    assert found["rollup_rows", "states"] >= 2 and found["rollup_bytes", "states"] > 0
    assert found["rollup_differing_rows", "states"] == 0


def test_uninstall_leaves_only_the_users_collections(database, cli):
    assert "the rollup states" in cli("uninstall", "--dry-run", "--json")["removed"]
    with Reader(database) as reader:
        assert reader.aggregate("orders", BY_STATE).read_source == "Materialized"
        cli("uninstall", "--yes")
        assert database.list_collection_names() == ["orders"]
        answer = reader.aggregate("orders", BY_STATE)
    assert answer.read_source != "Materialized" and [it["orders"] for it in answer] == [20, 20]


def test_a_catalogue_and_the_rollups_can_each_go_without_the_other(world):
    world.add_project(studies=1)
    add_rollup(world.database)
    assert world.cli_json("status")["rollups"][0]["state"] == "Fresh"
    world.cli_json("uninstall", "--yes", "--catalogue", "none")
    assert world.cli_json("status")["rollups"] == []
    world.stored()
    add_rollup(world.database)
    assert world.cli_json("uninstall", "--yes", *REVIEW)["kept"] == ["the rollup states"]
    with Reader(world.database) as reader:
        assert reader.aggregate("orders", BY_STATE).read_source == "Materialized"
    world.admin.init()
    world.cli_json("uninstall", "--yes")
    assert sorted(world.database.list_collection_names()) == ["orders", "projects", "studies"]


def test_the_script_for_no_catalogue_sets_up_rollups_alone(database, client, uri):
    plan = run(uri, "init", "--print", "--catalogue", "none", "--json")
    assert list(plan["roles"]) == ["projector", "reader", "rollups"]
    run_plan(client, {"commands": [it for it in plan["commands"] if it["database"] != "admin"]})
    assert run(uri, "init", "--catalogue", "none", "--json")["changes"] == 0
    assert run(uri, "doctor", "--json")["ok"]


def test_a_catalogue_that_was_not_named_is_not_passed_over(cli):
    cli("init", "--catalogue", "examples.orders:ORDERS")
    assert cli("status", "--json", exit_code=1)["error"] == "NotInitialised"
