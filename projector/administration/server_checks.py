"""`doctor`'s checks of the server and of the client. Each remedy says what to do on Atlas too."""

from truetally.mongo.clients import refuse_strict_api
from truetally.mongo.cursor import Cursor
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import NEEDS_REPLICA_SET
from truetally.mongo.queries import Document
from truetally.projector.administration.script import mongosh_line
from truetally.projector.administration.server import if_permitted, read_oplog
from truetally.projector.administration.verdicts import Verdict, judge
from truetally.store import schema
from truetally.store.rollups.records import RECORDS_WATCH
from truetally.store.store import DatabaseStore

_HOUR = 3_600
_MIN_SNAPSHOT_SECONDS = 60
_DEFAULT_SNAPSHOT_SECONDS = 300
_NOT_TOLD = "The server does not tell this user"
_ASK_AN_ADMINISTRATOR = "Run doctor as a user with clusterMonitor, against each shard if sharded."


def topology(hello: Document) -> Verdict:
    if hello.get("msg") == "isdbgrid":
        return Verdict("ok", "A sharded cluster")
    if "setName" not in hello:
        return Verdict("finding", "A standalone server", NEEDS_REPLICA_SET)
    passives, arbiters = len(hello.get("passives", ())), len(hello.get("arbiters", ()))
    members = f"{len(hello.get('hosts', ())) + passives} member(s)"
    members += f", of which {passives} cannot be elected" if passives else ""
    detail = f"The replica set {hello['setName']}: {members}, {arbiters} arbiter(s)"
    remedy = "Connect to the whole set: drop directConnection from the URI, and name replicaSet."
    return judge(hello["isWritablePrimary"], detail, remedy)


def client(store: DatabaseStore) -> Verdict:
    refuse_strict_api(store.client)
    return Verdict("ok", "Its options allow change streams")


def version(store: DatabaseStore, hello: Document) -> Verdict:
    info = if_permitted(lambda: store.client.admin.command("buildInfo")) or {}
    is_recent = hello["maxWireVersion"] >= schema.WIRE_VERSION_OF_7_0
    detail = f"MongoDB {info.get('version', 'of an undisclosed version')}"
    return judge(is_recent, detail, "Upgrade the server to 7.0 or later.")


def change_stream(store: DatabaseStore) -> Verdict:
    cursor = Cursor(
        store.database, run_sync(store.topology()), [RECORDS_WATCH], run_sync(store.now())
    )
    try:
        run_sync(cursor.open())
    finally:
        run_sync(cursor.close())
    return Verdict("ok", "This user can open one on the database")


def cluster_id(store: DatabaseStore) -> Verdict:
    found = if_permitted(lambda: run_sync(run_sync(store.topology()).cluster_id()))
    if found is None:
        return Verdict(
            "unknown",
            f"{_NOT_TOLD}, so a restore is noticed by the collections' UUIDs and the stream alone",
            "After restoring a backup, run `truetally token reset`. Or grant replSetGetConfig, "
            "which Atlas's Free and Flex tiers refuse.",
        )
    return Verdict("ok", "Known, so a copy in another cluster is recounted")


def oplog_window(store: DatabaseStore) -> Verdict:
    oplog = read_oplog(store)
    if oplog is None:
        on_atlas = "Atlas charts it among a dedicated cluster's metrics."
        return Verdict("unknown", _NOT_TOLD, f"{_ASK_AN_ADMINISTRATOR} {on_atlas}")
    hours = f"{oplog.window_seconds / _HOUR:,.1f} h"
    if not oplog.is_full:
        return Verdict("ok", f"Not yet full; at the rate so far it will hold {hours}")
    resize = mongosh_line("admin", {"replSetResizeOplog": 1, "minRetentionHours": 24})
    return judge(
        oplog.window_seconds >= _HOUR,
        f"The oplog holds {hours}, and a longer outage costs a recount",
        "On Atlas (M10 and up): `atlas clusters advancedSettings update CLUSTER "
        f"--oplogMinRetentionHours 24`. Elsewhere, on each member: {resize}",
    )


def snapshot_window(store: DatabaseStore) -> Verdict:
    name = "minSnapshotHistoryWindowInSeconds"
    reply = if_permitted(lambda: store.client.admin.command({"getParameter": 1, name: 1}))
    if not reply:
        on_atlas = "Atlas's Free and Flex tiers tell nobody. MongoDB's default of 300 s is enough."
        return Verdict("unknown", _NOT_TOLD, f"{_ASK_AN_ADMINISTRATOR} {on_atlas}")
    needed = max(_MIN_SNAPSHOT_SECONDS, round(3 * store.config.heartbeat_seconds))
    widen = mongosh_line("admin", {"setParameter": 1, name: max(needed, _DEFAULT_SNAPSHOT_SECONDS)})
    return judge(
        reply[name] >= needed,
        f"Snapshots last {reply[name]} s; folds and reads need {needed} s",
        f"On Atlas, ask MongoDB's support to raise {name}. Elsewhere, on each member: {widen}",
    )
