"""`enable`, `doctor` and `status` say so when the counts are of nothing, or are live."""

from datetime import UTC, datetime
from uuid import UUID, uuid4

import pytest
from bson import Binary, ObjectId

from examples.orders import SALES
from tests.support.world import vote
from truetally.core import Catalogue, Tenant
from truetally.hook.operations import Operations
from truetally.review.operations import delete_search

ORDERS = ("--catalogue", "examples.orders:ORDERS")
BY_UUID = Catalogue("uuids", collection="orders", tenant=Tenant("shop.ref", UUID), families=[SALES])
SHOP = ObjectId()


def order(**fields):
    placed = datetime(2026, 3, 1, tzinfo=UTC)
    return {"state": "paid", "placed": placed, "total": {"cents": 5}, **fields}


def texts(world, *option):
    """What each command prints for people, and its exit status."""
    commands = ("enable", "--all"), ("doctor",), ("status",)
    results = {it[0]: world.cli(*it, *option) for it in commands}
    return {name: (it.exit_code, " ".join(it.output.split())) for name, it in results.items()}


@pytest.mark.parametrize(
    ("option", "fields", "why"),
    [
        (ORDERS, {"store": SHOP}, "have no shop.ref"),
        (ORDERS, {"shop": {"ref": str(SHOP)}}, "(string)"),
        (ORDERS, {"shop": [{"ref": SHOP}]}, "(array)"),
        (
            ("--catalogue", f"{__name__}:BY_UUID"),
            {"shop": {"ref": Binary(uuid4().bytes, 3)}},
            "(binData of subtype 3)",
        ),
    ],
)
def test_documents_that_belong_to_nobody_are_counted_and_explained(world, option, fields, why):
    world.cli_json("init", *option)
    world.database.orders.insert_many(order(**fields) for _ in range(7))
    found = texts(world, *option)
    assert [status for status, _ in found.values()] == [1, 1, 0]
    for _, text in found.values():
        assert "7 document(s) in orders belong to no tenant" in text and why in text
    assert world.cli_json("status", *option)["ownerless"]["documents"] == 7


def test_a_mistyped_id_among_sound_ones_fails_a_single_enable(world):
    world.add_project(studies=2, enable=False)
    world.studies.insert_many({"project_id": ObjectId(), "search_id": "x1"} for _ in range(1200))
    found = world.cli_json("enable", "p1", exit_code=1)
    assert found["ownerless"]["reasons"] == [
        {"reason": "wrong-type", "stored_type": "objectId", "documents": 1200}
    ]
    assert "belong to no project" in found["problems"][0]["problem"]


def test_settings_under_another_id_leave_every_document_ownerless(world):
    world.projects.insert_one({"_id": SHOP, "name": "An ObjectId"})
    world.studies.insert_one({"project_id": str(SHOP), "search_id": "x1"})
    status, text = texts(world)["enable"]
    assert status == 1 and "no document in projects has as its _id" in text


def test_some_documents_without_a_tenant_are_told_of_and_fail_nothing(world):
    world.add_project(studies=2, enable=False)
    world.studies.insert_many([{"title": "loose"}, {"project_id": None}, {"project_id": "gone"}])
    for status, text in texts(world).values():
        assert status == 0 and "3 document(s) in studies belong to no project" in text


def test_the_studies_of_a_deleted_search_are_not_ownerless(world):
    world.add_project(studies=2)
    delete_search(Operations(*world.parts), "p1", "x1")
    assert world.cli_json("status")["ownerless"]["documents"] == 0
    assert "has no documents" in world.cli_json("enable", "p1")["notes"][0]


@pytest.mark.parametrize("command", [("enable", "--all"), ("enable", "p1"), ("rebuild", "p1")])
def test_unclassified_documents_fail_the_command_that_counted_them(world, command):
    world.add_project(studies=8, enable=command[0] == "rebuild")
    world.add_project("p2", studies=1, enable=False)
    faulty = {"project_id": "p1", "_id": {"$ne": "p1-0"}}
    world.studies.update_many(faulty, {"$set": {"screenings": [vote("m1", "perhaps")]}})
    result = world.cli(*command)
    assert result.exit_code == 1
    assert "cannot be classified (7 or more)" in result.stderr and "'p1'" in result.stderr


def test_a_row_over_capacity_fails_enable_all_with_the_cause(make_world):
    world = make_world(max_row_buckets=1)
    for name in ("p1", "p2"):
        world.add_project(name, studies=3, enable=False)
    world.raw_vote("p1-0")
    [problem] = world.cli_json("enable", "--all", exit_code=1)["problems"]
    assert "over capacity" in problem["problem"] and "MAX_ROW_BUCKETS" in problem["remedy"]
    assert problem in world.cli_json("status")["problems"]
