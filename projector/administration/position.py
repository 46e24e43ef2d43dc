"""The stream position: how old it is, and whether the server can still resume from it."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo.errors import OperationFailure

from truetally.core.times import SECOND, ClusterTime, format_time
from truetally.mongo.changes import Span, span_of
from truetally.mongo.cursor import Cursor, StreamBroken
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_snapshot_lost
from truetally.mongo.queries import Document, read_at
from truetally.projector.administration.server import has_images, read_oplog, wall_clock
from truetally.store import position
from truetally.store.activity import break_in, catalogue_watches
from truetally.store.control import read_build
from truetally.store.identity import catalogue_identity, same_identity
from truetally.store.store import Store

_PROBE_SECONDS = 5.0

OBSTACLES = {
    "no-position": "There is no position: no projector has run since init or the last reset.",
    "foreign-position": "The position is ahead of this server's clock, so it is from another one.",
    "source-changed": "A watched collection was replaced or altered after the position.",
    "history-lost": "The oplog no longer reaches back to the position.",
    "rows-restored": "Stored rows were restored from a backup after the position.",
    "snapshot-too-old": "The server no longer keeps the snapshot from before the next change.",
}


class Probe(NamedTuple):
    """What a projector would meet first. With none of these, the probe ran out of time."""

    obstacle: str | None = None
    first_unfolded: ClusterTime | None = None
    is_caught_up: bool = False


def read_time(store: Store) -> ClusterTime | None:
    return run_sync(position.read_position(store)).times.get(store.prefix)


def describe_time(at: ClusterTime | None) -> Document:
    if at is None:
        return {"time": None, "utc": None}
    return {"time": format_time(at), "utc": datetime.fromtimestamp(at // SECOND, UTC).isoformat()}


def describe(store: Store) -> Document:
    stored, oplog = run_sync(position.read_position(store)), read_oplog(store)
    at = stored.times.get(store.prefix)
    return {
        **describe_time(at),
        "token": at and stored.token and stored.token["_data"],
        "age_seconds": at and round(max(wall_clock(store) - at // SECOND, 0), 3),
        "oplog_headroom_seconds": at and oplog and oplog.headroom(at),
    }


def verify(store: Store) -> Document:
    obstacle = probe(store).obstacle
    return {
        **describe(store),
        "resumable": obstacle is None,
        "cause": obstacle,
        "explanation": obstacle and OBSTACLES.get(obstacle, obstacle),
    }


def probe(store: Store) -> Probe:
    """Opens the stream as a projector would, and changes nothing."""
    at, topology = read_time(store), run_sync(store.topology())
    if at is None:
        return Probe("no-position")
    window = run_sync(topology.window([store.control.name], time.monotonic() + _PROBE_SECONDS))
    if window is None:
        return Probe()
    if at > window.at:
        return Probe("foreign-position")
    if not same_identity(run_sync(read_build(store)).identity, run_sync(catalogue_identity(store))):
        return Probe("source-changed")
    watches = [
        it for it in catalogue_watches(store, folding=True) if it.collection != store.jobs.name
    ]
    cursor = Cursor(store.database, topology, watches, at)
    try:
        run_sync(cursor.open())
        return _first_event(store, cursor, window.at, topology.is_sharded)
    except StreamBroken as broken:
        return Probe(broken.cause)
    finally:
        run_sync(cursor.close())


def probe_if_permitted(store: Store) -> Probe:
    try:
        return probe(store)
    except OperationFailure:
        return Probe()


def _first_event(store: Store, cursor: Cursor, now: ClusterTime, is_sharded: bool) -> Probe:
    deadline, after = time.monotonic() + _PROBE_SECONDS, cursor.through
    while time.monotonic() < deadline:
        if events := run_sync(cursor.poll()):
            span = span_of(events, after, cursor.through, cursor.through if is_sharded else None)
            return Probe(break_in(store, span) or _lost_snapshot(store, span), events[0].time)
        if cursor.through >= now:
            return Probe(is_caught_up=True)
    return Probe()


def _lost_snapshot(store: Store, span: Span) -> str | None:
    source = store.source
    if span.touches(source.name) and not has_images(store):
        try:
            run_sync(read_at(source, [{"$match": {"_id": None}}], span.earlier_for(source.name)))
        except OperationFailure as error:
            if not is_snapshot_lost(error):
                raise
            return "snapshot-too-old"
    return None
