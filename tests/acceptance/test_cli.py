import signal
import socket
import urllib.request

import orjson
import pytest
from click.testing import CliRunner

from tests.support import servers
from tests.support.world import SCREENING, eventually
from truetally.cli.local.process import free_port
from truetally.cli.main import COMMANDS, main


def refusal(*arguments):
    """The typed error of a command that fails, which people and programs both get."""
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"], catch_exceptions=False)
    error = orjson.loads(result.stdout)
    assert result.exit_code == 1 and error["message"] in result.stderr
    return error["error"], error["message"]


def test_a_real_export_is_counted_and_a_raw_vote_is_never_missed(world, shared_data):
    def screening():
        bundle = world.cli_json("query", "demo", SCREENING)
        values = bundle["blocks"][0]["values"]
        return bundle["read_source"], values["included"], values["excluded"]

    def reverse_a_verdict():
        included = {"screenings": {"$size": 2}, "screenings.decision": {"$ne": "exclude"}}
        world.studies.update_one(included, {"$set": {"screenings.$[].decision": "exclude"}})

    world.cli_json("init")
    imported = world.cli_json("import", "demo", shared_data / "syrf-screening-2021.csv", "--create")
    assert sorted(imported["new_members"]) == [f"Reviewer {n}" for n in range(1, 5)]
    world.cli_json("enable", "demo")
    assert screening() == ("Materialized", 54, 46)
    projector = world.spawn("run")
    world.await_fold()
    reverse_a_verdict()
    assert screening() == ("Materialized", 53, 47)
    projector.kill()
    reverse_a_verdict()
    assert screening() == ("Materialized", 52, 48)


def test_the_daemon_serves_its_probes_and_hands_the_lease_over_on_sigterm(make_world):
    world, port = make_world(lease_seconds=600), free_port()
    world.add_project(studies=1)
    daemon = world.spawn("run", "--metrics-port", port)
    world.await_fold()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        assert b"truetally_leader 1.0" in response.read()
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz") as response:
        assert orjson.loads(response.read())["role"] == "leader"
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait() == 0
    assert eventually(lambda: world.cli_json("audit", "p1"))["families"]


def test_no_server_is_an_error_with_its_remedy():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        uri = f"mongodb://user:hunter2@127.0.0.1:{unanswered.getsockname()[1]}/db"
        for command in (["init"], ["query", "p1"], ["enable", "p1"], ["run"]):
            _, message = refusal(*command, "--uri", uri + "?serverSelectionTimeoutMS=100")
            assert "truetally local start" in message and "hunter2" not in message


def test_a_standalone_server_is_an_error_with_its_remedy():
    with servers.standalone() as server:
        for command in (["init"], ["query", "p1"], ["status"], ["run"]):
            error, message = refusal(*command, "--uri", servers.with_database(server.uri, "db"))
            assert error == "UnsupportedServer" and "--replSet" in message


@pytest.mark.parametrize("command", ["query p1", "enable p1", "switch", "token show"])
def test_a_database_that_is_not_initialised_says_so(uri, command):
    error, message = refusal(*command.split(), "--uri", uri)
    assert error == "NotInitialised" and "truetally init" in message


def test_other_mistakes_are_typed_errors(world, tmp_path, monkeypatch):
    (tmp_path / "notes.csv").write_text("shopping,list\nmilk,eggs\n")
    for arguments, expected in [
        (["query", "nowhere"], "StatisticsUnavailable"),
        (["enable", "nowhere"], "StatisticsUnavailable"),
        (["query", "p1", "votes"], "InvalidSelection"),
        (["import", "p1", tmp_path / "notes.csv", "--create"], "UnreadableFile"),
        (["query", "p1", "--catalogue", "no.such:thing"], "InvalidCatalogue"),
        (["query", "p1", "--uri", "mongodb://127.0.0.1/"], "InvalidConfiguration"),
        (["query", "p1", "--uri", "postgres://127.0.0.1/db"], "InvalidConfiguration"),
    ]:
        assert refusal(arguments[0], "--uri", world.uri, *arguments[1:])[0] == expected
    monkeypatch.setenv("TRUETALLY_LEASE_SECONDS", "soon")
    assert "TRUETALLY_LEASE_SECONDS" in refusal("query", "p1", "--uri", world.uri)[1]
    assert world.projects.count_documents({}) == 0


def test_a_newer_stored_format_is_refused(world):
    world.store.control.update_one({"_id": "format"}, {"$set": {"version": 3}})
    for command in (["init"], ["query", "p1"], ["run"]):
        assert refusal(*command, "--uri", world.uri)[0] == "UnsupportedFormat"


@pytest.mark.parametrize("arguments", [["enable"], ["enable", "p1", "--all"], ["switch", "serve"]])
def test_wrong_usage_exits_with_2(world, arguments):
    assert world.cli(*arguments).exit_code == 2


def test_query_applies_a_persons_permissions(world):
    world.add_project(studies=1)
    peer = "reviewer-screening@membership:m3"
    assert world.cli_json("query", "p1", peer, "--as", "u1", "--live")["fallback_reason"]
    assert world.cli_json("query", "p1", peer, "--as", "u2", exit_code=1)["error"]


def test_the_ledger_shows_why_a_count_changed_and_keeps_text_as_text(world):
    world.add_project()
    hostile = "[bold]\x1b[2J"
    world.hook.insert({"_id": hostile, "project_id": "p1", "search_id": "x1"})
    [entry] = world.cli_json("ledger", "p1")["entries"]
    move = {"family": "project-screening", "row": [], "partition": "x1", "bucket": [0, 0]}
    assert {**move, "amount": 1} in entry["moves"]
    assert "[bold]\\x1b[2J" in world.cli("ledger", "p1").stdout


def test_an_audit_lists_a_wrong_bucket_and_exits_with_1(world):
    world.add_project(studies=2)
    world.store.rows.update_many({"buckets.[0,0]": 2}, {"$set": {"buckets.[0,0]": 7}})
    result = world.cli("audit", "p1")
    assert result.exit_code == 1 and "Mismatch" in result.stdout and "[0, 0]" in result.stdout
    assert world.cli("audit", "p1").exit_code == 0


def test_the_catalogue_is_shown_without_a_database():
    result = CliRunner().invoke(main, ["catalogue", "show", "--json"])
    metrics = orjson.loads(result.stdout)["metrics"]
    assert len({it["metric"] for it in metrics}) == 10
    assert all(it["meaning"] and it["permission"] and it["source_fields"] for it in metrics)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name):
    assert f"{name} [OPTIONS]" in CliRunner().invoke(main, [name, "--help"]).stdout
