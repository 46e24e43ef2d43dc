import pytest
from prometheus_client import REGISTRY

from tests.support.world import SCREENING, eventually
from truetally.core import errors

POPULATION = ["search-population@project"]


def test_nothing_stored_is_served_until_enable(world):
    world.add_project(studies=2, enable=False)
    with world.projector():
        world.await_fold()
        bundle = world.check()
        assert (bundle.fallback_reason, bundle.blocks[0].lifecycle) == ("NotEnabled", "Missing")
        assert world.store.rows.count_documents({}) == 0
        world.admin.enable("p1")
        world.stored()


@pytest.mark.parametrize("name", ["serve", "serve:project-screening"])
def test_a_serve_switch_acts_on_the_next_read_and_loses_nothing(world, name):
    world.add_project(studies=2)
    epoch = world.stored().mode_epoch
    world.admin.set_switch(name, False)
    world.raw_vote("p1-0")
    bundle = world.check(selections=["reviewer-screening@membership:m1"])
    assert (bundle.fallback_reason, bundle.mode_epoch) == ("ServeSwitchOff", epoch + 1)
    assert (world.check(selections=POPULATION).fallback_reason is None) == (name != "serve")
    world.admin.set_switch(name, True)
    world.stored()


@pytest.mark.parametrize("name", ["write", "write:project-screening"])
def test_rows_from_before_a_write_switch_went_off_are_reconciled_before_use(world, name):
    world.add_project(studies=2)
    world.admin.set_switch(name, False)
    with world.projector():
        world.raw_vote("p1-0")
        world.await_fold()
    assert world.check().fallback_reason == "WriteSwitchOff"
    world.admin.set_switch(name, True)
    assert world.check().fallback_reason == "Stale"
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1


def test_a_consumer_switch_affects_that_consumer_alone(world):
    world.add_project(studies=2)
    world.stored(consumer="overview")
    world.admin.set_switch("consumer:overview", False)
    assert world.check(consumer="overview").fallback_reason == "ConsumerSwitchOff"
    world.stored(consumer="other")
    world.stored()


def test_enable_names_and_leaves_a_switch_that_an_operator_turned_off(world):
    world.add_project(studies=2, enable=False)
    world.admin.set_switch("serve", False)
    assert world.admin.enable("p1")["switched_off"] == ["serve"]
    assert world.check().fallback_reason == "ServeSwitchOff"
    assert world.admin.switches()["write"] is True


def test_a_disabled_project_keeps_its_rows_and_is_recounted_when_enabled(world):
    world.add_project(studies=2)
    rows = world.store.rows.count_documents({})
    world.admin.disable("p1")
    with world.projector():
        world.raw_vote("p1-0")
        world.await_fold()
        assert world.check().fallback_reason == "NotEnabled"
        assert world.store.rows.count_documents({}) == rows
        world.admin.enable("p1")
        assert world.stored()[SCREENING]["started"] == 1


def test_the_wildcard_covers_future_projects_but_not_disabled_ones(world):
    world.add_project("p1", studies=1, enable=False)
    world.admin.disable("p1")
    world.admin.enable_all()
    with world.projector():
        world.add_project("p2", studies=2, enable=False)
        world.await_stored("p2")
        assert world.check("p1").fallback_reason == "NotEnabled"
        world.admin.set_switch("all-projects", False)
        world.raw_vote("p2-0")
        world.await_fold()
    assert world.check("p2").fallback_reason == "NotEnabled"
    world.admin.set_switch("all-projects", True)
    assert world.check("p2").fallback_reason == "Stale"


def test_shadow_mode_answers_live_and_counts_mismatches(world):
    def counted(result):
        return (
            REGISTRY.get_sample_value("truetally_shadow_comparisons_total", {"result": result}) or 0
        )

    world.add_project(studies=2)
    world.admin.set_switch("shadow", True)
    before = counted("match"), counted("mismatch")
    assert world.check().fallback_reason == "Shadow"
    world.store.rows.update_many({"buckets.[0,0]": 2}, {"$set": {"buckets.[0,0]": 7}})
    assert world.check(reader=world.new_reader())[SCREENING]["total"] == 2
    assert (counted("match"), counted("mismatch")) == (before[0] + 1, before[1] + 1)


@pytest.mark.parametrize("name", ["nothing", "serve:nothing", "consumer:a.b", "consumer:$x"])
def test_an_unknown_switch_is_refused(world, name):
    with pytest.raises(errors.InvalidCommand):
        world.admin.set_switch(name, True)


def test_a_scheduled_audit_repairs_a_wrong_count_and_keeps_the_evidence(make_world):
    world = make_world(audit_hours=0.0001)
    world.add_project(studies=2)
    world.store.rows.update_many({"buckets.[0,0]": 2}, {"$set": {"buckets.[0,0]": 7}})
    with world.projector():
        evidence = eventually(lambda: world.store.own("mismatches").find_one())
        world.await_stored()
    assert {(it["stored"], it["live"]) for it in evidence["mismatches"]} == {(7, 2)}
