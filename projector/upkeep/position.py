"""The stream position: how old it is, and whether the server can still resume from it."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo.errors import OperationFailure

from truetally.core.times import SECOND, ClusterTime, format_time
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.upkeep.server import read_oplog, wall_clock
from truetally.store import clock, schema
from truetally.store.controls import Position
from truetally.store.cursor import Cursor, StreamBroken
from truetally.store.store import Store
from truetally.store.tenants import read_build

_PROBE_SECONDS = 5.0
_AWAIT_MS = 50

OBSTACLES = {
    "no-position": "There is no position: no projector has run since init or the last reset.",
    "foreign-position": "The position is ahead of this server's clock, so it is from another one.",
    "source-changed": "A watched collection was replaced or altered after the position.",
    "history-lost": "The oplog no longer reaches back to the position.",
    "image-missing": "The next change has no pre- or post-image.",
}


class Probe(NamedTuple):
    """What a projector would meet first. With none of these, the probe ran out of time."""

    obstacle: str | None = None
    first_unfolded: ClusterTime | None = None
    is_caught_up: bool = False


def read_position(store: Store) -> Position:
    return Position.parse(store.control.find_one({"_id": "position"}))


def describe_time(at: ClusterTime | None) -> Document:
    if at is None:
        return {"time": None, "utc": None}
    return {"time": format_time(at), "utc": datetime.fromtimestamp(at // SECOND, UTC).isoformat()}


def describe(store: Store, position: Position) -> Document:
    at, oplog = position.time, read_oplog(store)
    return {
        **describe_time(at),
        "token": position.token and position.token["_data"],
        "age_seconds": at and round(max(wall_clock(store) - at // SECOND, 0), 3),
        "oplog_headroom_seconds": at and oplog and oplog.headroom(at),
    }


def verify(store: Store) -> Document:
    position = read_position(store)
    obstacle = probe(store, position).obstacle
    return {
        **describe(store, position),
        "resumable": obstacle is None,
        "cause": obstacle,
        "explanation": obstacle and OBSTACLES.get(obstacle, obstacle),
    }


def probe(store: Store, position: Position) -> Probe:
    """Opens the stream as a projector would, and changes nothing."""
    if position.time is None:
        return Probe("no-position")
    now = run_sync(clock.now(store))
    if position.time > now:
        return Probe("foreign-position")
    if not schema.same_identity(
        run_sync(read_build(store)).identity, run_sync(schema.identity(store))
    ):
        return Probe("source-changed")
    cursor = Cursor(store, position.time, folding=True)
    try:
        run_sync(cursor.open(position.token, _AWAIT_MS))
        return _first_event(cursor, now)
    except StreamBroken as broken:
        return Probe(broken.cause)
    finally:
        run_sync(cursor.close())


def probe_if_permitted(store: Store, position: Position) -> Probe:
    try:
        return probe(store, position)
    except OperationFailure:
        return Probe()


def _first_event(cursor: Cursor, now: ClusterTime) -> Probe:
    deadline = time.monotonic() + _PROBE_SECONDS
    while time.monotonic() < deadline:
        if events := run_sync(cursor.poll()):
            return Probe(first_unfolded=events[0].time)
        if cursor.through >= now:
            return Probe(is_caught_up=True)
    return Probe()
