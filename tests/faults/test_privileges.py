"""Each kind of process under just its printed role, on a server with passwords and TLS."""

import uuid
from contextlib import ExitStack
from pathlib import Path

import orjson
import pytest
from pymongo import MongoClient
from pymongo.errors import OperationFailure

from tests.support.operations import crashed
from tests.support.secure import run_plan, secure_cluster, secure_server
from tests.support.world import SCREENING, World, eventually, vote
from truetally.core.errors import MissingPrivilege
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.mongo.driver import run_sync
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.review.operations import delete_question
from truetally.store import jobs, lease
from truetally.store.operations import open_fence, release_fence
from truetally.store.store import Store

SAMPLES = Path(__file__).parents[1] / "support" / "samples"
VOTE = {"$push": {"screenings": vote("m2", "include")}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with secure_server(tmp_path_factory.mktemp("keys")) as secure:
        yield secure


class Site:
    """A database that was set up by the printed commands alone."""

    def __init__(self, server, exits):
        self.server, self.exits, self.name = server, exits, f"site_{uuid.uuid4().hex[:8]}"
        self.root = exits.enter_context(MongoClient(server.uri("root")))
        self.plan = Admin(self.root[self.name], CATALOGUE).setup_plan()
        run_plan(self.root, self.plan)
        assert Admin(self.root[self.name], CATALOGUE).init() == []
        self.world = World(self.root[self.name], server.uri("root", self.name))
        exits.enter_context(self.world.exits)

    def user(self, *roles, without=None):
        """The URI of a new user. `without` is one (resource, action) to take from the role."""
        name, granted = uuid.uuid4().hex, [self.plan["roles"][role] for role in roles]
        if without:
            resource, action = without
            self.root.admin.command(
                "createRole", name, privileges=self.privileges(*roles), roles=[]
            )
            taken = [{"resource": resource, "actions": [action]}]
            self.root.admin.command("revokePrivilegesFromRole", name, privileges=taken)
            granted = [name]
        # The older mechanism, since the newer one is slow by design.
        options = {"pwd": self.server.password, "mechanisms": ["SCRAM-SHA-1"]}
        self.root.admin.command("createUser", name, roles=granted, **options)
        return self.server.uri(name, self.name)

    def parts(self, *roles, without=None):
        client = self.exits.enter_context(MongoClient(self.user(*roles, without=without)))
        return client[self.name], CATALOGUE, self.world.config

    def privileges(self, role):
        commands = (step["command"] for step in self.plan["commands"])
        name = self.plan["roles"][role]
        return next(it["privileges"] for it in commands if it.get("updateRole") == name)

    def each_privilege(self, role):
        return [
            (it["resource"], action) for it in self.privileges(role) for action in it["actions"]
        ]

    def cli(self, uri, *arguments, exit_code=0):
        return self.world.cli_json(*arguments, "--uri", uri, exit_code=exit_code)


@pytest.fixture
def site(server):
    with ExitStack() as exits:
        site = Site(server, exits)
        site.world.add_project(studies=3, enable=False)
        yield site


def test_hook_projector_and_reader_work_under_their_roles(site):
    world, projector = site.world, site.parts("projector")
    Admin(*projector).enable("p1")
    hook, reader = (
        Hook(*site.parts("writer")),
        site.exits.enter_context(Reader(*site.parts("reader"))),
    )
    with Projector(*projector).running() as daemon:
        hook.insert({"_id": "new", "project_id": "p1", "search_id": "x1"})
        hook.update("p1-0", VOTE, operation="once")
        assert hook.update("p1-0", VOTE, operation="once").replayed
        hook.delete("p1-1")
        world.raw_vote("p1-2")
        world.stored(reader=reader)
        world.check(reader=reader, live=True)
        requester = Store(*site.parts("reader", "requester"))
        job = run_sync(jobs.submit(requester, "audit", "p1")).id
        eventually(lambda: run_sync(jobs.find_job(requester, job)).state == "done")
        world.studies.drop()
        world.studies.insert_one({"_id": "reloaded", "project_id": "p1", "search_id": "x1"})
        world.await_stored(reader=reader)
        eventually(lambda: daemon.health.is_ready)


def test_fenced_operations_work_under_the_writer_role(site, tmp_path):
    world, writer = site.world, site.user("writer")
    world.admin.enable("p1")
    operations = Operations(*site.parts("writer"))
    imported = site.cli(writer, "import", "p1", SAMPLES / "ovid.ris")["search_id"]
    operations.bulk_update("p1", {}, VOTE)
    operations.bulk_delete("p1", {"_id": "p1-0"})
    site.cli(writer, "search", "delete", "p1", imported)
    site.cli(writer, "search", "restore", "p1", imported)
    world.stored()
    (tmp_path / "bad.csv").write_text("Title,Alice\nFirst,1\nSecond,Exluded\n")
    failed = site.cli(writer, "import", "new", tmp_path / "bad.csv", "--create", exit_code=1)
    assert failed["error"] == "UnreadableFile"
    question = delete_question(operations, "p1", "q1")
    assert question["finished_at"] and world.admin.status()["operations"] == []
    world.check()


def test_the_projector_role_rolls_back_an_abandoned_import_and_keeps_history(site):
    world, projector = site.world, site.parts("projector")
    Admin(*projector).enable("p1")
    operations = Operations(*site.parts("writer"))
    assert crashed(2, lambda: operations.import_documents("p1", "x9", [{"_id": "staged"}]))
    assert world.studies.find_one({"_id": "staged"})
    with Projector(*projector).running(), Reader(*site.parts("reader")) as reader:
        eventually(lambda: not world.admin.status()["operations"])
        assert world.studies.find_one({"_id": "staged"}) is None
        site.cli(site.user("projector"), "checkpoint", "p1")
        assert b"project-screening" in reader.export("p1", caller=SYSTEM, history=True)


def test_the_requester_role_can_fence_but_not_touch_documents_or_counts(site):
    site.world.admin.enable("p1")
    store = Store(*site.parts("reader", "requester"))
    fence = run_sync(open_fence(store, "p1"))["id"]
    assert site.world.check().fallback_reason == "FamilyFenced"
    assert run_sync(release_fence(store, "p1", fence))["finished_at"]
    for collection in (store.source, store.settings, store.rows, store.control):
        with pytest.raises(OperationFailure, match="not authorized"):
            collection.update_one({}, {"$set": {"a": 1}})


@pytest.mark.slow
def test_the_roles_serve_a_sharded_cluster(tmp_path):
    with secure_cluster(tmp_path) as cluster, ExitStack() as exits:
        site = Site(cluster, exits)
        world = site.world
        site.root.admin.command("shardCollection", f"{site.name}.studies", key={"_id": "hashed"})
        world.add_project(studies=20, enable=False)
        operator = site.user("projector")
        site.cli(operator, "enable", "p1")
        Hook(*site.parts("writer")).update("p1-0", VOTE)
        Operations(*site.parts("writer")).bulk_update("p1", {}, {"$set": {"title": "x"}})
        with Reader(*site.parts("reader")) as reader:
            world.await_stored(reader=reader)
            for move in (("set", world.now()), ("reset",)):
                world.raw_vote("p1-1", member=uuid.uuid4().hex)
                site.cli(operator, "token", *move, "--yes")
                world.await_stored(reader=reader)
        assert site.cli(operator, "doctor")["ok"]
        assert site.cli(operator, "token", "verify")["resumable"]
        assert site.cli(operator, "status")["lag_seconds"] > 0
        with Reader(*site.parts("reader", without=({"cluster": True}, "inprog"))) as blind:
            assert world.check(reader=blind).read_source == "AuthoritativeFallback"


def test_rollups_are_built_kept_and_read_under_their_roles(site):
    orders, pipeline = site.world.database.orders, [{"$group": {"_id": "$k", "n": {"$sum": 1}}}]
    orders.insert_many({"k": number % 2} for number in range(50))
    builder = site.parts("projector", "rollups")[0]
    Admin(builder).create_rollup("by-k", "orders", pipeline)
    with Projector(builder).running() as daemon, Reader(site.parts("reader")[0]) as reader:
        orders.insert_one({"k": 2})
        assert Admin(builder).audit_rollup("by-k")["outcome"] == "InParity"
        answer = reader.aggregate("orders", pipeline)
        assert (answer.read_source, len(answer), daemon.trouble) == ("Materialized", 3, None)
    assert site.cli(site.user("projector", "rollups"), "doctor")["ok"]
    checks = site.cli(site.user("projector"), "doctor", exit_code=1)["checks"]
    [remedy] = [it["remedy"] for it in checks if it["result"] == "finding"]
    assert site.plan["roles"]["rollups"] in remedy
    Admin(builder).drop_rollup("by-k")


def test_the_built_in_read_write_role_is_enough_for_a_trial(site):
    roles = [{"role": "readWrite", "db": site.name}]
    site.root.admin.command("createUser", site.name, pwd=site.server.password, roles=roles)
    uri = site.server.uri(site.name, site.name)
    for command in (("init",), ("enable", "p1"), ("doctor",)):
        site.cli(uri, *command)
    assert site.cli(uri, "query", "p1")["read_source"] == "Materialized"


def test_the_projector_role_upgrades_the_first_format(site):
    world, store = site.world, site.world.store
    world.admin.enable("p1")
    store.control.update_one({"_id": "format"}, {"$set": {"version": 1}})
    store.control.insert_one({"_id": "position", "time": world.position()})
    store.projector.drop()
    world.studies.drop_indexes()
    world.raw_vote("p1-0")
    with Projector(*site.parts("projector")).running(), Reader(*site.parts("reader")) as reader:
        world.await_stored(reader=reader)
    assert site.cli(site.user("projector"), "doctor")["ok"]


def test_a_standby_ends_the_transaction_that_its_leader_stalled_in(site):
    world, projector = site.world, site.parts("projector")
    Admin(*projector).enable("p1")
    store = Store(*projector)
    session = store.client.start_session()
    assert run_sync(lease.acquire(store, lease.Holder("stalled"), session))
    session.start_transaction()
    store.projector.update_one({"_id": "position"}, {"$inc": {"commits": 1}}, session=session)
    # Without the kill, the position would stay locked for longer than any test waits.
    site.root.admin.command("setParameter", transactionLifetimeLimitSeconds=3600)
    world.store.projector.update_one({"_id": "lease"}, {"$unset": {"expires_at": ""}})
    with Projector(*projector).running():
        world.raw_vote("p1-0")
        world.await_fold()
    with pytest.raises(OperationFailure):
        session.commit_transaction()
    world.stored()


def test_the_reader_role_can_write_nothing(site):
    database = site.parts("reader")[0]
    for name in [*database.list_collection_names(), "another"]:
        for write in (
            {"insert": name, "documents": [{}]},
            {"update": name, "updates": [{"q": {}, "u": {"$set": {"a": 1}}}]},
            {"delete": name, "deletes": [{"q": {}, "limit": 1}]},
            {"drop": name},
        ):
            with pytest.raises(OperationFailure) as refusal:
                database.command(write)
            assert refusal.value.code == 13


def test_a_reader_that_lacks_any_privilege_is_exact_or_says_so(site):
    world, outcomes = site.world, {}
    world.admin.enable("p1")
    for resource, action in site.each_privilege("reader"):
        with Reader(*site.parts("reader", without=(resource, action))) as reader:
            try:
                for _ in range(2):
                    world.raw_vote("p1-0", member=uuid.uuid4().hex)
                    outcome = world.check(selections=[SCREENING], reader=reader).read_source
            except MissingPrivilege:
                outcome = "refused"
        outcomes[resource.get("db"), action] = outcome
    assert outcomes[site.name, "find"] == "refused"
    assert outcomes[site.name, "changeStream"] == "AuthoritativeFallback"
    assert outcomes[None, "replSetGetConfig"] == "Materialized"


def test_a_privilege_revoked_from_a_running_reader_leaves_no_stale_answer(site):
    world = site.world
    world.admin.enable("p1")
    with Reader(*site.parts("reader")) as reader:
        world.stored(reader=reader)
        stream = [{"resource": {"db": site.name, "collection": ""}, "actions": ["changeStream"]}]
        site.root.admin.command(
            "revokePrivilegesFromRole", site.plan["roles"]["reader"], privileges=stream
        )
        world.raw_vote("p1-0")
        world.check(reader=reader)


def test_a_writer_that_may_not_keep_the_ledger_writes_nothing(site):
    ledger = {"db": site.name, "collection": site.world.store.ledger.name}
    hook = Hook(*site.parts("writer", without=(ledger, "insert")))
    with pytest.raises(MissingPrivilege, match="init --print"):
        hook.update("p1-0", VOTE)
    assert "screenings" not in site.world.studies.find_one({"_id": "p1-0"})


def test_the_operators_commands_work_under_the_projector_role(site):
    uri = site.user("projector")
    site.cli(uri, "enable", "p1")
    assert site.cli(uri, "status")["oplog_headroom_seconds"] > 0
    site.cli(uri, "token", "verify")
    site.cli(uri, "token", "set", site.world.now(), "--yes")
    assert site.cli(uri, "doctor")["ok"]
    site.world.stored()


def test_doctor_names_what_a_user_lacks(site):
    def privileges(uri, *arguments, exit_code):
        checks = site.cli(uri, "doctor", *arguments, exit_code=exit_code)["checks"]
        return next(it for it in checks if it["check"] == "privileges")

    reader = site.user("reader")
    assert privileges(reader, "--role", "reader", exit_code=0)["result"] == "ok"
    assert site.plan["roles"]["projector"] in privileges(reader, exit_code=1)["remedy"]
    blind = site.user("reader", without=({"db": site.name, "collection": ""}, "changeStream"))
    assert "changeStream on" in privileges(blind, "--role", "reader", exit_code=1)["detail"]
    assert privileges(site.user("writer"), "--role", "writer", exit_code=0)["result"] == "ok"
    hosted = site.user("reader", without=({"cluster": True}, "replSetGetConfig"))
    assert "do without" in privileges(hosted, "--role", "reader", exit_code=0)["detail"]
    assert privileges(site.world.uri, exit_code=0)["result"] == "ok"
    nobody = f"mongodb://{site.server.address}/{site.name}?{site.server.tls}"
    assert "No user" in privileges(nobody, exit_code=1)["detail"]
    assert site.cli(reader, "status")["oplog_headroom_seconds"] is None
    wrong = reader.replace(site.server.password, "not-the-password")
    error = site.cli(wrong, "status", exit_code=1)
    assert error["error"] == "MissingPrivilege" and b"not-the-password" not in orjson.dumps(error)


@pytest.mark.slow
def test_a_projector_that_lacks_any_privilege_leaves_no_stale_answer(site):
    world, refused = site.world, []
    world.admin.enable("p1")
    for resource, action in site.each_privilege("projector"):
        if action in ("createCollection", "createIndex", "collStats", "listIndexes"):
            continue
        world.raw_vote("p1-0", member=uuid.uuid4().hex)
        try:
            Admin(*site.parts("projector", without=(resource, action))).rebuild("p1")
        except MissingPrivilege:
            refused.append(action)
        world.check(selections=[SCREENING])
        world.store.projector.update_one({"_id": "lease"}, {"$unset": {"expires_at": ""}})
    assert "changeStream" in refused
    world.admin.rebuild("p1")
    world.stored()
