"""The position: the time through which each catalogue's and rollup's rows hold the source.

One document has them all, and one transaction moves them together. A time falls behind the others
only while the lease holder lacks that definition.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, read_at
from truetally.store.store import PROJECTOR, DatabaseStore

POSITION = {"_id": "position"}


class Position(NamedTuple):
    """A key is absent from `times` until its first fold, and while it is being started over."""

    times: dict[str, ClusterTime]
    token: Document | None
    fencing_token: int

    @classmethod
    def parse(cls, document: Document | None) -> Position:
        get = (document or {}).get
        times = {key: from_timestamp(time) for key, time in get("times", {}).items()}
        return cls(times, get("token"), get("generation", 0))


def with_position(projection: Document) -> Document:
    """The stage that adds the position's document to a read, in that read's snapshot."""
    pipeline = [{"$match": POSITION}, {"$project": projection}]
    return {"$unionWith": {"coll": PROJECTOR, "pipeline": pipeline}}


async def read_position(store: DatabaseStore, session: Session | None = None) -> Position:
    return Position.parse(await maybe_await(store.projector.find_one(POSITION, session=session)))


async def position_at(store: DatabaseStore, at: ClusterTime) -> Position:
    found = await read_at(store.projector, [{"$match": POSITION}], at)
    return Position.parse(found[0] if found else None)


async def fence(store: DatabaseStore, fencing_token: int, max_time_ms: int) -> None:
    """From this write on, the commits of every earlier lease holder fail."""
    update = {"$max": {"generation": fencing_token}}
    await maybe_await(
        store.projector.find_one_and_update(POSITION, update, upsert=True, maxTimeMS=max_time_ms)
    )


async def is_current(store: DatabaseStore, session: Session, fencing_token: int) -> bool:
    """A write, so that a successor's `fence` and this transaction cannot both succeed."""
    return await _update(store, session, {"$inc": {"commits": 1}}, generation=fencing_token)


async def end_term(store: DatabaseStore, session: Session) -> None:
    """Makes the lease holder stand for election again, which ends all its work under way."""
    await _update(store, session, {"$inc": {"generation": 1}})


async def advance(
    store: DatabaseStore,
    session: Session,
    after: Mapping[str, ClusterTime],
    through: ClusterTime,
    token: Document | None,
) -> bool:
    """False if a time is not the one in `after`."""
    expected = {f"times.{key}": to_timestamp(time) for key, time in after.items()}
    moved = {**dict.fromkeys(expected, to_timestamp(through)), **_saved(token)}
    return await _update(store, session, {"$set": moved}, **expected)


async def set_time(
    store: DatabaseStore,
    session: Session | None,
    key: str,
    time: ClusterTime | None,
    token: Document | None = None,
) -> None:
    update: Document = {"$unset": {f"times.{key}": ""}, "$set": _saved(token)}
    if time is not None:
        update = {"$set": {f"times.{key}": to_timestamp(time), **_saved(token)}}
    await maybe_await(store.projector.update_one(POSITION, update, upsert=True, session=session))


def _saved(token: Document | None) -> Document:
    return {"token": token, "saved_at": datetime.now(UTC)}


async def _update(
    store: DatabaseStore, session: Session, update: Document, **expected: object
) -> bool:
    selector = {**POSITION, **expected}
    result = await maybe_await(store.projector.update_one(selector, update, session=session))
    return bool(result.matched_count)
