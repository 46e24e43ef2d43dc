"""The server keeps old snapshots for a while only."""

import pytest

from tests.support import tools
from tests.support.tools import TAPPED, Tap, failing
from tests.support.world import SCREENING, eventually
from truetally.projector import Admin


def change_in_every_way(world):
    world.raw_vote("p1-0")
    world.raw_vote("p1-0", "m2")
    world.studies.delete_one({"_id": "p1-1"})
    world.studies.replace_one({"_id": "p1-2"}, {"project_id": "p2", "search_id": "x2"})
    world.studies.insert_one({"_id": "new", "project_id": "p1", "search_id": "x1"})
    world.raw_vote("new")
    world.studies.insert_one({"_id": "p1-1", "project_id": "p2", "search_id": "x1"})


@pytest.fixture
def world(world):
    world.add_project("p1", studies=4)
    world.add_project("p2", studies=1)
    return world


def assert_folded_without_a_recount(world):
    before = tools.eras(world), tools.states(world)
    with world.projector():
        world.await_fold()
    for project in ("p1", "p2"):
        world.stored(project, reader=world.new_reader())
    assert (tools.eras(world), tools.states(world)) == before
    tools.assert_in_parity(world)


def test_a_quiet_spell_does_not_age_the_position(world):
    world.stored()
    tools.lose_snapshots(world)
    change_in_every_way(world)
    for reader in (world.reader, world.new_reader()):
        world.stored(reader=reader)
    assert_folded_without_a_recount(world)


def test_an_outage_past_the_window_is_named_and_recounted_unaided(world):
    world.stored()
    change_in_every_way(world)
    tools.lose_snapshots(world)
    for reader in (world.reader, world.new_reader()):
        assert world.check(reader=reader).fallback_reason == "StreamBehind"
    assert world.cli_json("token", "verify", exit_code=1)["cause"] == "snapshot-too-old"
    with world.projector():
        eventually(lambda: tools.cause(world) == "snapshot-too-old")
        assert world.await_stored()[SCREENING]["started"] == 2
        world.await_stored("p2")


def test_pre_images_that_an_operator_keeps_spare_that_recount(world):
    tools.set_images(world, True)
    change_in_every_way(world)
    tools.lose_snapshots(world)
    assert_folded_without_a_recount(world)


def test_one_missing_pre_image_costs_the_recount(world):
    world.raw_vote("p1-3")
    tools.set_images(world, True)
    change_in_every_way(world)
    tools.lose_snapshots(world)
    with world.projector():
        eventually(lambda: tools.cause(world) == "snapshot-too-old")
        assert world.await_stored()[SCREENING]["started"] == 3


def test_inserts_need_no_earlier_snapshot(world):
    world.studies.insert_one({"_id": "new", "project_id": "p1", "search_id": "x1"})
    tools.lose_snapshots(world)
    assert world.stored(reader=world.new_reader())[SCREENING]["total"] == 5
    assert_folded_without_a_recount(world)


def test_a_recount_that_outlasts_the_window_goes_on_in_smaller_ranges(world):
    world.add_project("p3", studies=20, enable=False)
    with world.projector():
        world.await_fold()
    tap = Tap(world)
    with failing(world, TAPPED, ["aggregate"], {"times": 3}, world.studies, errorCode=239):
        reports = Admin(*tap.parts).enable("p3")["families"]
    assert tap.error_codes.count(239) == 3
    assert {it["result"] for it in reports.values()} == {"Rebuilt"}
    tools.assert_in_parity(world, "p3")
