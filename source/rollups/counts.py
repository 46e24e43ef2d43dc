"""Counts chosen documents for a rollup, and sets aside those that MongoDB cannot evaluate.

An aggregation has no way to pass over a document that makes it fail, so a failing count is
repeated on smaller and smaller parts. Whether a document counts depends on it alone.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from pymongo.database import Database
from pymongo.errors import OperationFailure

from truetally.core.times import ClusterTime
from truetally.mongo.ids import id_selector, key_of
from truetally.mongo.queries import Document, listed
from truetally.rollup.counting import counting, placing, surely_failing
from truetally.rollup.deltas import (
    UNPLACED,
    Delta,
    Partial,
    ValueTooLarge,
    partials_of,
    uncounted_of,
)
from truetally.rollup.layout import Layout
from truetally.rollup.pipelines import RAW
from truetally.source.ranges import EVERYTHING, IdRange
from truetally.source.rollups.reads import (
    id_batches,
    id_of,
    is_evaluation_error,
    options_at,
    raw_batches,
    read_raw,
)

MAX_DELTA_BYTES = 64 << 20
_PARTS = 8

# Runs stages on the documents with these ids.
Read = Callable[[Sequence[Any], list[Document]], Awaitable[list[Any]]]


class DeltaTooLarge(Exception):
    pass


class Counts:
    """Of the documents `within` a range of ids."""

    def __init__(
        self, database: Database[Document], layout: Layout, within: IdRange = EVERYTHING
    ) -> None:
        self.layout, self.within = layout, within
        self.source = database[layout.definition.collection]
        self.places = range(len(layout.definition.groupings))

    async def of_all(self, at: ClusterTime, max_rows: int) -> Delta:
        """Raises DeltaTooLarge."""
        delta = Delta(self.layout)
        try:
            for place in self.places:
                pipeline = [*self.within.stages(), *_counting(self.layout, place)]
                async for groups in raw_batches(self.source, pipeline, at):
                    add_within(delta, partials_of(self.layout, place, groups), 1, max_rows)
        except (OperationFailure, ValueTooLarge) as error:
            _raise_unless_caused_by_documents(error)
            delta = Delta(self.layout)
            async for ids in id_batches(self.source, self.within.stages(), at):
                add_within(delta, await self.of_ids(ids, self.stored_at(at)), 1, max_rows)
        return delta

    async def of_ids(self, ids: Sequence[Any], read: Read) -> list[Partial]:
        """No two ids may find the same document."""
        partials = []
        for place in self.places if ids else ():
            try:
                partials += await self._count(place, ids, read)
            except (OperationFailure, ValueTooLarge) as error:
                _raise_unless_caused_by_documents(error)
                partials += await self._sift(place, ids, read)
        return partials

    def stored_at(self, at: ClusterTime) -> Read:
        async def read(ids: Sequence[Any], stages: list[Document]) -> list[Any]:
            chosen = [{"$match": id_selector(ids)}, *self.within.stages()]
            return await read_raw(self.source, [*chosen, *stages], at)

        return read

    def given(self, documents: Mapping[Any, Document], at: ClusterTime, collation: Any) -> Read:
        """Reads these documents, by the keys of their ids, in place of the stored ones."""
        database = self.source.database.with_options(codec_options=RAW)

        async def read(ids: Sequence[Any], stages: list[Document]) -> list[Any]:
            chosen = {"$documents": {"$literal": [documents[key_of(it)] for it in ids]}}
            options = {**options_at(at), "collation": collation}
            return await listed(
                database.aggregate([chosen, *self.within.stages(), *stages], **options)
            )

        return read

    async def _count(self, place: int, ids: Sequence[Any], read: Read) -> list[Partial]:
        return partials_of(self.layout, place, await read(ids, _counting(self.layout, place)))

    async def _sift(self, place: int, ids: Sequence[Any], read: Read) -> list[Partial]:
        failing = await self._surely_failing(place, ids, read)
        known = set(map(key_of, failing))
        rest = [it for it in ids if key_of(it) not in known]
        counted, also_failing = await bisect(rest, lambda part: self._count(place, part, read))

        async def set_aside(part: Sequence[Any]) -> list[Partial]:
            return uncounted_of(self.layout, place, await read(part, placing(self.layout)))

        uncounted, unplaced = await bisect([*failing, *also_failing], set_aside)
        return [*counted, *uncounted, *(Partial(UNPLACED, (), 1, []) for _ in unplaced)]

    async def _surely_failing(self, place: int, ids: Sequence[Any], read: Read) -> list[Any]:
        stages = surely_failing(self.layout, place)
        try:
            found = await read(ids, [*stages, {"$project": {"_id": 1}}]) if stages else []
        except OperationFailure as error:
            _raise_unless_caused_by_documents(error)
            return []
        return list(map(id_of, found))


async def of_ids_together(
    siblings: Sequence[Counts], ids: Sequence[Any], read: Read
) -> list[list[Partial]]:
    """Fetching a document costs more than grouping it, so one $facet feeds every grouping."""
    facets = {
        f"{number} {place}": _counting(counts.layout, place)
        for number, counts in enumerate(siblings)
        for place in counts.places
    }
    [found] = await read(ids, [{"$facet": facets}])
    return [
        [
            it
            for place in counts.places
            for it in partials_of(counts.layout, place, found[f"{number} {place}"])
        ]
        for number, counts in enumerate(siblings)
    ]


async def bisect(
    ids: Sequence[Any], run: Callable[[Sequence[Any]], Awaitable[list[Any]]]
) -> tuple[list[Any], list[Any]]:
    """The results for all ids that `run` succeeds on, and the ids that it fails on."""
    results: list[Any] = []
    failing: list[Any] = []
    waiting = [ids] if ids else []
    while waiting:
        part = waiting.pop()
        try:
            results += await run(part)
        except (OperationFailure, ValueTooLarge) as error:
            _raise_unless_caused_by_documents(error)
            if len(part) == 1:
                failing += part
            else:
                waiting += [part[start::_PARTS] for start in range(min(_PARTS, len(part)))]
    return results, failing


def add_within(delta: Delta, partials: list[Partial], sign: int, max_rows: int) -> None:
    delta.add(partials, sign)
    if len(delta) > max_rows or delta.bytes > MAX_DELTA_BYTES:
        raise DeltaTooLarge


def _raise_unless_caused_by_documents(error: Exception) -> None:
    if not (isinstance(error, ValueTooLarge) or is_evaluation_error(error)):
        raise error


_counting = lru_cache(maxsize=256)(counting)
