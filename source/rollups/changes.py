"""What a span did to a rollup: the documents that it changed, counted after, less before."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple

import bson
from bson import ObjectId
from pymongo.errors import OperationFailure

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span, ids_in
from truetally.mongo.driver import Driver
from truetally.mongo.ids import id_selector, key_of
from truetally.mongo.queries import Document
from truetally.mongo.watches import Watch
from truetally.rollup.definition import Definition
from truetally.rollup.deltas import Delta, Partial
from truetally.rollup.dependencies import Join, joined_ids, joins, read_fields
from truetally.rollup.expressions import top_field
from truetally.source.rollups.counts import Counts, Read, add_within, bisect, of_ids_together
from truetally.source.rollups.description import describe
from truetally.source.rollups.reads import (
    chunks_of,
    id_batches,
    id_of,
    is_evaluation_error,
    raw_batches,
    read_raw,
)

_FOREIGN_PER_READ = 1_000
_IMAGE_BYTES_PER_READ = 4 << 20
_TOO_FEW_FOR_THREADS = 2_000
_READS_AT_ONCE = 2


class _Chunk(NamedTuple):
    """Some changed documents, to subtract as they were or to add as they are."""

    ids: list[Any]
    read: Read
    sign: int


class NoEarlierSnapshot(Exception):
    """Pre-images cannot stand in for a joined collection."""


def source_watches(definition: Definition) -> list[Watch]:
    return [Watch(collection, fields) for collection, fields in read_fields(definition).items()]


def is_touched(definition: Definition, span: Span) -> bool:
    return any(map(span.touches, (definition.collection, *definition.joined_collections)))


async def count_changes(counts: Counts, span: Span, max_rows: int) -> Delta:
    """Raises DeltaTooLarge."""

    async def count(ids: Sequence[Any], read: Read) -> list[list[Partial]]:
        return [await counts.of_ids(ids, read)]

    [delta] = await _differences([counts], count, span, max_rows)
    return delta


async def count_changes_together(
    siblings: Sequence[Counts], span: Span, max_rows: int
) -> list[Delta]:
    """For rollups of the same documents, with no joins. One's failure is the failure of all."""
    return await _differences(siblings, partial(of_ids_together, siblings), span, max_rows)


async def _differences(
    siblings: Sequence[Counts],
    count: Callable[[Sequence[Any], Read], Awaitable[list[list[Partial]]]],
    span: Span,
    max_rows: int,
) -> list[Delta]:
    chunks = await _changed_chunks(siblings[0], span)
    deltas = [Delta(it.layout) for it in siblings]

    async def counted(chunk: _Chunk) -> tuple[list[list[Partial]], int]:
        return await count(chunk.ids, chunk.read), chunk.sign

    def add(partials: list[list[Partial]], sign: int) -> None:
        for delta, own in zip(deltas, partials, strict=True):
            add_within(delta, own, sign, max_rows)

    if sum(len(it.ids) for it in chunks) <= _TOO_FEW_FOR_THREADS:
        for chunk in chunks:
            add(*await counted(chunk))
        return deltas
    driver = Driver.of(siblings[0].source)
    async with aclosing(driver.ahead(map(counted, chunks), _READS_AT_ONCE)) as results:
        async for partials, sign in results:
            await driver.compute(add, partials, sign)
    return deltas


async def _changed_chunks(counts: Counts, span: Span) -> list[_Chunk]:
    definition = counts.layout.definition
    collections = filter(span.touches, (definition.collection, *definition.joined_collections))
    earlier = min(map(span.earlier_for, collections), default=span.earlier)
    histories = span.histories(definition.collection)
    changed = {key: ids_in(events) for key, events in histories.items()}
    for join in joins(definition):
        if span.touches(join.collection):
            if span.images is not None:
                raise NoEarlierSnapshot
            changed = {**await _joining(counts, join, span, earlier), **changed}

    def is_new(key: Hashable) -> bool:
        was_inserted = key in histories and histories[key][0].operation == "insert"
        return was_inserted and not span.has_late_events and len(changed[key]) == 1

    now = await _distinct(counts, [it for ids in changed.values() for it in ids], span.through)
    if span.images is None:
        existed = [it for key, ids in changed.items() if not is_new(key) for it in ids]
        before = list(chunks_of(await _distinct(counts, existed, earlier)))
        read_before = counts.stored_at(earlier)
    else:
        images = span.images.get(definition.collection, {})
        collation = (await describe(counts.source)).collation
        before, read_before = _image_chunks(images), counts.given(images, span.through, collation)
    return [
        *(_Chunk(ids, read_before, -1) for ids in before),
        *(_Chunk(ids, counts.stored_at(span.through), 1) for ids in chunks_of(now)),
    ]


async def _distinct(counts: Counts, ids: list[Any], at: ClusterTime) -> list[Any]:
    """Under a collation, two different ids can find one document."""
    if not counts.layout.is_collated or all(isinstance(it, ObjectId | int) for it in ids):
        return ids
    found = {}
    for chunk in chunks_of(ids):
        for it in await counts.stored_at(at)(chunk, [{"$project": {"_id": 1}}]):
            found[bytes(it.raw)] = id_of(it)
    return list(found.values())


async def _joining(
    counts: Counts, join: Join, span: Span, earlier: ClusterTime
) -> dict[Hashable, list[Any]]:
    """The source's documents that join a changed one, as it was or as it is."""
    foreign = counts.source.database[join.collection]
    keys = {"$replaceWith": {(field := top_field(join.foreign_field)): f"${field}"}}
    ids, found = span.ids(join.collection), []
    for start in range(0, len(ids), _FOREIGN_PER_READ):
        pipeline: list[Document] = [
            {"$match": id_selector(ids[start : start + _FOREIGN_PER_READ])},
            keys,
        ]
        versions = [
            it for at in (earlier, span.through) for it in await read_raw(foreign, pipeline, at)
        ]
        if versions:
            found += await _run_on_all(counts, joined_ids(join, versions), span.through)
    return {key_of(it): [it] for it in found}


async def _run_on_all(counts: Counts, stages: list[Document], at: ClusterTime) -> list[Any]:
    """The ids that the stages give, and those of documents that they fail on."""
    read = counts.stored_at(at)

    async def run(ids: Sequence[Any]) -> list[Any]:
        return list(map(id_of, await read(ids, stages)))

    try:
        return [id_of(it) async for batch in raw_batches(counts.source, stages, at) for it in batch]
    except OperationFailure as error:
        if not is_evaluation_error(error):
            raise
    found = []
    async for ids in id_batches(counts.source, counts.within.stages(), at):
        joining, failing = await bisect(ids, run)
        found += joining + failing
    return found


def _image_chunks(images: Any) -> list[list[Any]]:
    chunks: list[list[Any]] = []
    room = 0
    for image in images.values():
        size = len(bson.encode(image, False, CODEC))
        if size > room:
            chunks.append([])
            room = _IMAGE_BYTES_PER_READ
        chunks[-1].append(image["_id"])
        room -= size
    return chunks
