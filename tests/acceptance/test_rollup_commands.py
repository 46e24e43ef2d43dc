"""The commands for rollups, on a database with no catalogue and no `init`."""

import gzip
import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from bson import DatetimeMS, Decimal128, json_util
from click.testing import CliRunner
from pymongo import MongoClient

from tests.support import servers
from tests.support.world import eventually
from truetally.cli.main import main

ROOT = Path(__file__).parents[2]
SALES = """db.orders.aggregate([
  {$match: {placed: {$gte: ISODate('%s')}%s}},  // as mongosh takes it
  {$group: {_id: {state: '$state'}, n: {$sum: 1}, total: {$sum: '$total'}}},
  {$sort: {_id: 1}},
])"""
EXAMPLE = SALES % ("2026-03-01", "")
LATER = SALES % ("2026-03-04T05:00Z", ", channel: 'web'")


class Commands:
    def __init__(self, uri):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {**os.environ, "TRUETALLY_URI": uri, "PATH": path}

    def __call__(self, command, *more, text=None, exit_code=0):
        arguments = [*command.split(), *map(str, more)]
        result = CliRunner().invoke(main, arguments, text, self.environment, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    def json(self, command, *more, **options):
        return json_util.loads(self(command, *more, "--json", **options).stdout)

    def shell(self, script, **options):
        command = ["sh", "-ec", script]
        done = subprocess.run(
            command, env=self.environment, capture_output=True, text=True, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def cli(uri):
    return Commands(uri)


@pytest.fixture
def orders(database):
    return add_orders(database)


@pytest.fixture
def start_run(cli):
    with ExitStack() as exits:

        def start():
            command = [sys.executable, "-m", "truetally.cli", "run"]
            process = exits.enter_context(subprocess.Popen(command, env=cli.environment))
            exits.callback(process.kill)
            return process

        yield start


def add_orders(database):
    """One every eight hours, for ten days."""
    database.orders.insert_many(
        {
            "placed": datetime(2026, 3, 1) + timedelta(hours=8 * n),
            "state": "refunded" if n % 5 == 0 else "paid",
            "channel": ["web", "till"][n % 2],
            "total": Decimal128("2.50"),
        }
        for n in range(30)
    )
    return database.orders


def test_a_rollup_is_created_asked_listed_audited_and_dropped(cli, orders):
    created = cli("rollup create sales orders - --by channel", text=EXAMPLE)
    assert "Created: the rollup sales" in created.stdout and "the same answer" in created.stdout
    assert "createIndex" in created.stderr
    again = cli.json("rollup create sales orders - --by channel", text=EXAMPLE)
    assert (again["outcome"], again["dimensions"]) == ("Unchanged", ["channel"])

    answer = cli.json("aggregate orders -", text=LATER)
    assert answer == {
        "read_source": "Materialized",
        "fallback_reason": None,
        "rollup": "sales",
        "as_of": answer["as_of"],
        "documents": [
            {"_id": {"state": "paid"}, "n": 8, "total": Decimal128("20.00")},
            {"_id": {"state": "refunded"}, "n": 2, "total": Decimal128("5.00")},
        ],
    }
    table = [line.split() for line in cli("aggregate orders -", text=LATER).stdout.splitlines()]
    assert table[0] == ["_id.state", "n", "total"] and table[2] == ["paid", "8", "20.00"]
    live = cli.json("aggregate orders - --live", text=LATER)
    assert (live["fallback_reason"], live["documents"]) == ("LiveRequested", answer["documents"])

    [listed] = cli.json("rollup list")["rollups"]
    assert (listed["name"], listed["state"], listed["source_documents"]) == ("sales", "Fresh", 30)
    assert "channel, placed (time)" in cli("rollup list").stdout
    assert cli("rollup audit sales").stdout.startswith("InParity: 0 of")

    assert cli.json("rollup drop sales") == {"dropped": "sales"}
    assert "no rollups" in cli("rollup list").stdout
    assert "has no rollup" in cli("aggregate orders -", text=LATER).stdout


def test_an_audit_that_finds_a_difference_repairs_it_and_exits_with_1(cli, database, orders):
    cli("rollup create sales orders -", text=EXAMPLE)
    [rows] = [it for it in database.list_collection_names() if it.startswith("truetally.rollup.")]
    database[rows].delete_many({})
    assert cli.json("rollup audit sales", exit_code=1)["outcome"] == "Repaired"
    documents = cli.json("aggregate orders -", text=EXAMPLE)["documents"]
    assert [it["n"] for it in documents] == [24, 6]


def test_explain_names_the_rollup_or_what_stands_in_its_way(cli, orders):
    assert "has no rollup" in cli("explain orders -", text=EXAMPLE).stdout
    cli("rollup create sales orders -", text=EXAMPLE)
    assert cli.json("explain orders -", text=EXAMPLE)["rollup"] == "sales"
    assert "sales: $match tests channel" in cli("explain orders -", text=LATER).stdout


def test_a_misspelt_field_is_pointed_out(cli, orders):
    notes = cli("rollup create sales orders - --by chanel --by state", text=EXAMPLE).stderr
    assert "the field 'chanel'" in notes and "'state'" not in notes


def test_a_claim_is_stored_and_malformed_arguments_are_wrong_usage(cli, orders):
    created = cli.json("rollup create sales orders - --claim channel=via", text=EXAMPLE)
    assert created["claims"] == {"channel": "via"}
    cli("rollup create sales orders - --claim channel", text=EXAMPLE, exit_code=2)
    cli("rollup create sales orders - --claim a=b --claim a=c", text=EXAMPLE, exit_code=2)
    cli("rollup create sales orders no-such-file", exit_code=2)
    assert "not UTF-8" in cli("rollup drop sal\udce9s", exit_code=2).stderr


@pytest.mark.parametrize(
    ("command", "text", "error", "words"),
    [
        ("rollup create a orders -", "name,total\n", "InvalidPipeline", "Line 1"),
        ("rollup create a ordres -", "[{$count: 'n'}]", "InvalidPipeline", "no collection"),
        ("rollup create a/b orders -", "[{$count: 'n'}]", "InvalidPipeline", "cannot name"),
        ("rollup create a orders -", "[{$limit: 1}]", "UnsupportedPipeline", "$limit"),
        ("aggregate orders -", "[{$out: 'copy'}]", "UnsupportedPipeline", "$out"),
        ("aggregate orders -", "[{$gruop: {}}]", "InvalidPipeline", "$gruop"),
        ("rollup audit a", None, "RollupNotFound", "rollup list"),
        ("rollup drop a", None, "RollupNotFound", "rollup list"),
        ("suggest -", "name,total\n", "UnreadableFile", "MongoDB log"),
    ],
)
def test_bad_input_is_a_typed_error_and_changes_nothing(
    cli, database, orders, command, text, error, words
):
    refusal = cli.json(command, text=text, exit_code=1)
    assert refusal["error"] == error and words in refusal["message"]
    assert database.list_collection_names() == ["orders"]


def test_any_value_is_printed_as_text(cli, database):
    database.odd.insert_one({"_id": 1, "[b]": "\x1b[2J[red]", "far": DatetimeMS(2**60), "no": None})
    table = cli("aggregate odd -", text="[]").stdout
    assert all(it in table for it in ("[b]", r"\x1b[2J[red]", str(2**60), "null"))
    [document] = json.loads(cli("aggregate odd - --json", text="[]").stdout)["documents"]
    assert document["far"] == {"$date": {"$numberLong": str(2**60)}}
    facets = "[{$facet: {all: [{$count: 'n'}], none: [{$match: {_id: 2}}]}}]"
    assert "none: no documents" in cli("aggregate odd -", text=facets).stdout
    assert "no collection ood" in cli("aggregate ood -", text="[]").stderr


def test_run_starts_on_an_empty_database_and_takes_up_what_comes_later(cli, database, start_run):
    def lease():
        found = database["truetally.projector"].find_one("lease") or {}
        return found if f":{process.pid}:" in (found.get("holder") or "") else None

    def await_fold():
        with database.client.start_session() as session:
            database.orders.insert_one({"placed": datetime(2026, 4, 1)}, session=session)
            written = session.operation_time
        position = database["truetally.projector"]
        eventually(lambda: min(position.find_one("position")["times"].values()) >= written)

    process = start_run()
    assert eventually(lease)["catalogues"] == []
    add_orders(database)
    cli("rollup create sales orders -", text=EXAMPLE)
    await_fold()
    assert not [it for it in database.list_collection_names() if "review" in it or it == "studies"]
    cli("init")
    eventually(lambda: (lease() or {}).get("catalogues"))
    await_fold()
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 0


def test_run_refuses_a_named_catalogue_that_is_not_set_up(cli):
    refusal = cli.json("run --catalogue truetally.review:CATALOGUE", exit_code=1)
    assert refusal["error"] == "NotInitialised"


def test_the_commands_that_suggest_prints_work_whatever_the_names_hold(tmp_path):
    name, word = "-it's `touch a`; #", '\'; touch b; echo "$(touch c)" \\n é'
    with servers.single_member() as deployment, MongoClient(deployment.uri) as client:
        cli, collection = Commands(servers.with_database(deployment.uri, "shop")), client.shop[name]
        collection.insert_many(
            {"word": word, "it's": n, "at": datetime(2026, 3, n)} for n in (1, 9)
        )
        assert "setProfilingLevel" in cli("suggest").stderr
        client.shop.command("profile", 2, slowms=-1)
        for day in (1, 2, 3):
            selector = {"word": word, "it's": {"$gt": day}, "at": {"$gte": datetime(2026, 3, day)}}
            assert collection.count_documents(selector) == 1
        list(collection.aggregate([{"$group": {"_id": 1, "all": {"$push": "$word"}}}]))
        client.shop.command("profile", 0, slowms=100)
        log = tmp_path / "mongod.log.gz"
        log.write_bytes(gzip.compress(deployment.members[0].log_path.read_bytes()))

        for source in ([], [log]):
            shapes = {it["calls"]: it for it in cli.json("suggest", *source)["shapes"]}
            assert sorted(shapes) == [1, 3] and "$push" in shapes[1]["reason"]
            assert shapes[3]["pipeline"][0] == {"$match": selector}
        [command] = [it for it in cli("suggest", log).stdout.splitlines() if "printf" in it]
        assert "Created" in cli.shell(command, cwd=tmp_path)
        assert list(tmp_path.iterdir()) == [log]
        shapes = {it["calls"]: it for it in cli.json("suggest")["shapes"]}
        assert shapes[3]["rollup"] and not shapes[3]["command"]


def test_the_example_gets_mongodbs_own_answer_with_and_without_the_projector(cli):
    output = cli.shell("examples/rollups/run.sh 3000", cwd=ROOT)
    assert output.count("Materialized, from the rollup example-sales") == 2
    assert output.count("That is MongoDB's own answer.") == 2
