"""Throwaway MongoDB deployments, each in a temporary folder, with fail points enabled.

    with three_members(parameters={"minSnapshotHistoryWindowInSeconds": 5}) as deployment:
        client = MongoClient(deployment.uri)
        deployment.primary().kill()

A member is a `ServerProcess`: start, stop, kill, pause, resume, restart.
TRUETALLY_TEST_MONGODB chooses the version: 7.0, 8.0 (the default) or newest.
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from bson import Int64
from pymongo import MongoClient
from pymongo.errors import ConnectionFailure

from truetally.cli.local import DEFAULT_VERSION, install_mongodb
from truetally.cli.local.process import ServerProcess, free_port, wait_until
from truetally.cli.local.replica_set import form_replica_set, is_primary

VERSION = os.environ.get("TRUETALLY_TEST_MONGODB", DEFAULT_VERSION)
SET_NAME = "test"
COMMON_PARAMETERS = {"enableTestCommands": 1, "diagnosticDataCollectionEnabled": "false"}
# Without these a clean shutdown lingers for 15 seconds.
MONGOD_PARAMETERS = {"shutdownTimeoutMillisForSignaledShutdown": 100}
MONGOS_PARAMETERS = {"mongosShutdownTimeoutMillisForSignaledShutdown": 100}


@dataclass
class Deployment:
    uri: str  # names no database: see `with_database`
    members: list[ServerProcess]  # in a sharded cluster, the router
    shards: dict[str, ServerProcess] = field(default_factory=dict)  # the first member of each
    config_server: ServerProcess | None = None
    shard_sets: dict[str, Deployment] = field(default_factory=dict)

    def primary(self):
        """Wait for a member that takes writes."""
        found = []

        def look():
            found.extend(each for each in self.members if each.running and is_primary(each))
            return bool(found)

        assert wait_until(look), "no member became primary"
        return found[0]


def with_database(uri, name):
    """The same deployment and options, naming another database."""
    parts = urlsplit(uri)
    options = [parts.query] if parts.query else []
    if parts.username and "authsource=" not in parts.query.lower():
        # The path is also where credentials are looked up.
        options.append(f"authSource={parts.path.strip('/') or 'admin'}")
    return parts._replace(path=f"/{name}", query="&".join(options)).geturl()


@cache
def programs():
    return install_mongodb(VERSION)


@contextmanager
def server(*arguments, parameters=None, program="mongod"):
    """One process, not yet started, which is killed and erased afterwards."""
    is_router = program == "mongos"
    settings = COMMON_PARAMETERS | (MONGOS_PARAMETERS if is_router else MONGOD_PARAMETERS)
    arguments = [*arguments]
    if not is_router and "--wiredTigerCacheSizeGB" not in arguments:
        arguments += ["--wiredTigerCacheSizeGB", "0.25"]
    if not is_router and "--oplogSize" not in arguments:
        arguments += ["--oplogSize", "990"]
    for name, value in (settings | (parameters or {})).items():
        text = str(value).lower() if isinstance(value, bool) else value
        arguments += ["--setParameter", f"{name}={text}"]
    with tempfile.TemporaryDirectory(prefix="truetally-test-") as folder:
        process = ServerProcess(Path(folder), free_port(), arguments, program=programs() / program)
        try:
            yield process
        finally:
            process.kill()


def in_parallel(action, items):
    with ThreadPoolExecutor() as threads:
        list(threads.map(action, items))


@contextmanager
def standalone(*arguments, parameters=None):
    with server(*arguments, parameters=parameters) as process:
        process.start()
        yield Deployment(f"mongodb://{process.address}/", [process])


@contextmanager
def replica_set(size, *arguments, parameters=None, name=SET_NAME, **config):
    with ExitStack() as stack:
        members = [
            stack.enter_context(server("--replSet", name, *arguments, parameters=parameters))
            for _ in range(size)
        ]
        in_parallel(ServerProcess.start, members)
        form_replica_set(name, members, **config)
        hosts = ",".join(member.address for member in members)
        yield Deployment(f"mongodb://{hosts}/?replicaSet={name}", members)


def single_member(*arguments, parameters=None, name=SET_NAME):
    return replica_set(1, *arguments, parameters=parameters, name=name)


@contextmanager
def three_members(*arguments, parameters=None, name=SET_NAME, election_timeout_ms=2000):
    settings = {"electionTimeoutMillis": election_timeout_ms, "heartbeatIntervalMillis": 500}
    with (
        replica_set(3, *arguments, parameters=parameters, name=name, settings=settings) as started,
        MongoClient(started.uri) as client,
    ):
        # New members get their vote only after they have caught up.
        assert wait_until(lambda: voters(client) == 3), "the secondaries never joined"
        yield started


def voters(client):
    return client.admin.command("replSetGetStatus")["votingMembersCount"]


@contextmanager
def sharded_cluster(
    *arguments, parameters=None, router_arguments=(), router_parameters=None, replicated=()
):
    """A config server, the shards `shard0` and `shard1`, and a router.

    Those named in `replicated`, "config" too, have three members, and the others one.
    """
    # With one member each, every default read would wait for the next periodic journal flush.
    parameters = {"journalCommitInterval": 5, **(parameters or {})}
    roles = {"config": "--configsvr", "shard0": "--shardsvr", "shard1": "--shardsvr"}
    with ExitStack() as stack:
        sets = {}

        def start(name):
            kind = three_members if name in replicated else single_member
            starting = kind(roles[name], *arguments, parameters=parameters, name=name)
            sets[name] = stack.enter_context(starting)

        in_parallel(start, roles)
        config_server = sets.pop("config").members[0]
        sets = dict(sorted(sets.items()))
        routing = ["--configdb", f"config/{config_server.address}", *router_arguments]
        router = stack.enter_context(
            server(*routing, parameters=router_parameters, program="mongos")
        )
        router.start()
        uri = f"mongodb://{router.address}/"
        shards = {name: it.members[0] for name, it in sets.items()}
        with MongoClient(uri) as client:
            for name, shard in shards.items():
                client.admin.command("addShard", f"{name}/{shard.address}", name=name)
        yield Deployment(uri, [router], shards, config_server, sets)


@contextmanager
def restored_afterwards(deployment):
    """Copies a replica set's data files as a disk snapshot would. The block's writes are undone."""
    members = deployment.members
    for member in members:
        member.pause()
    for member in members:
        _copy_data(member)
    for member in members:
        member.resume()
    try:
        yield
    finally:
        in_parallel(ServerProcess.kill, members)
        for member in members:
            shutil.rmtree(member.folder / "data")
            (member.folder / "backup").rename(member.folder / "data")
        in_parallel(ServerProcess.start, members)
        deployment.primary()


def _copy_data(member):
    process = psutil.Process(int((member.folder / "server.pid").read_text()))
    assert wait_until(lambda: process.status() == psutil.STATUS_STOPPED), "the member runs on"
    # The journal's spare files are large and empty.
    spare = shutil.ignore_patterns("WiredTigerPreplog.*", "WiredTigerTmplog.*")
    shutil.copytree(member.folder / "data", member.folder / "backup", ignore=spare)


def change_cursors(database):
    """The server's account of each cursor on the database's changes, idle or at work."""
    listing = [
        {"$currentOp": {"idleCursors": True, "localOps": True}},
        {
            "$match": {
                "cursor.originatingCommand.$db": database.name,
                "cursor.originatingCommand.pipeline.0.$changeStream": {"$exists": True},
            }
        },
    ]
    return database.client.admin.aggregate(listing).to_list()


def kill_change_cursors(database):
    """Returns how many there were. PyMongo's own change stream would resume without a word."""
    cursors = change_cursors(database)
    for it in cursors:
        collection = it["ns"].partition(".")[2]
        database.command("killCursors", collection, cursors=[Int64(it["cursor"]["cursorId"])])
    return len(cursors)


def drop_database(database):
    """A killed projector's open transaction would hold the drop up for a minute."""
    lease = database["truetally.projector"].find_one("lease") or {}
    if lease.get("sessions"):
        database.client.admin.command("killSessions", lease["sessions"])
    database.client.drop_database(database)


@contextmanager
def in_docker():
    """A replica set of one member from the official image."""
    from testcontainers.core.container import DockerContainer

    container = DockerContainer(f"mongo:{'latest' if VERSION == 'newest' else VERSION}")
    container.with_command(f"--replSet {SET_NAME} --setParameter enableTestCommands=1")
    # `with_bind_ports` takes no address, and would open the server to the whole network.
    container.ports["27017"] = ("127.0.0.1", free_port())
    with container:
        uri = f"mongodb://127.0.0.1:{container.get_exposed_port(27017)}/?directConnection=true"
        with MongoClient(uri) as client:
            assert wait_until(lambda: bool(hello(client))), "the container never answered"
            members = [{"_id": 0, "host": "127.0.0.1:27017"}]
            client.admin.command("replSetInitiate", {"_id": SET_NAME, "members": members})
            assert wait_until(lambda: hello(client).get("isWritablePrimary")), "no primary"
        yield Deployment(uri, [])


def hello(client):
    try:
        return client.admin.command("hello")
    except ConnectionFailure:
        return {}
