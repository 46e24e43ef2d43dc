"""What the first release stored opens whole, and the programs of its manual still run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tools
from tests.support.release import FORMAT_1, Release
from tests.support.world import SCREENING, World, eventually
from truetally.core import SYSTEM
from truetally.hook.operations import Operations
from truetally.review import commands

# Leaves a ledger with a pending entry, two checkpoints, a deleted search and an open fence.
FILL = """
import json, os
from pymongo import MongoClient
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE, commands, operations
from truetally.store.schema import FORMAT_VERSION

assert FORMAT_VERSION == 1
database = MongoClient(os.environ["TRUETALLY_URI"]).get_default_database()
admin, hook, fenced = (it(database, CATALOGUE) for it in (Admin, Hook, Operations))
admin.init()
for project in ("p1", "p2"):
    hook.apply(commands.create_project(project))
    hook.apply(commands.add_member(project, "m1", "u1", role="owner"))
    hook.apply(commands.add_stage(project, "s1"))
    admin.enable(project)
for number, search in enumerate(["x1", "x2"]):
    hook.apply(commands.add_search("p1", search))
    for study in range(3 * number, 3 * number + 3):
        hook.apply(commands.create_study("p1", {"_id": study, "search_id": search}))
admin.run_job("checkpoint", "p1")
operations.delete_search(fenced, "p1", "x2")
admin.audit("p1")
hook.apply(commands.submit_vote("p1", 0, "m1", "s1", "include"), operation="the-vote")
fenced.open_fence("p2", operation_id="the-fence")
with Reader(database, CATALOGUE) as reader:
    history = reader.history("p1", caller=SYSTEM).to_dict()["items"]
print(json.dumps({
    "history": history,
    "ledger": admin.ledger("p1", 100),
    "position": admin.position()["time"],
    "operations": fenced.list_operations(),
}))
"""

# Answers each line of its input with the total, or with the name of the error.
SERVE = """
import os, sys
from pymongo import MongoClient
from truetally.core import TruetallyError
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE

reader = Reader(MongoClient(os.environ["TRUETALLY_URI"]).get_default_database(), CATALOGUE)
for line in sys.stdin:
    try:
        print(reader.query("p1", caller=SYSTEM)["project-screening@project"]["total"], flush=True)
    except TruetallyError as error:
        print(type(error).__name__, flush=True)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(FORMAT_1, tmp_path_factory.mktemp("release"))


@pytest.fixture
def stored(release, uri):
    return json.loads(release.run(uri, "-c", FILL))


@pytest.fixture
def world(stored, database, uri):
    world = World(database, uri, init=False)
    with world.exits:
        yield world


def has_images(database):
    [studies] = database.list_collections(filter={"name": "studies"})
    return studies["options"].get("changeStreamPreAndPostImages", {}).get("enabled", False)


def assert_whole(world, stored):
    history = world.reader.history("p1", caller=SYSTEM).to_dict()["items"]
    assert len(stored["history"]) >= 2 and history[-len(stored["history"]) :] == stored["history"]
    assert world.admin.ledger("p1", 100) == stored["ledger"]
    assert Operations(*world.parts).list_operations() == stored["operations"]


def test_all_that_it_stored_opens_before_and_after_init(world, stored):
    assert_whole(world, stored)
    assert world.check().read_source == "AuthoritativeFallback"
    assert has_images(world.database)

    world.admin.init()
    assert_whole(world, stored)
    assert world.admin.position()["time"] == stored["position"]
    # Through a router, no snapshot reaches back past the new indexes.
    assert world.admin.verify_position()["resumable"] != world.database.client.is_mongos
    assert not has_images(world.database)
    assert "truetally_review_tenant" not in world.studies.index_information()
    assert world.admin.init() == []

    vote = commands.submit_vote("p1", 0, "m1", "s1", "include")
    assert world.hook.apply(vote, operation="the-vote").replayed
    restarts = tools.metric("stream_restarts_total", cause="first-start")
    with world.projector():
        assert world.await_stored()[SCREENING]["total"] == 3
        world.cli_json("search", "restore", "p1", "x2")
        assert world.await_stored()[SCREENING]["total"] == 6
        assert world.check("p2").fallback_reason == "FamilyFenced"
        world.cli_json("fence", "release", "p2", "the-fence")
        world.await_stored("p2")
        world.await_fold()
    assert tools.metric("stream_restarts_total", cause="first-start") == restarts
    assert not [entry for entry in world.admin.ledger("p1", 100) if entry["pending"]]
    world.admin.uninstall()
    assert sorted(world.database.list_collection_names()) == ["projects", "studies"]
    assert list(world.studies.index_information()) == ["_id_"]


def test_images_that_an_operator_had_turned_on_stay_on(release, database, uri):
    database.create_collection("studies", changeStreamPreAndPostImages={"enabled": True})
    release.run(uri, "-m", "truetally.cli", "init")
    with World(database, uri).exits:
        assert has_images(database)


def test_its_running_processes_refuse_once_a_new_projector_has_upgraded(release, world):
    def ask():
        reader.stdin.write("\n")
        reader.stdin.flush()
        return reader.stdout.readline().strip()

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        release.start(world.uri, "-c", SERVE, **pipes) as reader,
        release.start(world.uri, "-m", "truetally.cli", "run") as daemon,
    ):
        try:
            eventually(lambda: world.store.ledger.count_documents({"pending": "p1"}) == 0)
            assert ask() == "3"
            with world.projector():
                world.await_stored()
                world.studies.delete_one({"_id": 1})
                assert ask() == "UnsupportedFormat"
                assert daemon.wait(60) == 1
                tools.assert_in_parity(world)
        finally:
            daemon.kill()


def examples(release, page, language):
    text = (release.root / "docs" / f"{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_with_new_code(command, uri, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "TRUETALLY_URI": uri, "PATH": path}
    result = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


# What a page's examples take for granted.
CONNECTED = """
import os
from pymongo import MongoClient
from truetally.projector import Admin
from truetally.reader import Reader
from truetally.review import CATALOGUE
uri = os.environ["TRUETALLY_URI"]
client = MongoClient(uri)
database = client.get_default_database()
"""
REVIEW = f"""{CONNECTED}
Admin(database, CATALOGUE).init()
database.projects.insert_one(
    {{"_id": "p1", "members": [{{"id": "m1", "investigator_id": "u1", "role": "owner"}}]}}
)
Admin(database, CATALOGUE).enable("p1")
reader = Reader(database, CATALOGUE)
"""
PARCELS = f"""{CONNECTED}
from truetally.core import Catalogue, Count, Family, Tenant
weight = Family("weight", classify=lambda it: [Count(())], views={{"all": lambda it: {{}}}})
CATALOGUE = Catalogue(
    "parcels", collection="parcels", tenant=Tenant("depot"), partition="load", families=[weight]
)
Admin(database, CATALOGUE).init()
parcels = [{{"state": "held"}}, {{"state": "lost"}}]
convert_some, save_new_unit, send_email = (lambda *session: 0,) * 3
"""
PREAMBLES = {
    **dict.fromkeys(["library", "guarantees", "errors", "your-own-catalogue"], ""),
    "catalogue": REVIEW,
    "history": REVIEW,
    "operations": PARCELS,
    "files": "open('upload.csv', 'w').write('title,abstract\\nRats,Many\\n')",
}


@pytest.mark.parametrize("page", PREAMBLES)
def test_the_programs_in_its_manual_run_unchanged(release, page, uri, tmp_path):
    program = examples(release, page, "python")
    assert program
    (tmp_path / "example.py").write_text("\n".join([PREAMBLES[page], *program]))
    run_with_new_code([sys.executable, "example.py"], uri, tmp_path)


def test_its_walk_through_runs_unchanged(release, uri, tmp_path):
    (release.root / "examples").rename(tmp_path / "examples")
    [script] = examples(release, "your-own-catalogue", "sh")
    output = run_with_new_code(["bash", "-ec", script], uri, tmp_path)
    assert "Materialized" in output and "paid.revenue_cents" in output and "InParity" in output
