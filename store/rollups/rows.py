"""A build's collection of rows. `rollup/layout.py` describes a row."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple
from uuid import uuid4

from pymongo import DeleteMany, IndexModel, InsertOne, ReplaceOne
from pymongo.collection import Collection
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.rollup.answering import Overlay
from truetally.rollup.deltas import UNPLACED
from truetally.rollup.rows import State
from truetally.source.rollups.description import Size, size_of
from truetally.source.rollups.reads import options_at, raw_batches, read_raw
from truetally.store import position
from truetally.store.rollups import records
from truetally.store.rollups.records import KEY_PREFIX, ROWS_PREFIX, Rollup
from truetally.store.store import DatabaseStore

_IDS_PER_READ = 20_000
_INDEXED_DIMENSIONS = 4


class Standing(NamedTuple):
    """At one snapshot: the builds on a collection, and one's time and unplaced documents."""

    builds: list[Rollup]
    time: ClusterTime | None
    has_unplaced: bool


def rows_of(store: DatabaseStore, rollup: Rollup) -> Collection[Any]:
    assert rollup.rows
    return store.database[rollup.rows]


def next_name(rollup: Rollup) -> str:
    """The random part keeps a deposed lease holder's attempt apart from its successor's."""
    return f"{ROWS_PREFIX}{rollup.id}.{rollup.starts + 1}.{uuid4().hex[:6]}"


async def create(store: DatabaseStore, rollup: Rollup, collation: Document | None) -> None:
    """With the source's collation, which then governs every answer."""
    assert rollup.rows
    options: Document = {"collation": collation} if collation else {}
    await maybe_await(store.database.create_collection(rollup.rows, check_exists=False, **options))
    layout = rollup.layout
    last = [("slot", 1)] if layout.usual_types is None else [("slot", 1), ("rank", -1)]
    # One index each, because two dimensions of a row can both be arrays.
    paths = map(layout.row_path, layout.definition.dimensions[:_INDEXED_DIMENSIONS])
    indexes = [IndexModel(last), *(IndexModel([(path, 1), *last]) for path in dict.fromkeys(paths))]
    await maybe_await(rows_of(store, rollup).create_indexes(indexes))


async def read_standing(store: DatabaseStore, rollup: Rollup, at: ClusterTime) -> Standing:
    unplaced = [{"$match": {"_id": UNPLACED.id()}}, {"$project": {"_id": "unplaced"}}]
    pipeline = [
        records.readable(collection=rollup.collection),
        position.with_position({f"times.{rollup.key}": 1}),
        {"$unionWith": {"coll": rollup.rows, "pipeline": unplaced}},
    ]
    found = {it["_id"]: it for it in await read_at(records.records(store), pipeline, at)}
    times = position.Position.parse(found.pop(position.POSITION["_id"], None)).times
    has_unplaced = found.pop("unplaced", None) is not None
    return Standing(records.parse_all(found.values()), times.get(rollup.key), has_unplaced)


async def read_states(
    store: DatabaseStore, rollup: Rollup, ids: Sequence[bytes], at: ClusterTime
) -> dict[bytes, State]:
    states = {}
    for start in range(0, len(ids), _IDS_PER_READ):
        chosen = {"$match": {"_id": {"$in": ids[start : start + _IDS_PER_READ]}}}
        pipeline: list[Document] = [chosen, {"$project": {"state": 1}}]
        for row in await listed(rows_of(store, rollup).aggregate(pipeline, **options_at(at))):
            states[row["_id"]] = row["state"]
    return states


async def highest_ranks(
    store: DatabaseStore, rollup: Rollup, chosen: Document, limit: int, at: ClusterTime
) -> list[Any]:
    stages = [chosen, {"$sort": {"rank": -1}}, {"$limit": limit}, {"$project": {"rank": 1}}]
    return [it["rank"] for it in await read_raw(rows_of(store, rollup), stages, at) if "rank" in it]


async def aggregate(
    store: DatabaseStore, rollup: Rollup, pipeline: list[Document], at: ClusterTime
) -> list[Any]:
    """Raw documents, from a pipeline that answers a question."""
    return await read_raw(rows_of(store, rollup), pipeline, at)


async def in_order(store: DatabaseStore, rollup: Rollup, at: ClusterTime) -> AsyncIterator[Any]:
    async for batch in raw_batches(rows_of(store, rollup), [{"$sort": {"_id": 1}}], at):
        for row in batch:
            yield row


async def write(
    store: DatabaseStore, session: Session, rollup: Rollup, rows: Overlay, stored: frozenset[bytes]
) -> None:
    """`stored` are the ids of those that exist."""
    present = [(row_id, row) for row_id, row in rows.items() if row]
    gone = [row_id for row_id, row in rows.items() if not row and row_id in stored]
    requests: list[Any] = [InsertOne(row) for row_id, row in present if row_id not in stored]
    requests += [ReplaceOne({"_id": row_id}, row) for row_id, row in present if row_id in stored]
    requests += [DeleteMany({"_id": {"$in": gone}})] if gone else []
    if requests:
        await maybe_await(rows_of(store, rollup).bulk_write(requests, session=session))


async def size(store: DatabaseStore, rollup: Rollup) -> Size:
    return await size_of(rows_of(store, rollup)) if rollup.rows else Size(0, 0)


async def reads(store: DatabaseStore, rollup: Rollup) -> int | None:
    """How often answers have read these rows since the server started. None if it will not say."""
    if not rollup.rows:
        return 0
    local = rows_of(store, rollup).with_options(read_concern=ReadConcern("local"))
    try:
        indexes = await listed(local.aggregate([{"$indexStats": {}}]))
    except OperationFailure:
        return None
    return int(sum(it["accesses"]["ops"] for it in indexes if it["name"] != "_id_"))


async def remove_orphans(store: DatabaseStore) -> None:
    """Drops the rows and times that no record needs. A record is stored before either."""
    pattern = {"name": {"$regex": "^" + ROWS_PREFIX.replace(".", r"\.")}}
    names = await maybe_await(store.database.list_collection_names(filter=pattern))
    keys = [it for it in (await position.read_position(store)).times if it.startswith(KEY_PREFIX)]
    builds = await records.build_starts(store)
    for key in keys:
        if key.removeprefix(KEY_PREFIX) not in builds:
            await position.set_time(store, None, key, None)
    for name in names:
        parts = name.removeprefix(ROWS_PREFIX).split(".")
        if len(parts) != 3 or not parts[1].isdecimal():
            continue
        starts, rows = builds.get(parts[0], (None, None))
        if starts is None or (int(parts[1]) <= starts and name != rows):
            await maybe_await(store.database.drop_collection(name))
