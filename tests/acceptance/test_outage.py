"""A database that stops or falls silent under open subscriptions and pages."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from pymongo import MongoClient

from tests.support import servers
from tests.support.browser import address, badge, figure, visiting
from tests.support.proxy import Proxy
from tests.support.sidecar import serving, token
from tests.support.world import World
from truetally.reader import Reader
from truetally.review import CATALOGUE


@pytest.fixture(scope="module")
def server():
    with servers.single_member() as deployment, MongoClient(deployment.uri) as client:
        world = World(client.outage, servers.with_database(deployment.uri, "outage"))
        with world.exits:
            yield SimpleNamespace(world=world, process=deployment.members[0])


@pytest.fixture
def link(server):
    """A way to the server that can fall silent."""
    proxy = Proxy(server.process.port)
    proxy.uri = f"mongodb://127.0.0.1:{proxy.port}/outage?directConnection=true"
    yield proxy
    proxy.close()


def next_of(changes, scope):
    return next(it for it in changes if it.scope == scope)


def test_a_subscriber_is_told_of_a_stopped_database_and_of_what_it_missed(server):
    world = server.world
    world.add_project("stopped", studies=1)
    before = world.reader.query("stopped", caller="u1").as_of
    with world.reader.notifications("stopped", caller="u1", after=before, timeout=60) as changes:
        server.process.stop()
        try:
            assert next_of(changes, "outage").revision == before
        finally:
            server.process.start()
        next_of(changes, "recovered")
        world.raw_vote("stopped-0")
        assert next(changes).revision > before


def test_a_subscriber_is_told_of_a_silent_link_that_the_driver_waits_on(server, link):
    server.world.add_project("silent", studies=1)
    # A client that would not notice by itself while this test lasts.
    patient = {
        "heartbeatFrequencyMS": 600_000,
        "connectTimeoutMS": 600_000,
        "serverSelectionTimeoutMS": 1000,
    }
    with MongoClient(link.uri, **patient) as client, Reader(client.outage, CATALOGUE) as reader:
        changes = reader.notifications("silent", caller="u1", timeout=60)
        link.fall_silent()
        try:
            assert next(changes).scope == "outage"
        finally:
            changes.close()
            link.close()


def test_a_page_says_so_and_then_shuts_out_a_member_who_was_removed(server, link, browser):
    world = server.world
    project = world.add_project(browser.browser_type.name, studies=2)["_id"]
    with (
        serving(link.uri, CATALOGUE) as sidecar,
        visiting(browser, address(sidecar, project=project, token=token("u1"))) as owner,
        visiting(browser, address(sidecar, project=project, token=token("u2"))) as member,
    ):
        for page in (owner, member):
            expect(badge(page)).to_contain_text("Stored")
        link.fall_silent()
        world.raw_vote(f"{project}-0")
        world.projects.update_one({"_id": project}, {"$pull": {"members": {"id": "m2"}}})
        for page in (owner, member):
            expect(page.get_by_role("alert")).to_contain_text("The database cannot be reached.")
            expect(badge(page)).to_contain_text("Not up to date")
            expect(page.locator("body")).not_to_contain_text(str(link.port))

        link.recover()
        expect(figure(owner, "Votes cast")).to_have_text("1")
        expect(owner.get_by_role("alert")).to_have_count(0)
        expect(member.locator("main")).to_be_empty()
