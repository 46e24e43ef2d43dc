"""The rows that a delta makes of the stored ones. The fold, a build and a reader all use this."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document
from truetally.rollup.answering import Overlay
from truetally.rollup.deltas import Change, Delta, RowKey
from truetally.rollup.dependencies import documents_of
from truetally.rollup.rows import Row, RowsDamaged, State
from truetally.source.rollups.counts import Counts
from truetally.source.rollups.reads import id_batches
from truetally.store.rollups import rows as stored_rows
from truetally.store.rollups.records import Rollup
from truetally.store.store import DatabaseStore

_ROWS_PER_REFILL = 200
# More rows than this are worked out away from an event loop.
_FEW = 100


class Update(NamedTuple):
    rows: Overlay
    stored: frozenset[bytes]  # the ids of those that exist now


class Before(NamedTuple):
    """The rows to start from: those stored at a time, with an overlay."""

    at: ClusterTime
    overlay: Overlay = MappingProxyType({})


async def after_delta(
    store: DatabaseStore,
    rollup: Rollup,
    delta: Delta,
    before: Before,
    source: tuple[Counts, ClusterTime],
) -> Update:
    """`source` counts the documents that the rows are to hold, at their new time.

    Raises RowsDamaged.
    """

    async def read_states(ids: Collection[bytes]) -> dict[bytes, State]:
        unknown = [it for it in ids if it not in before.overlay]
        known = {it: row["state"] for it in ids if (row := before.overlay.get(it))}
        return known | await stored_rows.read_states(store, rollup, unknown, before.at)

    compute = store.driver.compute if len(delta) > _FEW else _at_once
    changes = await compute(lambda: {key.id(): (key, it) for key, it in delta.changes()})
    states = await read_states(changes)
    rows, page_ids = await compute(_applied, rollup, changes, states)
    states |= await read_states(page_ids)
    exhausted = [row for row in rows if row.is_exhausted]
    for start in range(0, len(exhausted), _ROWS_PER_REFILL):
        await _refill(exhausted[start : start + _ROWS_PER_REFILL], *source)
    documents = await compute(lambda: dict(it for row in rows for it in row.documents(states)))
    return Update(documents, frozenset(states))


def _applied(
    rollup: Rollup, changes: Mapping[bytes, tuple[RowKey, Change]], states: Mapping[bytes, State]
) -> tuple[list[Row], list[bytes]]:
    rows, page_ids = [], []
    for row_id, (key, change) in changes.items():
        row = Row(rollup.layout, key, states.get(row_id))
        page_ids += row.apply(change)
        rows.append(row)
    return rows, page_ids


async def _refill(rows: list[Row], counts: Counts, at: ClusterTime) -> None:
    """All of a row's kept minima or maxima were deleted, so its own documents are read again."""
    layout = counts.layout
    recounted = {row.key: Row(layout, row.key, None) for row in rows}
    filters = [documents_of(layout.definition, row.key) for row in rows]
    chosen: list[Document] = [{"$match": {"$or": filters}}] if all(filters) else []
    async for ids in id_batches(counts.source, chosen, at):
        delta = Delta(layout)
        delta.add(await counts.of_ids(ids, counts.stored_at(at)))
        for key, change in delta.changes():
            if row := recounted.get(key):
                row.apply(change)
                row.forget_members()
    for row in rows:
        if recounted[row.key].count != row.count:
            raise RowsDamaged
        row.take_extremes(recounted[row.key])


async def _at_once[T](function: Callable[..., T], *arguments: Any) -> T:
    return function(*arguments)
