import os
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from pymongo import MongoClient

from tests.support import servers

pytest_plugins = ["tests.support.world", "tests.support.bakery", "tests.support.rollups.shop"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

DEPLOYMENTS = {
    "local": servers.single_member,
    "docker": servers.in_docker,
    "sharded": servers.sharded_cluster,
}


@pytest.fixture(scope="session")
def server_uri():
    if given := os.environ.get("TRUETALLY_TEST_URI"):
        yield given
        return
    kind = os.environ.get("TRUETALLY_TEST_SERVER", "local")
    if kind not in DEPLOYMENTS:
        pytest.exit(f"TRUETALLY_TEST_SERVER is {kind!r}; use one of {', '.join(DEPLOYMENTS)}.", 4)
    with DEPLOYMENTS[kind]() as deployment:
        yield deployment.uri


@pytest.fixture(scope="session")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client


@pytest.fixture
def database(client):
    """A fresh database, dropped afterwards."""
    name = f"test_{uuid.uuid4().hex[:16]}"
    yield client[name]
    servers.drop_database(client[name])


@pytest.fixture
def uri(server_uri, database):
    """The URI that names `database`."""
    return servers.with_database(server_uri, database.name)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the published sample files are not in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_developers_own_data(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRUETALLY_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("TRUETALLY_URI", raising=False)
        patch.delenv("TRUETALLY_CATALOGUE", raising=False)
        yield
