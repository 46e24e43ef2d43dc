import os
import socketserver
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Thread
from urllib.parse import urlsplit

import psutil
import pytest
from pymongo import MongoClient

from tests.support import servers
from truetally.cli import local
from truetally.core.errors import LocalServerError


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRUETALLY_HOME", str(tmp_path))
    yield tmp_path
    local.stop()


def python(code):
    command = [sys.executable, "-c", f"import sys; from truetally.cli import local; {code}"]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@contextmanager
def another_program_on(address):
    class Server(socketserver.TCPServer):
        allow_reuse_address = True

    with Server(address, socketserver.BaseRequestHandler) as server:
        Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield
        finally:
            server.shutdown()


def test_the_server_outlives_its_starters_and_keeps_its_data_when_its_port_is_taken(home):
    assert local.running_uri() is None
    with ThreadPoolExecutor() as threads:
        (uri,) = set(threads.map(python, ["print(local.start())"] * 2))
    assert local.running_uri() == local.start() == uri
    heavy = "local.running_uri(); print({'rattler', 'pymongo'} & set(sys.modules))"
    assert python(heavy) == "set()"

    server = psutil.Process(int((home / "mongodb" / "server.pid").read_text()))
    listening = [each.laddr for each in server.net_connections() if each.status == "LISTEN"]
    assert listening == [("127.0.0.1", urlsplit(uri).port)]
    with MongoClient(uri) as client, client.start_session() as session, session.start_transaction():
        assert client.get_database().name == "truetally"
        client.get_database().notes.insert_one({"_id": 1}, session=session)

    assert local.stop() is True
    assert local.running_uri() is None
    assert local.stop() is False

    with another_program_on(listening[0]):
        moved = local.start()
    assert moved != uri
    with MongoClient(moved) as client:
        assert list(client.get_database().notes.find()) == [{"_id": 1}]


def test_a_reused_process_id_is_not_taken_for_the_server(home):
    (home / "mongodb").mkdir()
    (home / "mongodb" / "port").write_text("20001")
    (home / "mongodb" / "server.pid").write_text(str(os.getpid()))
    assert local.running_uri() is None
    assert local.stop() is False


def test_a_missing_extra_names_the_remedy(home, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(LocalServerError, match=r"pip install 'truetally\[local\]'"):
        local.start()


def test_an_unusable_home_names_the_remedy(home):
    (home / "mongodb").write_text("a file in the way")
    with pytest.raises(LocalServerError, match="TRUETALLY_HOME"):
        local.start()


def test_a_version_must_look_like_one():
    with pytest.raises(LocalServerError, match="not a MongoDB version"):
        local.install_mongodb("../8")


def test_a_server_that_cannot_start_says_why():
    with (
        pytest.raises(LocalServerError, match="no-such-option"),
        servers.standalone("--no-such-option"),
    ):
        pass


@pytest.mark.slow
def test_three_members_survive_a_killed_and_a_paused_primary():
    with servers.three_members() as deployment, MongoClient(deployment.uri) as client:
        client.test.notes.insert_one({"_id": 1})
        first = deployment.primary()
        first.kill()
        second = deployment.primary()
        first.start()
        client.test.notes.insert_one({"_id": 2})
        second.pause()
        assert deployment.primary() is not second
        second.resume()
        second.restart()
        assert client.test.notes.count_documents({}) == 2


@pytest.mark.slow
def test_the_sharded_cluster_spreads_a_collection_over_two_shards():
    with servers.sharded_cluster() as deployment, MongoClient(deployment.uri) as client:
        client.admin.command("shardCollection", "test.notes", key={"_id": "hashed"})
        client.test.notes.insert_many({"_id": number} for number in range(50))
        stats = client.test.notes.aggregate([{"$collStats": {"count": {}}}])
        assert {each["shard"] for each in stats if each["count"]} == set(deployment.shards)
