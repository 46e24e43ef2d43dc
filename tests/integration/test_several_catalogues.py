"""The command line with more than one catalogue."""

from datetime import UTC, datetime

import pytest
from bson import ObjectId
from click.testing import CliRunner

from tests.support.world import eventually
from truetally.cli.main import main

REVIEW, ORDERS = "truetally.review:CATALOGUE", "examples.orders:ORDERS"
BOTH = ("--catalogue", REVIEW, "--catalogue", ORDERS)


@pytest.mark.parametrize("command", [("enable", "--all"), ("query", "p1"), ("uninstall", "--yes")])
def test_a_command_for_one_catalogue_refuses_two(world, command):
    result = world.cli(*command, *BOTH)
    assert result.exit_code == 2 and REVIEW in result.stderr and ORDERS in result.stderr


def test_init_run_doctor_and_status_take_several(world):
    world.add_project(studies=1)
    assert world.cli_json("init", "--catalogue", ORDERS, "--catalogue", REVIEW)["changes"] > 0
    order = {"shop": {"ref": ObjectId()}, "state": "paid", "total": {"cents": 1}}
    world.database.orders.insert_one({**order, "placed": datetime.now(UTC)})
    world.cli_json("enable", "--all", "--catalogue", ORDERS)
    world.spawn("run", *BOTH)
    found = eventually(lambda: (it := world.cli_json("status", *BOTH))["lag_seconds"] == 0 and it)
    assert found["problems"] == []
    assert {name: it["lifecycles"]["Fresh"] for name, it in found["catalogues"].items()} == {
        "review": 1,
        "orders": 1,
    }
    world.database.orders.drop_indexes()
    checks = world.cli_json("doctor", *BOTH, exit_code=1)["checks"]
    assert [it["catalogue"] for it in checks if it["result"] == "finding"] == ["orders"]
    assert [it["check"] for it in checks].count("topology") == 1


@pytest.mark.parametrize("separator", [",", " ", ", "])
def test_the_environment_holds_a_list(world, separator):
    environment = {**world.environment(), "TRUETALLY_CATALOGUE": REVIEW + separator + ORDERS}
    script = CliRunner().invoke(main, ["init", "--print"], env=environment).stdout
    assert "truetally_review_rows" in script and "truetally_orders_rows" in script
