"""Rows that no longer fit the code, or that are damaged, are neither served nor recorded."""

import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from tests.support import rules, tools
from tests.support.world import SCREENING, eventually
from truetally.core import Catalogue, Count, Family, Tenant
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.store.config import Config


class Shop:
    """Each deployment has the same digest, and the limit that the file holds at the time."""

    def __init__(self, database, limit_file, exits):
        self.database, self.orders, self.exits = database, database.orders, exits
        self.limit_file = limit_file

    def deploy(self, limit):
        self.limit_file.write_text(str(limit))
        self.parts = self.database, rules.catalogue(self.limit_file), Config(lease_seconds=4)
        self.admin, self.reader = Admin(*self.parts), self.exits.enter_context(Reader(*self.parts))
        self.admin.init()
        return self.parts[1].definitions

    def order(self, *amounts):
        self.orders.insert_many({"shop": "a", "cents": it} for it in amounts)

    def ask(self):
        bundle = self.reader.query("a", caller=SYSTEM)
        return bundle.fallback_reason, bundle["large@shop"]


@pytest.fixture
def shop(database, tmp_path):
    with ExitStack() as exits:
        yield Shop(database, tmp_path / "limit", exits)


@pytest.mark.parametrize("counted_by", ["the backfill", "a fold"])
def test_an_edit_that_no_digest_sees_is_caught_by_the_samples(shop, counted_by):
    before = shop.deploy(limit=10)
    if counted_by == "a fold":
        shop.admin.enable("a")
    shop.order(20, 20, 20, 30, 30)
    shop.admin.enable("a") if counted_by == "the backfill" else shop.admin.audit("a")
    assert shop.ask() == (None, {"True": 5})

    assert shop.deploy(limit=100) == before
    assert shop.ask() == ("Incompatible", {"False": 5})
    assert shop.reader.query("a", caller=SYSTEM).blocks[0].lifecycle == "Incompatible"
    shop.orders.delete_one({})
    assert shop.ask() == ("Incompatible", {"False": 4})
    with Projector(*shop.parts).running():
        eventually(lambda: shop.ask()[0] is None)
        assert shop.ask() == (None, {"False": 4})
    assert shop.admin.store.own("mismatches").count_documents({}) == 0

    shop.deploy(limit=10)
    assert shop.ask() == ("Incompatible", {"True": 4})


def test_a_redeployment_that_agrees_with_the_samples_rebuilds_nothing(shop):
    shop.deploy(limit=10)
    shop.order(5, 20)
    shop.admin.enable("a")
    state = shop.admin.controls("a").state
    shop.deploy(limit=10)
    assert shop.admin.audit("a")["families"]["large"]["result"] == "InParity"
    assert (shop.ask(), shop.admin.controls("a").state) == ((None, {"True": 1, "False": 1}), state)


def test_a_negative_count_is_never_served_even_if_no_sample_shows_the_edit(shop):
    shop.deploy(limit=10)
    shop.order(*range(1_000, 1_200))
    shop.admin.enable("a")
    shop.order(*range(2_000, 2_100), 50)
    shop.admin.audit("a")
    shop.admin.store.control.update_many({}, {"$pull": {"samples": {"tenant": "a"}}})
    shop.deploy(limit=100)
    shop.orders.delete_one({"cents": 50})
    assert shop.ask() == ("Stale", {"True": 300})
    with Projector(*shop.parts).running():
        eventually(lambda: shop.ask() == (None, {"True": 300}))


def test_a_sum_may_be_negative_while_some_amount_is(database):
    balance = Family(
        "balance",
        footprint=["euros"],
        classify=lambda it: [Count((), it["euros"] * 100)],
        views={"all": lambda context: {"cents": context.row()[()]}},
    )
    catalogue = Catalogue("books", collection="entries", tenant=Tenant("t"), families=[balance])
    admin = Admin(database, catalogue)
    admin.init()
    database.entries.insert_one({"t": "a", "euros": 1})
    admin.enable("a")
    with Reader(database, catalogue) as reader:
        for euros, expected in ((0.5, 150), (-3, -150), (1, -50)):
            database.entries.insert_one({"t": "a", "euros": euros})
            bundle = reader.query("a", caller=SYSTEM)
            assert (bundle.read_source, bundle["balance@all"]) == (
                "Materialized",
                {"cents": expected},
            )


def test_purging_a_project_removes_its_samples(world):
    world.add_project(studies=1)
    taken = {"samples.tenant": "p1"}
    assert world.store.control.count_documents(taken)
    world.cli_json("project", "delete", "p1")
    world.cli_json("project", "purge", "p1", "--yes")
    assert world.store.control.count_documents(taken) == 0


def test_an_answer_that_read_the_clock_changes_when_the_date_passes(database):
    def overdue(context):
        dates = context.row().items()
        return {"n": sum(n for (due,), n in dates if datetime.fromisoformat(due) < context.now)}

    family = Family(
        "overdue",
        footprint=["due"],
        classify=lambda it: [Count((it["due"],))],
        views={"all": overdue},
    )
    catalogue = Catalogue("tasks", collection="tasks", tenant=Tenant("t"), families=[family])
    admin = Admin(database, catalogue)
    admin.init()
    admin.enable("a")
    with Reader(database, catalogue) as reader:

        def ask():
            bundle = reader.query("a", caller=SYSTEM)
            assert bundle.read_source == "Materialized"
            return bundle["overdue@all"]["n"]

        ask()
        soon = datetime.now(UTC) + timedelta(seconds=1)
        database.tasks.insert_many({"t": "a", "due": it} for it in (datetime(2020, 1, 1), soon))
        assert ask() == 1 or datetime.now(UTC) > soon - timedelta(milliseconds=1)
        time.sleep(max(0, (soon - datetime.now(UTC)).total_seconds()))
        assert ask() == 2


def damage(world, count):
    assert world.store.rows.update_many(
        {"buckets.[0,0]": 10}, {"$set": {"buckets.[0,0]": count}}
    ).modified_count


def evidence(world):
    return world.store.own("mismatches").find_one({"family": "project-screening"})


@pytest.mark.parametrize("count", [110, -1, "ten"])
def test_shadow_mode_leaves_evidence_of_a_damaged_row_and_gets_it_repaired(world, count):
    world.add_project(studies=10)
    world.admin.set_switch("shadow", True)
    damage(world, count)
    mismatches = tools.metric("shadow_comparisons_total", result="mismatch")
    for _ in range(3):
        assert world.check(selections=[SCREENING])[SCREENING]["total"] == 10
    assert tools.metric("shadow_comparisons_total", result="mismatch") == mismatches + 3
    assert world.store.jobs.count_documents({"kind": "audit"}) == 1
    with world.projector():
        assert 10 in [it["live"] for it in eventually(lambda: evidence(world))["mismatches"]]
        world.admin.set_switch("shadow", False)
        world.await_stored()


def test_a_checkpoint_records_the_true_count_and_gets_the_row_repaired(world):
    world.add_project(studies=10)
    damage(world, 110)
    taken = world.admin.run_job("checkpoint", "p1")
    recorded = world.reader.checkpoint("p1", taken["checkpoint_id"], SCREENING, caller=SYSTEM)
    assert recorded[SCREENING]["total"] == 10
    with world.projector():
        eventually(lambda: evidence(world))
        world.await_stored()


@pytest.mark.parametrize("switch", ["serve", "serve:project-screening", "consumer:page"])
def test_a_dark_launch_compares_what_it_does_not_serve(world, switch):
    world.add_project(studies=10)
    world.admin.set_switch(switch, False)
    world.admin.set_switch("shadow", True)
    matches = tools.metric("shadow_comparisons_total", result="match")
    assert world.check(consumer="page").fallback_reason.endswith("SwitchOff")
    assert tools.metric("shadow_comparisons_total", result="match") == matches + 1
    world.admin.set_switch("write", False)
    assert world.check(consumer="page").fallback_reason.endswith("SwitchOff")
    assert tools.metric("shadow_comparisons_total", result="match") == matches + 1


def test_a_second_reader_of_a_catalogue_reuses_the_verdict_on_its_samples(shop, monkeypatch):
    shop.deploy(limit=10)
    shop.order(20, 30)
    shop.admin.enable("a")
    for limit, answer in [(10, (None, {"True": 2})), (100, ("Incompatible", {"False": 2}))]:
        shop.deploy(limit)
        assert shop.ask() == answer
        with Reader(*shop.parts) as shop.reader, monkeypatch.context() as patch:
            patch.setattr("truetally.store.samples.agrees", None)
            assert shop.ask() == answer
