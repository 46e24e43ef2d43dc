"""Turns running servers into a replica set with a primary."""

from collections.abc import Sequence
from typing import Any

from pymongo import MongoClient
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError

from truetally.cli.local.process import ServerProcess, wait_until
from truetally.core.errors import LocalServerError

_NOT_YET_INITIALIZED = 94


def connect_directly(server: ServerProcess, **options: Any) -> MongoClient[dict[str, Any]]:
    return MongoClient(server.address, directConnection=True, **options)


def is_primary(server: ServerProcess) -> bool:
    with connect_directly(server, timeoutMS=1000) as client:
        try:
            return bool(client.admin.command("hello")["isWritablePrimary"])
        except PyMongoError as error:
            if error.timeout or isinstance(error, ConnectionFailure):
                return False
            raise


def form_replica_set(name: str, members: Sequence[ServerProcess], **config: Any) -> None:
    """Initiate the set, or tell it its members' new ports, and wait for a primary."""
    hosts = [member.address for member in members]
    wanted = {
        "_id": name,
        "members": [{"_id": index, "host": host} for index, host in enumerate(hosts)],
        **config,
    }
    advice = f"See its log, {members[0].log_path}."
    try:
        with connect_directly(members[0]) as client:
            stored = client.local["system.replset"].find_one()
            if stored is None:
                client.admin.command("replSetInitiate", wanted)
            elif [member["host"] for member in stored["members"]] != hosts:
                wait_until(lambda: _reconfigure(client, stored | wanted))
        elected = wait_until(lambda: any(map(is_primary, members)))
    except PyMongoError as error:
        raise LocalServerError(f"MongoDB cannot form a replica set: {error}. {advice}") from error
    if not elected:
        raise LocalServerError(f"MongoDB started but elected no primary. {advice}")


def _reconfigure(client: MongoClient[dict[str, Any]], config: dict[str, Any]) -> bool:
    try:
        client.admin.command("replSetReconfig", config, force=True)
    except OperationFailure as error:
        if error.code == _NOT_YET_INITIALIZED:  # it listens before it has loaded the old one
            return False
        raise
    return True
