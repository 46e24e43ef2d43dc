"""The stream position: how old it is, and whether the server can still resume from it."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo.errors import OperationFailure

from truetally.core.times import SECOND, ClusterTime, format_time
from truetally.mongo.changes import Span, span_of
from truetally.mongo.cursor import Cursor, StreamBroken
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_before_a_catalog_change, is_snapshot_lost
from truetally.mongo.queries import Document, read_at
from truetally.mongo.watches import Watch
from truetally.projector.administration.server import has_images, read_oplog, wall_clock
from truetally.store import position
from truetally.store.activity import break_in, catalogue_watches
from truetally.store.control import read_build
from truetally.store.identity import catalogue_identity, identity_of, same_identity
from truetally.store.rollups.records import read_rollups
from truetally.store.store import DatabaseStore, Store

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


def read_time(store: DatabaseStore) -> ClusterTime | None:
    """The catalogue's, or without one that of the rollup that is furthest behind."""
    times = run_sync(position.read_position(store)).times
    if isinstance(store, Store):
        return times.get(store.prefix)
    keys = [rollup.key for rollup in run_sync(read_rollups(store))]
    return min((times[key] for key in keys if key in times), default=None)


def describe_time(at: ClusterTime | None) -> Document:
    if at is None:
        return {"time": None, "utc": None}
    return {"time": format_time(at), "utc": datetime.fromtimestamp(at // SECOND, UTC).isoformat()}


def describe(store: DatabaseStore) -> Document:
    stored, oplog = run_sync(position.read_position(store)), read_oplog(store)
    at = read_time(store)
    return {
        **describe_time(at),
        "token": at and stored.token and stored.token["_data"],
        "age_seconds": at and round(max(wall_clock(store) - at // SECOND, 0), 3),
        "oplog_headroom_seconds": at and oplog and oplog.headroom(at),
    }


def verify(store: DatabaseStore) -> Document:
    obstacle = probe(store).obstacle
    return {
        **describe(store),
        "resumable": obstacle is None,
        "cause": obstacle,
        "explanation": obstacle and OBSTACLES.get(obstacle, obstacle),
    }


def probe(store: DatabaseStore) -> Probe:
    """Opens the stream as a projector would, and changes nothing."""
    at, topology = read_time(store), run_sync(store.topology())
    if at is None:
        return Probe("no-position")
    timed = store.control.name if isinstance(store, Store) else store.projector.name
    window = run_sync(topology.window([timed], time.monotonic() + _PROBE_SECONDS))
    if window is None:
        return Probe()
    if at > window.at:
        return Probe("foreign-position")
    if not _has_same_collections(store):
        return Probe("source-changed")
    cursor = Cursor(store.database, topology, _watches(store), at)
    try:
        run_sync(cursor.open())
        return _first_event(store, cursor, window.at, topology.is_sharded)
    except StreamBroken as broken:
        return Probe(broken.cause)
    finally:
        run_sync(cursor.close())


def probe_if_permitted(store: DatabaseStore) -> Probe:
    try:
        return probe(store)
    except OperationFailure:
        return Probe()


def _has_same_collections(store: DatabaseStore) -> bool:
    if isinstance(store, Store):
        built_on = run_sync(read_build(store)).identity
        return same_identity(built_on, run_sync(catalogue_identity(store)))
    return all(
        same_identity(it.identity, run_sync(identity_of(store, it.pinned)))
        for it in run_sync(read_rollups(store))
        if it.identity
    )


def _watches(store: DatabaseStore) -> list[Watch]:
    if isinstance(store, Store):
        watches = catalogue_watches(store, folding=True)
        return [it for it in watches if it.collection != store.jobs.name]
    return [watch for rollup in run_sync(read_rollups(store)) for watch in rollup.watches]


def _first_event(store: DatabaseStore, cursor: Cursor, now: ClusterTime, is_sharded: bool) -> Probe:
    deadline, after = time.monotonic() + _PROBE_SECONDS, cursor.through
    while time.monotonic() < deadline:
        if events := run_sync(cursor.poll()):
            span = span_of(events, after, cursor.through, cursor.through if is_sharded else None)
            return Probe(_obstacle_in(store, span), events[0].time)
        if cursor.through >= now:
            return Probe(is_caught_up=True)
    return Probe()


def _obstacle_in(store: DatabaseStore, span: Span) -> str | None:
    if isinstance(store, Store):
        has_lost = _is_snapshot_lost(store, store.source.name, span) and not has_images(store)
        return break_in(store, span) or ("snapshot-too-old" if has_lost else None)
    names = {event.collection for event in span.events}
    if span.replaces(*names):
        return "source-changed"
    return "snapshot-too-old" if any(_is_snapshot_lost(store, it, span) for it in names) else None


def _is_snapshot_lost(store: DatabaseStore, source: str, span: Span) -> bool:
    if span.touches(source) and not span.replaces(source):
        nothing = [{"$match": {"_id": None}}]
        try:
            run_sync(read_at(store.database[source], nothing, span.earlier_for(source)))
        except OperationFailure as error:
            if not (is_snapshot_lost(error) or is_before_a_catalog_change(error)):
                raise
            return True
    return False
