"""One lease, position and stream serve all of a database's catalogues."""

import pytest

from tests.support.world import eventually
from truetally.core import Catalogue, Count, Family, InvalidConfiguration, Tenant
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.store.config import Config

CONFIG = Config(lease_seconds=2, catch_up_seconds=20)


def counting(name):
    family = Family(
        "states",
        footprint=["state"],
        classify=lambda document: [Count((document["state"],))],
        views={"all": lambda it: {state: count for (state,), count in it.row().items()}},
    )
    return Catalogue(name, collection=name, tenant=Tenant("shop"), families=[family])


ORDERS, TICKETS = CATALOGUES = counting("orders"), counting("tickets")


@pytest.fixture
def database(database):
    for catalogue in CATALOGUES:
        admin = Admin(database, catalogue, CONFIG)
        admin.init()
        database[catalogue.name].insert_one({"_id": 1, "shop": "a", "state": "new"})
        admin.enable("a")
    return database


def stored(database, catalogue):
    with Reader(database, catalogue, CONFIG) as reader:
        bundle = reader.query("a", caller=SYSTEM)
    return bundle.read_source == "Materialized" and bundle["states@all"]


def set_state(database, state):
    """Returns the time of the last write."""
    with database.client.start_session() as session:
        for catalogue in CATALOGUES:
            database[catalogue.name].update_one({}, {"$set": {"state": state}}, session=session)
        return session.operation_time


def times(database):
    found = database["truetally.projector"].find_one("position")["times"]
    return [found.get(f"truetally_{it.name}_") for it in CATALOGUES]


def builds(database, catalogue):
    return database[f"truetally_{catalogue.name}_control"].find_one("build")["eras"]


def test_one_cursor_folds_every_catalogue_in_one_commit(database):
    ours = {"ns": {"$regex": f"^{database.name}"}, "cursor.tailable": True}
    cursors = [{"$currentOp": {"idleCursors": True, "localOps": True}}, {"$match": ours}]
    with Projector(database, CATALOGUES, CONFIG).running():
        written = set_state(database, "paid")
        eventually(lambda: min(times(database)) >= written)
        assert len(set(times(database))) == 1
        eventually(lambda: len(database.client.admin.aggregate(cursors).to_list()) == 1)
    assert [stored(database, it) for it in CATALOGUES] == [{"paid": 1}] * 2


def test_a_catalogue_that_the_daemon_lacked_catches_up_without_a_recount(database):
    before = builds(database, TICKETS)
    with Projector(database, ORDERS, CONFIG).running():
        written = set_state(database, "paid")
        eventually(lambda: times(database)[0] >= written)
        assert times(database)[1] < written and stored(database, TICKETS) == {"paid": 1}
    with Projector(database, CATALOGUES, CONFIG).running():
        written = set_state(database, "closed")
        eventually(lambda: min(times(database)) >= written)
    assert [stored(database, it) for it in CATALOGUES] == [{"closed": 1}] * 2
    assert builds(database, TICKETS) == before


def test_a_command_works_beside_a_daemon_that_lacks_its_catalogue(database):
    with Projector(database, ORDERS, CONFIG).running() as daemon:
        eventually(lambda: daemon.health.is_leader)
        admin = Admin(database, TICKETS, CONFIG)
        assert any("--catalogue" in it["remedy"] for it in admin.status()["problems"])
        assert admin.audit("a")["families"]["states"]["result"] == "InParity"
        written = set_state(database, "paid")
        eventually(lambda: times(database)[0] >= written)


def test_a_standby_says_which_catalogue_the_leader_lacks(database):
    with Projector(database, ORDERS, CONFIG).running() as leader:
        eventually(lambda: leader.health.is_leader)
        with Projector(database, TICKETS, CONFIG).running() as standby:
            assert "'tickets'" in eventually(lambda: standby.health.problem)
            assert not standby.health.is_ready


def test_one_catalogue_in_trouble_stops_no_other(database):
    before = builds(database, ORDERS)
    with Projector(database, CATALOGUES, CONFIG).running() as projector:
        eventually(lambda: projector.health.is_leader)
        database.tickets.rename("real")
        eventually(lambda: stored(database, TICKETS) == {})
    database.tickets.drop()
    database.command("create", "tickets", viewOn="real")
    with Projector(database, CATALOGUES, CONFIG).running() as projector:
        eventually(lambda: "is a view" in (projector.health.problem or ""))
        with database.client.start_session() as session:
            database.orders.update_one({}, {"$set": {"state": "paid"}}, session=session)
            eventually(lambda: times(database)[0] >= session.operation_time)
    assert (stored(database, ORDERS), builds(database, ORDERS)) == ({"paid": 1}, before)


def test_catalogues_that_would_share_collections_are_refused(database):
    with pytest.raises(InvalidConfiguration, match="TRUETALLY_PREFIX"):
        Projector(database, CATALOGUES, Config(prefix="same_"))
