"""Snapshot reads under a collection's own collation, with users' values left undecoded."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import bson
from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.driver import batches, maybe_await
from truetally.mongo.failures import Code
from truetally.mongo.ids import exact_id, survives_decoding
from truetally.mongo.queries import Document, listed, snapshot_at
from truetally.rollup.pipelines import RAW

_IDS_PER_READ = 10_000
_BYTES_PER_READ = 4 << 20

# BadValue, FailedToParse, TypeMismatch, Overflow, InvalidPipelineOperator, ConversionFailure and
# two memory limits. Other failures of an expression have a code of five digits or more.
_EVALUATION_CODES = {2, 9, 14, 15, 168, 241, 146, 292}
# Long codes that speak of the server: not primary, shut down, interrupted, stale, out of disk.
SERVER_CODES = {10107, 11600, 11601, 11602, 13388, 13435, 13436, 14031, 46841}


def is_evaluation_error(error: BaseException) -> bool:
    """The documents made an expression fail, and would again."""
    code = error.code if isinstance(error, OperationFailure) else None
    if code is None or code in SERVER_CODES:
        return False
    return code in _EVALUATION_CODES or code >= Code.OBJECT_TOO_LARGE


def options_at(at: ClusterTime) -> Document:
    return {**snapshot_at(at), "collation": None, "batchSize": 1 << 20}


async def read_raw(
    collection: Collection[Any], pipeline: list[Document], at: ClusterTime
) -> list[Any]:
    undecoded = collection.with_options(codec_options=RAW)
    return await listed(undecoded.aggregate(pipeline, **options_at(at)))


async def raw_batches(
    collection: Collection[Any], pipeline: list[Document], at: ClusterTime
) -> AsyncIterator[list[Any]]:
    undecoded = collection.with_options(codec_options=RAW)
    options = {**options_at(at), "batchSize": _IDS_PER_READ}
    cursor = await maybe_await(undecoded.aggregate(pipeline, **options))
    async for batch in batches(cursor, _IDS_PER_READ):
        yield batch


async def id_batches(
    collection: Collection[Any], stages: list[Document], at: ClusterTime
) -> AsyncIterator[list[Any]]:
    """The `_id` of each document that the stages give, in chunks that fit a command."""
    async for batch in raw_batches(collection, [*stages, {"$project": {"_id": 1}}], at):
        for chunk in chunks_of(list(map(id_of, batch))):
            yield chunk


def id_of(document: Any) -> Any:
    raw = bytes(document.raw)
    value = bson.decode(raw, CODEC)["_id"]
    return value if survives_decoding(value) else exact_id(raw, value)


def chunks_of(values: Sequence[Any]) -> Iterator[list[Any]]:
    chunk: list[Any] = []
    size = 0
    for value in values:
        chunk.append(value)
        size += 16 if isinstance(value, bson.ObjectId | int) else 4 * len(str(value))
        if len(chunk) >= _IDS_PER_READ or size >= _BYTES_PER_READ:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
