import csv
import io

import orjson
import pytest

from tests.support import oracle
from tests.support.history import take
from tests.support.world import SCREENING
from truetally.core.errors import InvalidSelection, StatisticsUnavailable
from truetally.reader.export_forms import cell


def rows_of(content):
    return list(csv.DictReader(io.StringIO(content.decode(), newline="")))


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("=1+1", "'=1+1"),
        ("+1", "'+1"),
        ("-2", "'-2"),
        ("@SUM(A1)", "'@SUM(A1)"),
        ("  =1", "'  =1"),
        ("\t=1", "\t'=1"),
        ("\uff1d1", "'\uff1d1"),
        ("a;=1", "a;'=1"),
        ("a\r\n=1", "a\r\n'=1"),
        ("Smith-Jones, a=b", "Smith-Jones, a=b"),
        (-2, -2),
        (-0.5, -0.5),
        (True, "true"),
    ],
)
def test_text_never_becomes_a_formula_and_numbers_stay_numbers(value, written):
    assert cell(value) == written


@pytest.mark.parametrize("enable", [True, False])
def test_an_export_holds_every_scope_from_one_snapshot(world, enable):
    project = world.add_project(studies=3, enable=enable)
    project["members"] += [{"id": f"n{n}", "name": f"=cmd|'{n}'"} for n in range(30)]
    world.projects.replace_one({"_id": "p1"}, project)
    world.raw_vote("p1-0", "n7")
    exported = orjson.loads(world.reader.export("p1", caller="u1", format="json"))
    assert exported["read_source"] == ("Materialized" if enable else "AuthoritativeFallback")
    assert exported["labels"]["membership:n7"] == "=cmd|'7'"
    studies = list(world.studies.find())
    values = {f"{it['metric']}@{it['scope']}": it["values"] for it in exported["blocks"]}
    selections = oracle.all_selections(project)
    assert len(selections) > 100
    assert values == {it: oracle.expected(project, studies, it, False, []) for it in selections}
    rows = rows_of(world.reader.export("p1", caller="u1", selections=selections))
    assert len({row["as_of"] for row in rows}) == 1
    assert {row["scope_label"] for row in rows if ":n7" in row["scope"]} == {
        "'=cmd|'7'",
        "'=cmd|'7' / Screening",
    }


def test_past_exports_carry_the_names_of_their_time_and_need_an_admin(enabled):
    world, export = enabled, enabled.reader.export
    world.projects.update_one({"_id": "p1"}, {"$set": {"name": "Renamed"}})
    world.raw_vote("p1-0")
    newest = take(world)["checkpoint_id"]
    rows = rows_of(export("p1", caller="u1", selections=SCREENING, history=True))
    started = [(it["scope_label"], it["value"]) for it in rows if it["field"] == "started"]
    assert started == [("Renamed", "1"), ("p1", "0")]
    one = rows_of(export("p1", caller="u1", checkpoint_id=newest))
    assert {row["checkpoint_id"] for row in one} == {newest}
    for options in ({}, {"history": True}, {"checkpoint_id": newest}):
        with pytest.raises(StatisticsUnavailable):
            export("p1", caller="u2", **options)
    for options in ({"format": "xlsx"}, {"history": True, "checkpoint_id": newest}):
        with pytest.raises(InvalidSelection):
            export("p1", caller="u1", **options)


def test_the_commands_take_list_and_export_checkpoints(enabled, tmp_path):
    world, file = enabled, tmp_path / "past.json"
    world.raw_vote("p1-0")
    taken = world.cli_json("checkpoint", "p1")["checkpoint_id"]
    page = world.cli_json("history", "p1", SCREENING, "--limit", 1)
    assert [item["checkpoint_id"] for item in page["items"]] == [taken]
    assert "backfill" in world.cli("history", "p1", "--cursor", page["next_cursor"]).stdout
    assert world.cli_json("history", "p1", "--checkpoint", taken)["trigger"] == "request"
    assert rows_of(world.cli("export", "p1").stdout_bytes)[0]["project"] == "p1"
    assert world.cli("export", "p1", "--history", "-o", file).exit_code == 0
    assert world.cli_json("export", "p1", "-o", file, exit_code=1)["error"] == "InvalidCommand"
    assert len(orjson.loads(file.read_bytes())["items"]) == 2
    assert world.cli_json("checkpoint", "nobody", exit_code=1)["error"] == "StatisticsUnavailable"
