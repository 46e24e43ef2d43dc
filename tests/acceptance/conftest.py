from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest

from tests.support import servers
from tests.support.browser import browser  # noqa: F401 (a fixture)
from tests.support.shop import running_shop
from tests.support.sidecar import SidecarProcess
from tests.support.world import World

ORIGIN = "https://app.example.org"


@contextmanager
def own_world(client, server_uri):
    database = client[f"test_{uuid4().hex[:16]}"]
    try:
        world = World(database, servers.with_database(server_uri, database.name))
        with world.exits:
            yield world
    finally:
        client.drop_database(database.name)


@pytest.fixture(scope="module")
def site(client, server_uri):
    """One world with a running projector, shared by the tests. Each adds its own project."""
    with own_world(client, server_uri) as world, world.projector():
        yield world


@pytest.fixture(scope="module")
def sidecar(site):
    with SidecarProcess(site.environment(), cors_origins=ORIGIN) as process:
        yield process


@pytest.fixture
def project(site):
    """The id of a new, enabled project of ten studies."""
    return site.add_project(f"p{uuid4().hex[:8]}", studies=10)["_id"]


@pytest.fixture
def start_sidecar(site):
    with ExitStack() as exits:
        yield lambda *arguments, **settings: exits.enter_context(
            SidecarProcess(site.environment(), *arguments, **settings)
        )


@pytest.fixture(scope="module")
def shop(client, server_uri):
    """A shop with the rollup `sales`, shared by the tests. Writers use shop ids of their own."""
    with running_shop(client, server_uri) as shop:
        yield shop
