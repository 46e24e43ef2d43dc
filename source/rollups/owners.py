"""Whose documents a span changed, where each owner is a filter on the source."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from typing import Any

from pymongo.collection import Collection

from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.ids import id_selector
from truetally.mongo.queries import Document
from truetally.rollup.definition import Definition
from truetally.rollup.dependencies import joined_ids, joins
from truetally.rollup.expressions import top_field
from truetally.source.differences import both_sides
from truetally.source.rollups.reads import chunks_of, id_batches, read_raw

_FACETS = 32


async def affected_owners(
    source: Collection[Document], definition: Definition, span: Span, owners: Sequence[Document]
) -> set[int]:
    """The places of the filters that a changed document passed, before the span or after it."""
    affected: set[int] = set()
    async for ids in _changed_ids(source, definition, span):
        for at in (span.through, span.earlier_for(source.name)):
            others = [place for place in range(len(owners)) if place not in affected]
            affected.update(await _passed(source, ids, at, owners, others))
    return affected


async def _changed_ids(
    source: Collection[Document], definition: Definition, span: Span
) -> AsyncIterator[list[Any]]:
    """Those of the source's own changes, and of the documents that join a changed one."""
    for ids in chunks_of(span.ids(source.name)):
        yield ids
    for join in joins(definition):
        field = top_field(join.foreign_field)
        keys: list[Document] = [{"$replaceWith": {field: f"${field}"}}]
        async with aclosing(
            both_sides(source.database[join.collection], span, keys, None)
        ) as sides:
            async for before, after in sides:
                async for ids in id_batches(source, joined_ids(join, before + after), span.through):
                    yield ids


async def _passed(
    source: Collection[Document],
    ids: list[Any],
    at: ClusterTime,
    owners: Sequence[Document],
    places: list[int],
) -> list[int]:
    """Many owners are tested in groups, and only a group that is hit is looked into."""
    groups = [group for start in range(_FACETS) if (group := places[start::_FACETS])]
    if not groups:
        return []
    facets = {
        str(number): [{"$match": {"$or": [owners[it] for it in group]}}, {"$count": "n"}]
        for number, group in enumerate(groups)
    }
    [counts] = await read_raw(source, [{"$match": id_selector(ids)}, {"$facet": facets}], at)
    passed = []
    for group in (group for number, group in enumerate(groups) if counts[str(number)]):
        passed += group if len(group) == 1 else await _passed(source, ids, at, owners, group)
    return passed
