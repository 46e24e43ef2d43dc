import asyncio
import threading
from contextlib import aclosing
from datetime import UTC, datetime

import pytest
from prometheus_client import REGISTRY
from pymongo import AsyncMongoClient, MongoClient, monitoring

from tests.support import servers
from tests.support.world import SCREENING, World, eventually, fail_point, vote
from truetally.core import Catalogue, Count, Family, Principal, Tenant
from truetally.core.errors import InvalidSelection, StatisticsUnavailable, TruetallyError
from truetally.projector import Admin
from truetally.reader import SYSTEM, AsyncReader, Reader
from truetally.review import CATALOGUE

QUIET = 0.3
PATIENCE = 60


def heard(stream):
    """The next notification, and any that follow it closely."""
    notifications = [stream.get(PATIENCE)]
    assert notifications[0], "nothing was heard"
    while notification := stream.get(QUIET):
        notifications.append(notification)
    return notifications


def heard_until(stream, is_last):
    """For changes that can be told several polls apart, as on shards or on a busy machine."""
    notifications = heard(stream)
    while not any(map(is_last, notifications)):
        notifications += heard(stream)
    return notifications


def names(notifications):
    return {it.family or it.scope for it in notifications}


def edit(world, **fields):
    world.projects.update_one({"_id": "p1"}, {"$set": fields})


def timed_edit(world, update):
    """Returns its revision."""
    with world.projects.database.client.start_session() as session:
        world.projects.update_one({"_id": "p1"}, update, session=session)
        return f"{session.operation_time.time:010}.{session.operation_time.inc:010}"


def as_of(world):
    return world.reader.query("p1", SCREENING, caller=SYSTEM).as_of


def hooked_vote(world, study):
    world.hook.update(study, {"$push": {"screenings": vote("m1", "include")}})


@pytest.mark.parametrize("enable", [True, False])
def test_only_changes_that_can_alter_an_answer_are_heard_even_with_no_projector(world, enable):
    world.add_project(studies=2, enable=enable)
    world.add_project("p2", studies=1, enable=False)
    edit(world, **{"searches.1.state": "importing"})
    before = as_of(world)
    stream = world.reader.notifications("p1", caller="u1")
    world.raw_vote("p2-0")
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"title": "Not counted"}})
    world.studies.insert_one({"project_id": "p1", "search_id": "x2"})
    assert stream.get(QUIET) is None
    world.raw_vote("p1-0")
    notifications = heard(stream)
    assert {"project-screening", "derived-summary"} <= names(notifications)
    assert not {"search-population", "question-answers", "project"} & names(notifications)
    assert all(before < it.revision <= as_of(world) for it in notifications)
    assert notifications[0].to_dict().keys() == {"revision", "scope", "family"}
    edit(world, **{"searches.1.state": "visible"})
    assert names(heard(stream)) == {"project"}
    world.admin.set_switch("tracking", True)
    assert names(heard(stream)) == {"global"}


def test_folds_are_silent_and_a_repair_is_heard(make_world):
    world = make_world(heartbeat_seconds=0.05)
    world.add_project(studies=1)
    with world.projector(), world.reader.notifications("p1", caller="u1") as stream:
        world.raw_vote("p1-0")
        assert len({it.revision for it in heard(stream)}) == 1
        world.await_fold()
        assert stream.get(QUIET) is None
        world.store.rows.delete_many({})
        world.admin.audit("p1")
        assert names(heard(stream)) == {"project"}


def test_a_member_hears_only_of_what_they_may_read_and_nothing_once_removed(world):
    world.add_project(studies=2)
    edit(world, visibility={"screening": "admins"})
    with pytest.raises(StatisticsUnavailable):
        world.reader.notifications("p1", caller="stranger")
    member, owner = (world.reader.notifications("p1", caller=it) for it in ("u2", "u1"))
    world.raw_vote("p1-0")
    audible = names(heard(member))
    assert "membership-screening" in audible
    assert {"project-screening", "derived-summary"} <= names(heard(owner)) - audible
    world.raw_vote("p1-1")
    removed = timed_edit(world, {"$pull": {"members": {"id": "m2"}}})
    # A reader that fell behind also says "project", so only the revision tells them apart.
    heard_until(owner, lambda it: it.scope == "project" and it.revision >= removed)
    assert list(member) == []
    deleted = timed_edit(world, {"$set": {"deleted_at": datetime.now(UTC)}})
    assert [it for it in owner if it.revision >= deleted] == []


def test_a_reconnect_loses_nothing_even_inside_one_revision_or_after_a_kill(world):
    world.add_project(studies=3)
    projector = world.spawn("run")
    with world.reader.notifications("p1", caller="u1") as stream:
        world.raw_vote("p1-0")
        first, *rest = heard(stream)
    world.await_fold()
    projector.kill()

    def resumed(after):
        return world.new_reader().notifications("p1", caller="u1", after=after)

    assert rest and names(rest) <= names(heard(resumed(first.revision)))
    bundle_time = world.reader.query("p1", caller=SYSTEM).as_of
    assert resumed(bundle_time).get(QUIET) is None
    world.raw_vote("p1-1")
    missed = heard(resumed(bundle_time))
    assert "project-screening" in names(missed)
    assert all(it.revision > bundle_time for it in missed)
    edit(world, name="Renamed")
    [wide] = heard(resumed(bundle_time))
    assert resumed(wide.revision).get(QUIET) is None
    assert names(heard(resumed("4000000000.0000000001"))) == {"project"}
    with pytest.raises(InvalidSelection):
        resumed("yesterday")


def test_a_reconnect_to_a_project_with_no_revisions_hears_once_of_all_of_it(world):
    world.add_project(studies=1, enable=False)
    before = as_of(world)
    world.raw_vote("p1-0")
    [only] = heard(world.new_reader().notifications("p1", caller="u1", after=before))
    assert only.scope == "project"
    assert only.revision > before


def test_a_gap_in_the_cursor_is_heard(world):
    world.add_project(studies=2)
    stream = world.reader.notifications("p1", caller="u1")
    world.studies.drop()
    assert names(heard(stream)) == {"project"}


def test_a_slow_subscriber_holds_one_revision_a_family_and_shares_one_poller(make_world):
    world = make_world(max_subscribers=20)
    world.add_project(studies=30, enable=False)
    before = set(threading.enumerate())
    quick, *slow = (world.reader.notifications("p1", caller="u1") for _ in range(20))
    started = [it.name for it in set(threading.enumerate()) - before]
    assert started.count("truetally-notifications") == 1
    with pytest.raises(TruetallyError, match="MAX_SUBSCRIBERS"):
        world.reader.notifications("p1", caller="u1")
    for number in range(29):
        world.raw_vote(f"p1-{number}")
    before_last = as_of(world)
    world.raw_vote("p1-29")
    families = names(heard_until(quick, lambda it: it.revision > before_last))
    gauge = REGISTRY.get_sample_value
    eventually(lambda: gauge("truetally_notification_subscribers") == 20)
    eventually(lambda: gauge("truetally_notification_backlog") == 19 * len(families))
    assert len(heard(slow[0])) == len(families)
    slow.clear()
    assert list(world.reader.notifications("p1", caller="u1", timeout=0.05)) == []
    quick.close()
    eventually(lambda: gauge("truetally_notification_subscribers") == 0)
    eventually(lambda: "truetally-notifications" not in [it.name for it in threading.enumerate()])


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.seen = []

    def started(self, event):
        self.seen.append(repr(event.command))

    succeeded = failed = lambda self, event: None


@pytest.mark.parametrize("enable", [True, False])
def test_declared_writers_are_heard_without_a_cursor(make_world, enable):
    world, commands = make_world(writers="declared"), Commands()
    world.add_project(studies=2, enable=enable)
    with (
        MongoClient(world.uri, event_listeners=[commands]) as client,
        Reader(client.get_default_database(), CATALOGUE, world.config) as reader,
    ):
        stream = reader.notifications("p1", caller="u2")
        hooked_vote(world, "p1-0")
        assert [it.scope for it in heard(stream)] == ["project"]
        with world.projector():
            world.await_fold()
        assert names(iter(lambda: stream.get(QUIET), None)) <= (set() if enable else {"global"})
        world.admin.set_switch("tracking", True)
        assert names(heard(stream)) == {"global"}
        edit(world, members=[])
        assert list(stream) == []
    assert commands.seen
    assert not [command for command in commands.seen if "$changeStream" in command]


def test_a_family_is_not_named_where_only_the_data_could_show_a_readable_scope(database):
    def family(name):
        views = {"item:ID": lambda context, key: {"n": context.row(key).total()}}
        return Family(name, footprint=[], classify=lambda _: [Count(())], views=views)

    def authorize(access):
        if access.metric == "own":
            return access.arguments[0] in access.principal.claims["items"]
        return access.metric != "secret"

    def scopes_heard(*families):
        catalogue = Catalogue(
            families[0],
            collection=families[0],
            tenant=Tenant("owner"),
            families=list(map(family, families)),
            authorize=authorize,
        )
        Admin(database, catalogue).init()
        with Reader(database, catalogue) as reader:
            stream = reader.notifications("t", caller=Principal("ann", {"items": ["7"]}))
            database[families[0]].insert_one({"owner": "t"})
            return names(heard(stream))

    assert scopes_heard("open", "secret") == {"open"}
    assert scopes_heard("own", "secret") == {"project"}


@pytest.mark.anyio
async def test_async_subscriptions_survive_a_cancelled_wait_and_end_with_the_reader(world):
    world.add_project(studies=1, enable=False)
    async with AsyncMongoClient(world.uri) as client:
        async with AsyncReader(client.get_default_database(), CATALOGUE) as reader:
            with pytest.raises(StatisticsUnavailable):
                await reader.subscribe("p1", caller="stranger")
            subscription, before = await reader.subscribe("p1", caller="u1"), as_of(world)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(subscription), 0.05)
            edit(world, name="Renamed")
            assert (await subscription.get(PATIENCE)).scope == "project"
            async with aclosing(reader.notifications("p1", caller="u1", after=before)) as stream:
                assert (await anext(stream)).revision > before
            waiting = asyncio.create_task(subscription.get())
        assert await waiting is None
        assert subscription.is_closed


def test_a_change_made_while_the_reader_is_cut_off_is_heard_afterwards():
    with servers.single_member() as server, MongoClient(server.uri) as client:
        world = World(client.outage, servers.with_database(server.uri, "outage"))
        world.add_project(studies=1, enable=False)
        with (
            world.exits,
            MongoClient(server.uri, appname="cut-off") as other,
            Reader(other.outage, CATALOGUE) as reader,
        ):
            stream = reader.notifications("p1", caller="u1")
            cut = {"failCommands": ["find", "aggregate", "getMore"], "closeConnection": True}
            with fail_point(client, "failCommand", "alwaysOn", appName="cut-off", **cut):
                assert stream.get(QUIET) is None
                world.raw_vote("p1-0")
                assert stream.get(QUIET) is None
            assert names(heard(stream)) & {"project-screening", "project"}


@pytest.mark.slow
def test_a_reader_that_is_denied_its_cursor_polls_until_it_has_one_again():
    with servers.single_member() as server, MongoClient(server.uri) as client:
        world = World(client.denied, servers.with_database(server.uri, "denied"))
        world.add_project(studies=2, enable=False)
        with world.exits, world.reader.notifications("p1", caller="u1") as stream:
            unauthorized = {"failCommands": ["getMore"], "errorCode": 13}
            with fail_point(client, "failCommand", "alwaysOn", **unauthorized):
                assert stream.get(QUIET) is None
                hooked_vote(world, "p1-0")
                assert names(heard(stream)) == {"project"}
                world.raw_vote("p1-1")
                unseen = world.now()
            eventually(lambda: stream.get(PATIENCE).revision >= unseen)
