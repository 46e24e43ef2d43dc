"""Random histories of writes and accidents, with each read compared with a brute-force count."""

import itertools
import random
import uuid

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pymongo import MongoClient

from tests.support import generate, oracle, servers
from tests.support.accidents import Cancelled, Interrupted, forked, interrupted_at
from tests.support.bakery import EDITIONS, Bakery, catalogue_options
from tests.support.world import World, eventually, fail_point
from truetally.core.errors import DocumentNotFound, InvalidCommand
from truetally.mongo.driver import run_sync
from truetally.reader import SYSTEM
from truetally.store import lease

PROJECTS = ("p1", "p2")
seeds = st.integers(0, 2**32).map(random.Random)


class Machine(RuleBasedStateMachine):
    """The review catalogue and the bakery's share a database and a projector."""

    def __init__(self, client, deployment, accidents, sources):
        super().__init__()
        name = f"test_{uuid.uuid4().hex[:16]}"
        place = client[name], servers.with_database(deployment.uri, name)
        self.world, self.bakery = (
            World(*place, lease_seconds=1.5),
            Bakery(*place, lease_seconds=1.5),
        )
        self.world.exits.enter_context(self.bakery.exits)
        self.bakery_readers = {self.bakery.edition: self.bakery.reader}
        self.deployment, self.accidents, self.sources = deployment, accidents, sources
        self.process = None
        self.rng = random.Random(0)

    def teardown(self):
        self.world.exits.close()
        servers.drop_database(self.world.database)

    def project(self, rng):
        return self.world.projects.find_one({"_id": rng.choice(PROJECTS)})

    def study_id(self, rng):
        return f"{rng.choice(PROJECTS)}-{rng.randrange(10)}"

    def raw_write(self, rng, session=None):
        studies, project, key = self.world.studies, self.project(rng), self.study_id(rng)
        kind = rng.choice(["update"] * 4 + ["replace", "replace", "delete", "many", "move"])
        if kind == "update":
            studies.update_one({"_id": key}, generate.random_update(rng, project), session=session)
        elif kind == "replace":
            study = generate.random_study(rng, project, key, nulls=False)
            studies.replace_one({"_id": key}, study, upsert=True, session=session)
        elif kind == "delete":
            studies.delete_one({"_id": key}, session=session)
        elif kind == "many":
            update = generate.random_update(rng, project)
            studies.update_many({"project_id": project["_id"]}, update, session=session)
        else:
            move = {"$set": {"project_id": project["_id"]}}
            studies.update_one({"_id": key}, move, session=session)

    @initialize(rng=seeds)
    def start(self, rng):
        self.rng = rng
        for name in PROJECTS:
            project = generate.random_project(rng, name)
            self.world.projects.insert_one(project)
            self.world.studies.insert_many(
                generate.random_study(rng, project, f"{name}-{n}", nulls=False) for n in range(8)
            )
            self.world.admin.enable(name)
        self.bakery.open()

    @rule(rng=seeds)
    def write_raw(self, rng):
        self.raw_write(rng)
        self.bakery.churn()

    @rule(rng=seeds)
    def write_through_the_hook(self, rng):
        hook, project, key = self.world.hook, self.project(rng), self.study_id(rng)
        study = generate.random_study(rng, project, key, nulls=False)
        writes = [
            lambda: hook.update(key, generate.random_update(rng, project)),
            lambda: hook.update(key, {"$set": {"project_id": project["_id"]}}),
            lambda: hook.replace(key, study),
            lambda: hook.delete(key),
        ]
        try:
            rng.choice(writes)()
        except DocumentNotFound:
            hook.insert({**study, "search_id": "x1"})
        except InvalidCommand as refusal:
            assert "has been deleted" in str(refusal)

    @rule(rng=seeds, commit=st.booleans())
    def write_in_a_transaction(self, rng, commit):
        with self.world.database.client.start_session() as session:
            session.start_transaction()
            for _ in range(4):
                self.raw_write(rng, session)
            study = generate.random_study(rng, self.project(rng), uuid.uuid4().hex, nulls=False)
            self.world.hook.insert({**study, "search_id": "x1"}, session=session)
            self.world.check("p1")
            session.commit_transaction() if commit else session.abort_transaction()

    @rule(rng=seeds)
    def write_a_malformed_study_and_remove_it(self, rng):
        project = self.project(rng)
        self.world.studies.insert_one(generate.random_study(rng, project, "odd", malformed=True))
        self.world.check(project["_id"])
        self.world.studies.delete_one({"_id": "odd"})

    @rule(rng=seeds)
    def change_the_settings(self, rng):
        name = rng.choice(PROJECTS)
        self.world.projects.replace_one({"_id": name}, generate.random_project(rng, name))

    @rule(on=st.booleans())
    def switch_tracking(self, on):
        self.world.admin.set_switch("tracking", on)

    @rule(name=st.sampled_from(PROJECTS), afresh=st.booleans())
    def rebuild(self, name, afresh):
        if afresh:
            self.world.admin.disable(name)
            self.raw_write(self.rng)
            self.world.admin.enable(name)
        families = self.world.admin.rebuild(name)["families"]
        assert {report["result"] for report in families.values()} == {"Rebuilt"}

    @precondition(lambda self: self.process is None)
    @rule()
    def start_the_projector(self):
        self.process = self.world.spawn("run", *catalogue_options(self.bakery.edition))
        mine = f":{self.process.pid}:"
        eventually(lambda: mine in (run_sync(lease.current_holder(self.world.store)) or ""))

    @precondition(lambda self: self.process is not None)
    @rule(rng=seeds)
    def kill_the_projector(self, rng):
        self.raw_write(rng)
        self.process.kill()
        self.process = None

    @rule()
    def replace_the_reader(self):
        self.world.reader.close()
        self.world.reader = self.world.new_reader()

    @rule(rng=seeds)
    def have_accidents(self, rng):
        """They take turns, so that a short run has every kind."""
        for accident in itertools.islice(self.accidents, 2):
            accident(self, rng)
            self.sources.append(accident)
            self.every_answer_is_exact()

    def write_and_read(self, rng):
        self.write_raw(rng)
        self.every_answer_is_exact()

    def fork(self, rng):
        with forked(lambda: self.write_and_read(random.Random(rng.random()))):
            self.write_and_read(rng)

    def interrupt(self, rng, work):
        """Tries ever earlier points, until one comes before the work's end."""
        for limit in (50_000, 10_000, 2_000, 400, 80, 10):
            self.write_raw(rng)
            with interrupted_at(rng.randrange(limit), rng.choice([Interrupted, Cancelled])) as hit:
                work()
            if hit:
                return
        pytest.fail("nothing was interrupted")

    def interrupt_a_read(self, rng):
        name, live = rng.choice(PROJECTS), rng.random() < 0.2
        self.interrupt(rng, lambda: self.world.reader.query(name, caller=SYSTEM, live=live))

    def interrupt_a_hooked_write(self, rng):
        self.interrupt(rng, lambda: self.write_through_the_hook(rng))

    def kill_the_cursors(self, rng):
        self.write_raw(rng)
        assert servers.kill_change_cursors(self.world.database)

    def close_connections(self, rng):
        lost = {"failCommands": ["getMore"], "closeConnection": True}
        with fail_point(self.world.database.client, "failCommand", {"times": 2}, **lost):
            self.write_and_read(rng)

    def restore_a_backup(self, rng):
        with servers.restored_afterwards(self.deployment):
            self.bakery.add()
            self.write_and_read(rng)

    def redeploy(self, rng):
        """The application goes first, and the last edition's reader stays."""
        [edition] = EDITIONS.keys() - {self.bakery.edition}
        self.bakery.deploy(edition)
        self.bakery_readers.setdefault(edition, self.bakery.reader)
        self.write_and_read(rng)
        if self.process:
            self.kill_the_projector(rng)
            self.start_the_projector()
        else:
            self.bakery.admin.enable("a")
        self.bakery.await_stored()

    @invariant()
    def every_answer_is_exact(self):
        for name in PROJECTS:
            selections = oracle.all_selections(self.world.projects.find_one({"_id": name}))
            chosen = self.rng.sample(selections, min(len(selections), 40))
            bundle = self.world.check(name, chosen, live=self.rng.random() < 0.1)
            self.sources.append(bundle.fallback_reason)
            self.sources.extend(block.metric for block in bundle.blocks)
        for edition, reader in self.bakery_readers.items():
            self.bakery.check(reader, edition=edition)


ANYWHERE = [
    Machine.fork,
    Machine.interrupt_a_read,
    Machine.interrupt_a_hooked_write,
    Machine.kill_the_cursors,
    Machine.redeploy,
]
ON_ITS_OWN_SERVER = [Machine.close_connections, Machine.restore_a_backup, *ANYWHERE]


def run(client, deployment, accidents, examples):
    seen, turns = [], itertools.cycle(accidents)
    run_state_machine_as_test(
        lambda: Machine(client, deployment, turns, seen),
        settings=settings(max_examples=examples, stateful_step_count=40, phases=[Phase.generate]),
    )
    assert set(accidents) <= set(seen)
    assert len({it for it in seen if isinstance(it, str) and it.islower()}) == 10
    assert seen.count(None) > 5 * seen.count("LiveRequested") > 0


def test_every_read_equals_a_brute_force_count_at_its_snapshot(client, server_uri):
    run(client, servers.Deployment(server_uri, []), ANYWHERE, examples=5)


@pytest.mark.slow
def test_every_read_is_exact_through_restores_and_lost_connections_too():
    with servers.single_member() as deployment, MongoClient(deployment.uri) as client:
        run(client, deployment, ON_ITS_OWN_SERVER, examples=12)
