"""Runs a pipeline over the documents that a span changed, as they were and as they are."""

from collections.abc import AsyncGenerator, Hashable, Iterator
from typing import Any

import bson
from bson import ObjectId
from pymongo.collection import Collection

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Event, Span, ids_in
from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.ids import id_selector
from truetally.mongo.queries import SIMPLE, Document, listed, snapshot_at

# The pipeline's results at the earlier snapshot and at the later one.
Sides = tuple[list[Document], list[Document]]

_IDS_PER_READ = 5_000
_BYTES_PER_READ = 4 << 20


def both_sides(
    collection: Collection[Document],
    span: Span,
    stages: list[Document],
    collation: Document | None = SIMPLE,
) -> AsyncGenerator[Sides]:
    """One pair for each chunk of ids. The server reads the next while the caller uses this one.

    The last stage is a `$replaceWith`. With no `collation` the collection's own applies, which
    alone can use its index on text ids.
    """
    # Shards do not keep ids unique, and those are where events come late.
    is_plain = len(stages) == 1 and collation is None and not span.has_late_events

    async def read(ids: list[Any], at: ClusterTime) -> list[Document]:
        if len(ids) == 1 and is_plain and type(ids[0]) in (str, int, ObjectId):
            return await _read_one(collection, ids[0], stages[0]["$replaceWith"], at)
        options = {**snapshot_at(at), "collation": collation, "batchSize": 1 << 20}
        pipeline = [{"$match": id_selector(ids)}, *stages]
        return await listed(collection.aggregate(pipeline, **options)) if ids else []

    async def read_images(images: list[Document]) -> list[Document]:
        pipeline = [{"$documents": {"$literal": images}}, *stages]
        return await listed(collection.database.aggregate(pipeline, collation=collation))

    async def read_both(chunk: dict[Hashable, list[Event]]) -> Sides:
        ids = {key: ids_in(events) for key, events in chunk.items()}
        if span.images is not None:
            images = span.images.get(collection.name, {})
            before = await read_images([images[key] for key in chunk if key in images])
        else:
            existed = [
                it for key in chunk if may_have_existed(chunk[key], ids[key]) for it in ids[key]
            ]
            before = await read(existed, span.earlier_for(collection.name))
        return before, await read([it for group in ids.values() for it in group], span.through)

    def may_have_existed(events: list[Event], ids: list[Any]) -> bool:
        return events[0].operation != "insert" or span.has_late_events or len(ids) > 1

    return Driver.of(collection).ahead(map(read_both, _chunks(span, collection.name)))


async def _read_one(
    collection: Collection[Document], document_id: object, expression: Any, at: ClusterTime
) -> list[Document]:
    """A `find` by one id skips the planner, which is a third of an aggregation's time."""
    # Without the $let, an object would be taken for a projection of the stored field.
    projection = {"_id": False, "it": {"$let": {"vars": {}, "in": expression}}}
    command = {
        "find": collection.name,
        "filter": {"_id": document_id},
        "projection": projection,
        "singleBatch": True,
        "readConcern": snapshot_at(at)["readConcern"],
    }
    reply = await maybe_await(collection.database.command(command, codec_options=CODEC))
    return [found["it"] for found in reply["cursor"]["firstBatch"]]


def _chunks(span: Span, collection: str) -> Iterator[dict[Hashable, list[Event]]]:
    images = (span.images or {}).get(collection, {})
    chunk: dict[Hashable, list[Event]] = {}
    total = 0
    for key, events in span.histories(collection).items():
        size = len(bson.encode(images[key], False, CODEC)) if key in images else 4 * len(str(key))
        if chunk and (len(chunk) >= _IDS_PER_READ or total + size > _BYTES_PER_READ):
            yield chunk
            chunk, total = {}, 0
        chunk[key] = events
        total += size
    if chunk:
        yield chunk
