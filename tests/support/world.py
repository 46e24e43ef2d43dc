"""A database with the review catalogue set up, and the means to check any answer."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import orjson
import pytest
from bson import Timestamp
from click.testing import CliRunner

from tests.support import generate, oracle
from tests.support.sharding import shard_as_configured
from truetally.cli.main import main
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.store.config import Config

SCREENING = "project-screening@project"


def eventually(condition, seconds=60):
    """The condition's first true value. The deadline only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def read_at(collection, selector, as_of):
    snapshot = {"level": "snapshot", "atClusterTime": Timestamp(*map(int, as_of.split(".")))}
    return list(collection.aggregate([{"$match": selector}], readConcern=snapshot))


def vote(member, decision):
    return {"member_id": member, "stage_id": "s1", "decision": decision}


@contextmanager
def fail_point(client, name, mode, **data):
    client.admin.command("configureFailPoint", name, mode=mode, data=data)
    try:
        yield
    finally:
        client.admin.command("configureFailPoint", name, mode="off")


class World:
    def __init__(self, database, uri, init=True, **settings):
        self.database, self.uri = database, uri
        self.settings = {"lease_seconds": 4, "catch_up_seconds": 20, **settings}
        self.config = Config(**self.settings)
        self.parts = database, CATALOGUE, self.config
        self.studies, self.projects = database.studies, database.projects
        self.exits = ExitStack()
        shard_as_configured(database)
        self.admin = Admin(*self.parts)
        if init:
            self.admin.init()
        self.store = self.admin.store
        self.hook = Hook(*self.parts)
        self.reader = self.new_reader()

    def new_reader(self, **settings):
        config = Config(**{**self.settings, **settings})
        return self.exits.enter_context(Reader(self.database, CATALOGUE, config))

    def add_project(self, project_id="p1", studies=0, enable=True):
        """Members m1 (owner) to m4, stage s1, searches x1 and x2. Studies are `p1-0` and up."""
        members = [
            {"id": f"m{n}", "investigator_id": f"u{n}", "role": "reviewer" if n > 1 else "owner"}
            for n in range(1, 5)
        ]
        project = {
            "_id": project_id,
            "name": project_id,
            "members": members,
            "searches": [{"id": "x1", "name": "First"}, {"id": "x2", "name": "Second"}],
            "questions": [{"id": "q1", "version": 1, "text": "Species?"}],
            "stages": [{"id": "s1", "name": "Screening", "questions": ["q1"]}],
        }
        self.projects.insert_one(project)
        if studies:
            self.studies.insert_many(
                {"_id": f"{project_id}-{n}", "project_id": project_id, "search_id": "x1"}
                for n in range(studies)
            )
        if enable:
            self.admin.enable(project_id)
        return project

    def add_random_project(self, project_id, seed, studies, enable=True):
        rng = random.Random(seed)
        project = generate.random_project(rng, project_id)
        self.projects.insert_one(project)
        self.studies.insert_many(
            generate.random_study(rng, project, f"{project_id}-{n}") for n in range(studies)
        )
        if enable:
            self.admin.enable(project_id)
        return project

    def raw_vote(self, study_id, member="m1", decision="include", **options):
        update = {"$push": {"screenings": vote(member, decision)}}
        self.studies.update_one({"_id": study_id}, update, **options)

    def projector(self):
        """In a thread: `with world.projector():`."""
        return Projector(*self.parts).running()

    def environment(self):
        named = {f"TRUETALLY_{name.upper()}": str(it) for name, it in self.settings.items()}
        return {**named, "TRUETALLY_URI": self.uri}

    def spawn(self, *arguments, **options):
        """A real `truetally` process, killed at the end of the test."""
        command = [sys.executable, "-m", "truetally.cli", *map(str, arguments)]
        process = subprocess.Popen(command, env={**os.environ, **self.environment()}, **options)
        self.exits.callback(process.wait)
        self.exits.callback(process.kill)
        return process

    def cli(self, *arguments, **options):
        """Runs a command in this process. The result has exit_code, stdout and stderr."""
        return CliRunner().invoke(
            main,
            list(map(str, arguments)),
            env=self.environment(),
            catch_exceptions=False,
            **options,
        )

    def cli_json(self, *arguments, exit_code=0):
        result = self.cli(*arguments, "--json")
        assert result.exit_code == exit_code, result.output
        return orjson.loads(result.stdout)

    def position(self):
        return (
            (self.store.projector.find_one("position") or {})
            .get("times", {})
            .get(self.store.prefix)
        )

    def await_fold(self):
        """Waits for a running projector to fold the last relevant write."""
        self.projects.update_one({"_id": "marker"}, {"$inc": {"n": 1}}, upsert=True)
        with self.database.client.start_session() as session:
            self.projects.delete_one({"_id": "marker"}, session=session)
            written = session.operation_time
        eventually(lambda: (self.position() or Timestamp(0, 0)) >= written)

    def check(self, project_id="p1", selections=None, reader=None, **options):
        """Reads, and compares each block with the oracle's count at the bundle's own snapshot."""
        if selections is None:
            selections = oracle.all_selections(self.projects.find_one({"_id": project_id}))[:100]
        acknowledged = self.now()
        bundle = (reader or self.reader).query(project_id, selections, caller=SYSTEM, **options)
        assert bundle.as_of >= acknowledged
        self.compare(project_id, bundle)
        return bundle

    def stored(self, project_id="p1", selections=None, **options):
        bundle = self.check(project_id, selections, **options)
        assert (bundle.read_source, bundle.fallback_reason) == ("Materialized", None)
        return bundle

    def await_stored(self, project_id="p1", **options):
        """Every answer on the way is checked too."""
        return eventually(
            lambda: (it := self.check(project_id, **options)).read_source == "Materialized" and it
        )

    def now(self):
        reply = self.database.command(
            "find", "projects", limit=1, readConcern={"level": "majority"}
        )
        return f"{reply['operationTime'].time:010d}.{reply['operationTime'].inc:010d}"

    def compare(self, project_id, bundle):
        def at(collection, selector):
            return read_at(collection, selector, bundle.as_of)

        [project] = at(self.projects, {"_id": project_id})
        studies = at(self.studies, {"project_id": project_id})
        studies = [study for study in studies if study["project_id"] == project_id]
        [switches] = at(self.store.control, {"_id": "switches"})
        tracking = switches.get("values", {}).get("tracking", False)
        hidden = [
            it
            for state in at(self.store.tenants, {"_id": project_id})
            for it in state.get("hidden", [])
        ]
        for block in bundle.blocks:
            values = dict(block.values)
            if "unclassified" in values:
                values["unclassified"] = {"count": values["unclassified"]["count"]}
            selection = f"{block.metric}@{block.scope}"
            assert values == oracle.expected(project, studies, selection, tracking, hidden), (
                selection,
                bundle.fallback_reason,
            )


@pytest.fixture
def make_world(database, uri):
    with ExitStack() as exits:

        def make(**settings):
            world = World(database, uri, **settings)
            exits.enter_context(world.exits)
            return world

        yield make


@pytest.fixture
def world(make_world):
    return make_world()
