"""Turns running servers into a replica set with a primary."""

from collections.abc import Sequence
from typing import Any

from pymongo import MongoClient
from pymongo.errors import (
    ConnectionFailure,
    OperationFailure,
    PyMongoError,
    ServerSelectionTimeoutError,
)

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
    wanted = {
        "_id": name,
        "members": [{"_id": index, "host": each.address} for index, each in enumerate(members)],
        **config,
    }
    advice = f"See its log, {members[0].log_path}."
    try:
        with connect_directly(members[0]) as client:
            configured = wait_until(lambda: _configure(client, wanted))
        elected = configured and wait_until(lambda: any(map(is_primary, members)))
    except PyMongoError as error:
        raise LocalServerError(f"MongoDB cannot form a replica set: {error}. {advice}") from error
    if not elected:
        raise LocalServerError(f"MongoDB started but elected no primary. {advice}")


def _configure(client: MongoClient[dict[str, Any]], wanted: dict[str, Any]) -> bool:
    """False when it is too early to tell."""
    try:
        stored = client.local["system.replset"].find_one()
        if stored is None:
            client.admin.command("replSetInitiate", wanted)
        elif _hosts(stored) != _hosts(wanted):
            client.admin.command("replSetReconfig", stored | wanted, force=True)
    except ServerSelectionTimeoutError:
        raise
    except ConnectionFailure:  # on finding itself outside the stored set, it drops connections
        return False
    except OperationFailure as error:
        if error.code == _NOT_YET_INITIALIZED:  # it listens before it has loaded the stored set
            return False
        raise
    return True


def _hosts(config: dict[str, Any]) -> list[str]:
    return [member["host"] for member in config["members"]]
