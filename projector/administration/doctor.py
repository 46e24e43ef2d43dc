"""Checks of the server and the set-up. Each finding comes with its remedy."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from pymongo.errors import OperationFailure

from truetally.core.errors import TruetallyError
from truetally.hook.operations.runner import Runner
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import NEEDS_REPLICA_SET, explain, is_denied
from truetally.mongo.queries import Document
from truetally.projector.administration import roles
from truetally.projector.administration.script import mongosh_line
from truetally.projector.administration.server import (
    has_images,
    if_permitted,
    read_oplog,
)
from truetally.store import control, schema
from truetally.store.store import Store

_HOUR = 3_600
_MIN_SNAPSHOT_SECONDS = 60
_DEFAULT_SNAPSHOT_SECONDS = 300
_LISTED = 6
_ASK_AN_ADMINISTRATOR = "Run doctor as a user with clusterMonitor, against each shard if sharded."
_INIT = "Run `truetally init` as an administrator."


class Verdict(NamedTuple):
    result: Literal["ok", "finding", "unknown"]
    detail: str
    remedy: str | None = None


class Check(NamedTuple):
    check: str
    result: str
    detail: str
    remedy: str | None


def examine(store: Store, role: str) -> Iterator[Check]:
    hello = store.database.command("hello")
    checks: dict[str, Callable[[], Verdict]] = {
        "topology": lambda: _topology(hello),
        "version": lambda: _version(store, hello),
        "privileges": lambda: _privileges(store, role),
        "set-up": lambda: _stamp(store),
        "indexes": lambda: _indexes(store),
        "oplog window": lambda: _oplog_window(store),
        "snapshot window": lambda: _snapshot_window(store),
        "pre-images": lambda: _images(store),
        "documents": lambda: _documents(store),
    }
    for name, check in checks.items():
        try:
            verdict = check()
        except TruetallyError as error:
            verdict = Verdict("finding", *str(error).split(". ", 1))
        except OperationFailure as error:
            if not is_denied(error):
                raise
            verdict = Verdict("unknown", "This user may not ask", str(explain(error)))
        yield Check(name, *verdict)
        if name == "topology" and verdict.result == "finding":
            return


def _judge(is_ok: bool, detail: str, remedy: str) -> Verdict:
    return Verdict("ok", detail) if is_ok else Verdict("finding", detail, remedy)


def _unknown(remedy: str = _ASK_AN_ADMINISTRATOR) -> Verdict:
    return Verdict("unknown", "The server does not tell this user", remedy)


def _topology(hello: Document) -> Verdict:
    if hello.get("msg") == "isdbgrid":
        return Verdict("ok", "A sharded cluster")
    if "setName" not in hello:
        return Verdict("finding", "A standalone server", NEEDS_REPLICA_SET)
    members, arbiters = len(hello["hosts"]), len(hello.get("arbiters", ()))
    detail = f"The replica set {hello['setName']}: {members} member(s), {arbiters} arbiter(s)"
    remedy = "Connect to the whole set: drop directConnection from the URI, and name replicaSet."
    return _judge(hello["isWritablePrimary"], detail, remedy)


def _version(store: Store, hello: Document) -> Verdict:
    info = if_permitted(lambda: store.client.admin.command("buildInfo")) or {}
    is_recent = hello["maxWireVersion"] >= schema.WIRE_VERSION_OF_7_0
    detail = f"MongoDB {info.get('version', 'of an undisclosed version')}"
    return _judge(is_recent, detail, "Upgrade the server to 7.0 or later.")


def _privileges(store: Store, role: str) -> Verdict:
    status = store.client.admin.command("connectionStatus", showPrivileges=True)["authInfo"]
    if not status["authenticatedUsers"]:
        is_open = if_permitted(lambda: store.control.count_documents({}, limit=1)) is not None
        detail = "Access control is off" if is_open else "No user is logged in"
        return _judge(is_open, detail, "Put a user's credentials in the URI.")
    lacking = roles.lacking(store, role, status["authenticatedUserPrivileges"])
    if not lacking:
        return Verdict("ok", f"This user has all that a {role} needs")
    more = f" and {len(lacking) - _LISTED} more" if len(lacking) > _LISTED else ""
    return Verdict(
        "finding",
        f"As a {role}, this user lacks {', '.join(lacking[:_LISTED])}{more}",
        f"Run the script from `truetally init --print`, and grant {roles.role_name(store, role)}. "
        "For a user of another kind, pass --role.",
    )


def _stamp(store: Store) -> Verdict:
    run_sync(schema.require_format(store))
    version = (run_sync(control.read_stamp(store)) or {}).get("version")
    detail = f"Format {version} of the catalogue {store.catalogue.name}"
    return _judge(version == control.FORMAT_VERSION, detail, f"{_INIT} Reads are live until then.")


def _indexes(store: Store) -> Verdict:
    lacking = run_sync(schema.missing_setup(store))
    more = f" and {len(lacking) - _LISTED} more" if len(lacking) > _LISTED else ""
    listed = ", ".join(map(schema.describe_command, lacking[:_LISTED]))
    detail = f"Missing: {listed}{more}" if lacking else "Every collection and index exists"
    return _judge(not lacking, detail, _INIT)


def _oplog_window(store: Store) -> Verdict:
    oplog = read_oplog(store)
    if oplog is None:
        return _unknown()
    hours = f"{oplog.window_seconds / _HOUR:,.1f} h"
    if not oplog.is_full:
        return Verdict("ok", f"Not yet full; at the rate so far it will hold {hours}")
    resize = mongosh_line("admin", {"replSetResizeOplog": 1, "minRetentionHours": 24})
    return _judge(
        oplog.window_seconds >= _HOUR,
        f"The oplog holds {hours}, and a longer outage costs a recount",
        f"On each member: {resize}",
    )


def _snapshot_window(store: Store) -> Verdict:
    name = "minSnapshotHistoryWindowInSeconds"
    reply = if_permitted(lambda: store.client.admin.command({"getParameter": 1, name: 1}))
    if not reply:
        return _unknown()
    needed = max(_MIN_SNAPSHOT_SECONDS, round(3 * store.config.heartbeat_seconds))
    widen = mongosh_line("admin", {"setParameter": 1, name: max(needed, _DEFAULT_SNAPSHOT_SECONDS)})
    detail = f"Snapshots last {reply[name]} s; folds and reads need {needed} s"
    return _judge(reply[name] >= needed, detail, f"On each member: {widen}")


def _images(store: Store) -> Verdict:
    if has_images(store):
        cost = "They tax its writers, and spare a recount after an outage past the snapshot window"
        return Verdict("ok", f"On for {store.source.name}. {cost}")
    return Verdict("ok", "Off. An outage past the snapshot window costs a recount")


def _documents(store: Store) -> Verdict:
    """What the catalogue's own operations have left in the application's documents."""
    findings = Runner(store).findings()
    faults = [it for it in findings if it.is_fault]
    shown = (faults or findings)[:_LISTED]
    more = len(faults or findings) - len(shown)
    detail = ". ".join(it.detail for it in shown) + (f". And {more} more" if more else "")
    remedy = " ".join(it.remedy for it in shown)
    return _judge(not faults, detail or "Operations have left nothing behind", remedy)
