import pytest
from bson import ObjectId

from examples.orders import ORDERS
from tests.support.world import SCREENING, eventually, vote
from truetally.mongo.driver import run_sync
from truetally.projector import Admin
from truetally.store.operations import open_fence
from truetally.store.tenants import invalidate


def invalidate_now(world, name):
    run_sync(invalidate(world.store, None, {"_id": name}, "damaged"))


def project(world, name="p1"):
    return world.cli_json("status", name)["projects"][0]


def test_lag_is_zero_only_while_a_projector_is_at_work(world):
    assert world.cli_json("status")["lag_seconds"] is None
    world.add_project(studies=2)
    stopped = world.cli_json("status")
    assert stopped["lease_holder"] is None and stopped["lag_seconds"] > 0
    assert "truetally run" in stopped["problems"][0]["remedy"]
    world.hook.update("p1-0", {"$push": {"screenings": vote("m1", "include")}})
    behind = world.cli_json("status")
    assert (behind["caught_up"], behind["pending_entries"]) == (False, 1)
    assert eventually(lambda: world.cli_json("status")["lag_seconds"] > behind["lag_seconds"])
    with world.projector() as projector:
        idle = eventually(lambda: (it := world.cli_json("status"))["lag_seconds"] == 0 and it)
    assert idle["lease_holder"] == projector.holder
    assert (idle["pending_entries"], idle["problems"]) == (0, [])


def test_each_project_has_its_lifecycle_and_cause(world):
    for name in ("fresh", "stale", "unreadable"):
        world.add_project(name, studies=1)
    world.add_project("[red]off\x1b", enable=False)
    invalidate_now(world, "stale")
    world.projects.update_one({"_id": "unreadable"}, {"$set": {"screening": {"min_votes": "many"}}})
    found = world.cli_json("status")
    assert {
        it["project"]: (it["enabled"], it["lifecycle"], it["cause"]) for it in found["projects"]
    } == {
        "fresh": (True, "Fresh", None),
        "stale": (True, "Stale", "damaged"),
        "unreadable": (True, "Incompatible", "invalid-settings"),
        "[red]off\x1b": (False, "Missing", None),
    }
    assert found["lifecycles"]["Missing"] == 0
    assert "[red]off\\x1b" in world.cli("status").stdout
    assert "damaged" in world.cli("status", "stale").stdout
    assert world.cli_json("status", "nobody", exit_code=1)["error"] == "StatisticsUnavailable"


def test_an_unclassified_document_shows_until_it_is_hidden(world):
    world.add_project(studies=1, enable=False)
    world.studies.update_one({}, {"$set": {"screenings": [vote("m1", "perhaps")]}})
    world.admin.enable("p1")
    state = project(world)
    assert (state["lifecycle"], state["cause"]) == ("Incompatible", "unclassified")
    assert max(family["unclassified"] for family in state["families"].values()) == 1
    assert "p1-0" in world.cli("query", "p1", SCREENING, "--json").stdout
    world.store.tenants.update_one({"_id": "p1"}, {"$set": {"hidden": ["x1"]}})
    assert project(world)["lifecycle"] == "Fresh"


def test_a_missing_index_comes_with_the_command_that_mends_it(world):
    world.add_project(studies=1)
    world.studies.drop_indexes()
    text = world.cli("status").stdout
    assert "by_partition on studies" in text and "truetally init" in text
    assert '"createIndexes": "studies"' in text
    world.cli_json("init")
    assert "truetally init" not in world.cli("status").stdout


def test_unfinished_operations_show_and_hold_up_an_uninstall(world):
    for name in ("p1", "p2"):
        world.add_project(name, enable=False)
    run_sync(open_fence(world.store, "p1", "standing"))
    run_sync(open_fence(world.store, "p2", "left; behind", seconds=0.001))
    found = world.cli_json("status")
    assert {it["id"]: it["abandoned"] for it in found["operations"]} == {
        "standing": False,
        "left; behind": True,
    }
    assert "operations resume 'left; behind'" in world.cli("status").stdout
    assert [it["id"] for it in world.cli_json("status", "p1")["operations"]] == ["standing"]
    assert "unfinished" in world.cli_json("uninstall", "--yes", exit_code=1)["message"]


def test_a_catalogue_with_other_ids_and_no_settings_is_served_alike(database):
    admin, shop = Admin(database, ORDERS), ObjectId()
    admin.init()
    database.orders.insert_one({"shop": {"ref": shop}, "state": "paid", "placed": "no date"})
    admin.enable_all()
    [state] = admin.status([shop])["projects"]
    assert (state["project"], state["cause"]) == (str(shop), "unclassified")
    assert admin.move_position(None)["lifecycles"]["Incompatible"] == 1
    admin.uninstall()
    assert database.list_collection_names() == ["orders"]


@pytest.mark.slow
def test_ten_thousand_projects_fit_one_screen(world):
    settings = world.add_project(studies=1)
    state = world.store.tenants.find_one()
    names = [f"p{n}" for n in range(2, 10_001)]
    world.projects.insert_many({**settings, "_id": name} for name in names)
    world.store.tenants.insert_many({**state, "_id": name} for name in names)
    invalidate_now(world, "p9999")
    lines = world.cli("status").stdout.splitlines()
    assert len(lines) < 50 and any("p9999" in line and "Stale" in line for line in lines)
    assert len(world.cli_json("status")["projects"]) == 10_000
