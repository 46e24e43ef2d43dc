"""These tests set fail points and server parameters, so they share a server of their own."""

import pytest
from pymongo import MongoClient

from tests.support import servers


@pytest.fixture(scope="package")
def server_uri():
    with servers.single_member() as deployment:
        yield deployment.uri


@pytest.fixture(scope="package")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client
