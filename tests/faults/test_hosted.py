"""What Atlas documents that it refuses, and the clients that hosted set-ups tend to make."""

import shlex
import subprocess
import time
from contextlib import contextmanager

import pytest
from pymongo import MongoClient, monitoring
from pymongo.client_options import ClientOptions
from pymongo.server_api import ServerApi

from tests.support import servers
from tests.support.world import World, eventually, fail_point, vote
from truetally.core.errors import InvalidConfiguration
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE

ATLAS_ERROR = 8000
# Those that Truetally might send, of the commands that the Free and Flex tiers refuse or cut down.
REFUSED = ["replSetGetConfig", "replSetGetStatus", "killSessions", "getParameter", "serverStatus"]


def refusing(world, commands, **data):
    client = world.database.client
    options = {"failCommands": commands, "errorCode": ATLAS_ERROR, **data}
    return fail_point(client, "failCommand", "alwaysOn", **options)


def checks(world, *arguments, exit_code=0):
    found = world.cli_json("doctor", *arguments, exit_code=exit_code)["checks"]
    return {it["check"]: it for it in found}


def test_queries_and_the_projector_work_under_the_free_tiers_refusals(world):
    with refusing(world, REFUSED):
        world.add_project(studies=3)
        with world.projector() as projector:
            world.raw_vote("p1-0")
            world.await_fold()
            world.stored(reader=world.new_reader())
            world.check(live=True)
            assert projector.health.problem is None
            assert world.cli_json("status")["problems"] == []
    world.stored(reader=world.new_reader())


def test_doctor_names_each_refusal_and_what_it_costs(world):
    with refusing(world, REFUSED):
        found = checks(world)
    unknown = {name for name, it in found.items() if it["result"] == "unknown"}
    assert unknown == {"cluster id", "oplog window", "snapshot window"}
    assert all("Atlas" in found[name]["remedy"] for name in unknown)


def test_doctor_finds_a_refusal_that_stops_the_counting(world):
    world.add_project(studies=1)
    stream = f"{world.database.name}.$cmd.aggregate"
    for namespace, check in ((stream, "change stream"), (world.studies.full_name, "snapshots")):
        with refusing(world, ["aggregate"], namespace=namespace):
            found = checks(world, exit_code=1)[check]
        assert found["result"] == "finding" and "--atlas" in found["remedy"]


def test_the_atlas_script_makes_each_role_through_the_atlas_cli(world):
    uri = servers.with_database(world.uri, "o'b;`é")
    plan = world.cli_json("init", "--print", "--atlas", "--uri", uri)
    script = world.cli("init", "--print", "--atlas", "--uri", uri).stdout
    recorded = f'atlas() {{ printf "%s\\n" atlas "$@"; }}\n{script}'
    ran = subprocess.run(["sh"], input=recorded, capture_output=True, text=True, check=True).stdout
    assert ran.split() == [word for command in plan["commands"] for word in command]
    assert all(shlex.quote(name) == name for name in plan["roles"].values())
    reader = plan["commands"][list(plan["roles"]).index("reader")]
    assert set(reader[-1].split(",")) == {
        *(f"{it}@o'b;`é" for it in ("FIND", "CHANGE_STREAM", "LIST_COLLECTIONS", "LIST_INDEXES")),
        *("REPL_SET_GET_CONFIG", "IN_PROG"),
    }


class Counter(monitoring.CommandListener):
    def __init__(self):
        self.names = []

    def started(self, event):
        self.names.append(event.command_name)

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass


def test_an_idle_leader_and_standby_send_under_five_commands_a_second(world):
    world.add_project(studies=3)
    sent = Counter()
    with MongoClient(world.uri, event_listeners=[sent]) as client:
        pair = [Projector(client.get_default_database(), CATALOGUE) for _ in range(2)]
        with pair[0].running(), pair[1].running():
            world.await_fold()
            # The leader polls less often the longer it has been quiet.
            time.sleep(5)
            started, before = time.monotonic(), len(sent.names)
            time.sleep(10)
            idle, seconds = sent.names[before:], time.monotonic() - started
            assert sorted(it.health.is_leader for it in pair) == [False, True]
    assert 0 < len(idle) < 5 * seconds, idle


@contextmanager
def parts_with(world, **options):
    with MongoClient(world.uri, **options) as client:
        yield client.get_default_database(), *world.parts[1:]


def test_a_strict_stable_api_client_is_told_what_to_change(world):
    world.add_project(studies=1)
    with (
        parts_with(world, server_api=ServerApi("1", strict=True)) as parts,
        Reader(*parts) as reader,
    ):
        admin = Admin(*parts)
        for action in (
            lambda: reader.query("p1", caller=SYSTEM),
            lambda: Projector(*parts),
            lambda: admin.audit("p1"),
            admin.status,
        ):
            with pytest.raises(InvalidConfiguration, match="without `strict`"):
                action()
        assert "without `strict`" in admin.doctor()[-1]["remedy"]
        Hook(*parts).update("p1-0", {"$push": {"screenings": vote("m1", "include")}})
        world.check(reader=reader, live=True)
    with parts_with(world, server_api=ServerApi("1")) as parts, Reader(*parts) as reader:
        world.stored(reader=reader)


@pytest.mark.parametrize("kind", [Admin, Hook, Projector, Reader])
def test_an_encrypting_client_is_refused(world, monkeypatch, kind):
    # A real one needs libmongocrypt. This is where PyMongo keeps its settings.
    monkeypatch.setattr(ClientOptions, "auto_encryption_opts", object())
    with pytest.raises(InvalidConfiguration, match="auto_encryption_opts"):
        kind(*world.parts)


def test_status_and_doctor_ask_the_primary_whatever_the_uri_prefers(world):
    world.add_project(studies=1)
    uri = f"{world.uri}{'&' if '?' in world.uri else '?'}readPreference=secondary"
    assert world.cli_json("status", "--uri", uri)["oplog_headroom_seconds"] > 0
    assert checks(world, "--uri", uri)["oplog window"]["result"] == "ok"


def test_doctor_counts_the_members_that_cannot_be_elected():
    with (
        servers.single_member() as first,
        servers.server("--replSet", servers.SET_NAME) as second,
        MongoClient(first.uri) as client,
    ):
        second.start()
        config = client.admin.command("replSetGetConfig")["config"]
        passive = {"_id": 9, "host": second.address, "priority": 0, "votes": 0}
        members = [*config["members"], passive]
        later = {**config, "version": config["version"] + 1, "members": members}
        client.admin.command("replSetReconfig", later)
        eventually(lambda: client.admin.command("hello").get("passives"))
        world = World(client.shop, servers.with_database(first.uri, "shop"))
        with world.exits:
            assert "2 member(s)" in checks(world)["topology"]["detail"]
