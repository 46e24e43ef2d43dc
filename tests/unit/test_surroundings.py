"""Truetally's fit with its dependencies and platforms."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from truetally.cli import local
from truetally.core.errors import InvalidConfiguration, LocalServerError
from truetally.mongo.connection import connect


@pytest.mark.parametrize(
    ("uri", "remedy"),
    [
        ("mongodb+srv://me:secret@a.example.invalid", "no database.*mongodb\\+srv://HOST/DATABASE"),
        ("mongodb+srv://a.example.invalid/?appName=x", r"mongodb\+srv://HOST/DATABASE\?OPTIONS"),
        ("mongodb+srv://a.example.invalid:27017/shop", r"port.*mongodb\+srv://HOST/DATABASE"),
        ("mongodb://127.0.0.1/?tls=true", r"no database.*mongodb://HOST/DATABASE\?OPTIONS"),
    ],
)
def test_the_remedy_for_a_uri_keeps_its_scheme_and_options(uri, remedy):
    with pytest.raises(InvalidConfiguration, match=remedy) as refusal:
        connect(uri)
    assert "secret" not in str(refusal.value)


def test_the_local_server_says_at_once_that_it_does_not_run_on_windows(monkeypatch, tmp_path):
    monkeypatch.setenv("TRUETALLY_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "platform", "win32")
    for attempt in (local.install_mongodb, local.start):
        with pytest.raises(LocalServerError, match=r"not run on Windows.*--uri"):
            attempt()
    assert list(tmp_path.iterdir()) == []


def test_the_pymongo_that_times_out_under_uvloop_is_not_admitted():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    [pymongo] = [it for it in map(Requirement, project["dependencies"]) if it.name == "pymongo"]
    assert "4.15.0" not in pymongo.specifier


def test_the_container_for_tests_is_published_on_loopback_only(monkeypatch):
    from tests.support import servers

    class Created(Exception):
        pass

    def create(container):
        raise Created(container.ports)

    # No Docker engine is needed up to the point where the container would start.
    monkeypatch.setattr("testcontainers.core.container.DockerClient", lambda: None)
    monkeypatch.setattr("testcontainers.core.container.DockerContainer.__enter__", create)
    with pytest.raises(Created) as created, servers.in_docker():
        pass
    assert created.value.args[0]["27017"][0] == "127.0.0.1"
