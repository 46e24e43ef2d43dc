"""Ways to stop the product at an exact step, and to see what it sent."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from prometheus_client import REGISTRY
from pymongo import MongoClient, monitoring
from pymongo.errors import OperationFailure

from tests.support import servers
from tests.support.world import World, eventually, read_at, vote
from truetally.core.errors import TruetallyError
from truetally.mongo.driver import run_sync
from truetally.projector.leader import Leader
from truetally.review import CATALOGUE
from truetally.store import lease

# The application name of every `truetally` process.
PROCESS = "truetally"
TAPPED = "tapped"
# The server has committed, and the caller cannot know.
UNCONFIRMED = {"writeConcernError": {"code": 64, "errmsg": "late", "errInfo": {"wtimeout": True}}}


class Tap(monitoring.CommandListener):
    """A client of its own, whose commands are recorded and can be preceded by an action."""

    def __init__(self, world):
        self.commands, self.error_codes, self._traps = [], [], []
        client = MongoClient(world.uri, appname=TAPPED, event_listeners=[self])
        self.parts = world.exits.enter_context(client).get_default_database(), *world.parts[1:]

    def before(self, name, collection, action):
        """Runs `action` once, in the sender's thread. The event is set if it succeeds."""
        has_run = threading.Event()
        self._traps.append((name, collection.name, action, has_run))
        return has_run

    def count(self, name, collection=None):
        return sum(
            sent == name and (collection is None or target == collection.name)
            for sent, target in list(self.commands)
        )

    def started(self, event):
        sent = event.command_name, event.command[event.command_name]
        self.commands.append(sent)
        for trap in [it for it in self._traps if it[:2] == sent][:1]:
            self._traps.remove(trap)
            trap[2]()
            trap[3].set()

    def succeeded(self, event):
        pass

    def failed(self, event):
        self.error_codes.append(event.failure.get("code"))


@contextmanager
def failing(world, app, commands, mode="alwaysOn", on=None, **data):
    """Fails or blocks one application's commands. Yields a function that awaits the first hit."""
    admin = world.database.client.admin
    data = {"failCommands": commands, "appName": app, **data}
    if on is not None:
        data["namespace"] = on.full_name
    hits = admin.command("configureFailPoint", "failCommand", mode=mode, data=data)["count"]
    try:
        yield lambda: admin.command(
            "waitForFailPoint", "failCommand", timesEntered=hits + 1, maxTimeMS=60_000
        )
    finally:
        admin.command("configureFailPoint", "failCommand", mode="off")


def blocked(seconds):
    return {"blockConnection": True, "blockTimeMS": int(seconds * 1000)}


@contextmanager
def server_parameter(client, name, value):
    was = client.admin.command("setParameter", **{name: value})["was"]
    try:
        yield
    finally:
        client.admin.command("setParameter", **{name: was})


@contextmanager
def own_world(*arguments, parameters=None, **settings):
    """A world on a server that the test may stop, as `world.server`."""
    with servers.single_member(*arguments, parameters=parameters) as deployment:
        uri = servers.with_database(deployment.uri, "faults")
        with MongoClient(uri) as client:
            world = World(client.faults, uri, **settings)
            world.server = deployment.members[0]
            with world.exits:
                yield world


@contextmanager
def term(store):
    """The lease with no daemon, so nothing is folded unless the test does it."""
    leader = eventually(lambda: Leader.elect(store, "test"))
    try:
        yield leader
    finally:
        leader.resign()


def holder(world):
    return run_sync(lease.current_holder(world.store)) or ""


def await_leader(world, process):
    eventually(lambda: f":{process.pid}:" in holder(world))
    return process


def eras(world):
    """They change exactly when a family is made Stale for every project."""
    return world.store.control.find_one({"_id": "build"})["eras"]


def cause(world):
    return world.store.control.find_one({"_id": "build"})["cause"]


def states(world, project_id="p1"):
    """Each family's control record, which every reconcile changes."""
    return world.store.tenants.find_one({"_id": project_id})["families"]


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"truetally_{name}", labels) or 0


def assert_in_parity(world, project_id="p1"):
    reports = world.admin.audit(project_id)["families"]
    assert {name: it["result"] for name, it in reports.items()} == dict.fromkeys(
        CATALOGUE.definitions, "InParity"
    )
    world.await_stored(project_id)


def await_recovery(world, project_id="p1", **options):
    """Every answer on the way is exact or a typed error."""

    def is_stored():
        try:
            return world.check(project_id, **options).read_source == "Materialized"
        except TruetallyError:
            return False

    eventually(is_stored)


@contextmanager
def meanwhile(action, pause=0.005):
    """Calls `action(0)`, `action(1)` and so on in a thread. Its failure fails the test."""
    stop = threading.Event()

    def repeat():
        for number in itertools.count():
            action(number)
            if stop.wait(pause):
                return

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        running.result()


def voting(world, studies=3, project_id="p1"):
    def revote(number):
        votes = [vote(f"m{n + 1}", "include") for n in range(number % 4)]
        key = f"{project_id}-{number % studies}"
        world.studies.update_one({"_id": key}, {"$set": {"screenings": votes}})

    return meanwhile(revote)


def in_transaction(world, work):
    """Returns the commit's cluster time."""
    with world.database.client.start_session() as session:
        session.with_transaction(work)
        return session.operation_time


def set_images(world, enabled):
    world.database.command("collMod", "studies", changeStreamPreAndPostImages={"enabled": enabled})


def lose_snapshots(world):
    """Lets the server forget every snapshot so far, as it does after five minutes."""
    client, now = world.database.client, world.now()

    def is_lost():
        world.database.unwatched.insert_one({})
        try:
            read_at(world.database.unwatched, {"_id": None}, now)
        except OperationFailure as error:
            return error.code == 239
        return False

    with server_parameter(client, "minSnapshotHistoryWindowInSeconds", 0):
        eventually(is_lost)
