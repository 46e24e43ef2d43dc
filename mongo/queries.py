"""Reads that work on either kind of client."""

from typing import Any

from pymongo.collection import Collection

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.driver import maybe_await

Document = dict[str, Any]


Session = Any


# A collection's own collation must not merge ids that Python keeps apart.
SIMPLE = {"locale": "simple"}


def snapshot_at(at: ClusterTime) -> Document:
    """An aggregation's options. A session cannot be given a snapshot time, but a command can."""
    snapshot = {"level": "snapshot", "atClusterTime": to_timestamp(at)}
    return {"readConcern": snapshot, "collation": SIMPLE}


async def cursor_at(
    collection: Collection[Document], pipeline: list[Document], at: ClusterTime, **options: Any
) -> Any:
    return await maybe_await(collection.aggregate(pipeline, **snapshot_at(at), **options))


async def read_at(
    collection: Collection[Document], pipeline: list[Document], at: ClusterTime
) -> list[Document]:
    return await listed(await cursor_at(collection, pipeline, at, batchSize=1 << 20))


async def find_one(
    collection: Collection[Document], selector: Document, fields: Any, session: Session
) -> Document | None:
    """In a transaction the driver retries nothing, so its cursor machinery is only a cost."""
    command = {"find": collection.name, "filter": selector, "limit": 1, "singleBatch": True}
    if fields:
        command["projection"] = fields
    reply = await maybe_await(
        collection.database.command(command, codec_options=CODEC, session=session)
    )
    return next(iter(reply["cursor"]["firstBatch"]), None)


async def listed(cursor: Any) -> list[Document]:
    documents: list[Document] = await maybe_await((await maybe_await(cursor)).to_list())
    return documents
