"""A rollup's stored rows, and the rows that the changes since its position make of them."""

import time
from dataclasses import dataclass, replace

import bson
from pymongo.errors import DocumentTooLarge

from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.queries import Document
from truetally.reader.change_buffer import BufferedRange
from truetally.rollup.answering import Overlay
from truetally.rollup.deltas import UNPLACED
from truetally.rollup.rows import RowsDamaged
from truetally.source.rollups.changes import count_changes, is_touched
from truetally.source.rollups.counts import Counts, DeltaTooLarge
from truetally.store.identity import identity_of, same_identity
from truetally.store.rollups import updates
from truetally.store.rollups.records import ROLLUPS, Rollup
from truetally.store.rollups.rows import Standing
from truetally.store.store import DatabaseStore

# The changed rows travel with each answer's pipeline.
_MAX_OVERLAY_BYTES = 8 << 20
_ID_BYTES = 50
# After this long the projector has probably folded them, and the snapshot is getting old.
_OVERLAY_SECONDS = 1.0


@dataclass(frozen=True)
class Tail:
    """The rows at `read_at` with the overlay are exact at `at`, since nothing changed between.

    `version` stays the same object for as long as answers do.
    """

    rollup: Rollup
    cursor_id: object
    version: object
    position: ClusterTime
    at: ClusterTime
    read_at: ClusterTime
    overlay: Overlay
    overlay_bytes: int
    is_folded: bool  # the rows lack nothing, at `read_at` and at any later time up to `at`
    has_unplaced: bool
    made_at: float

    def carried_to(self, buffered: BufferedRange) -> Tail | None:
        """None if anything may have changed."""
        if buffered.cursor_id is not self.cursor_id or self.at < buffered.start:
            return None
        if buffered.at < self.at or (buffered.at == self.at and buffered.horizon is None):
            return self
        watched = {ROLLUPS, *self.rollup.pinned.values()}
        if any(event.collection in watched for event in buffered.span(self.at).events):
            return None
        return replace(
            self, at=buffered.at, read_at=buffered.at if self.is_folded else self.read_at
        )

    def leads_to(self, position: ClusterTime, buffered: BufferedRange) -> bool:
        """Whether the rows are still those that the overlay was made for."""
        is_known = buffered.cursor_id is self.cursor_id and buffered.start <= self.at <= buffered.at
        return is_known and position == self.position

    def suits(self, is_repeatable: bool) -> bool:
        """Whether a new answer may be read at `read_at`."""
        is_recent = time.monotonic() - self.made_at < _OVERLAY_SECONDS
        return self.is_folded or (is_recent and (is_repeatable or self.read_at == self.at))


async def read_tail(
    store: DatabaseStore,
    rollup: Rollup,
    standing: Standing,
    buffered: BufferedRange,
    last: Tail | None,
) -> Tail:
    """While the position stands still, it goes on from the `last` tail. Raises Unprovable."""
    position, at = standing.time, buffered.at
    if position is None:
        raise Unprovable(FallbackReason.STALE)
    unchanged = last and last.carried_to(buffered)
    version = unchanged.version if unchanged and unchanged.at == at else object()
    if not (last and last.leads_to(position, buffered)):
        last = None
    span = buffered.span(last.at if last else position)
    if position > at or span.replaces(*rollup.pinned.values()):
        raise Unprovable(FallbackReason.SOURCE_CHANGED)
    overlay, size = (last.overlay, last.overlay_bytes) if last else ({}, 0)
    has_changed = is_touched(rollup.definition, span)
    if has_changed:
        with buffered.in_time():
            changed = await _changed_rows(store, rollup, span, updates.Before(at, overlay))
        size += sum(_size(row) - _size(overlay.get(it)) for it, row in changed.items())
        overlay = {**overlay, **changed}
        if size + _ID_BYTES * len(overlay) > _MAX_OVERLAY_BYTES:
            raise Unprovable(FallbackReason.STREAM_BEHIND)
    return Tail(
        rollup,
        buffered.cursor_id,
        version,
        position,
        at=at,
        read_at=at,
        overlay=overlay,
        overlay_bytes=size,
        is_folded=not has_changed and (last is None or last.is_folded),
        has_unplaced=bool(overlay.get(UNPLACED.id(), standing.has_unplaced)),
        made_at=time.monotonic(),
    )


async def require_identity(store: DatabaseStore, rollup: Rollup) -> None:
    """A restored or copied collection has another identity, and no event says so."""
    if not same_identity(rollup.identity, await identity_of(store, rollup.pinned)):
        raise Unprovable(FallbackReason.SOURCE_CHANGED)


async def _changed_rows(
    store: DatabaseStore, rollup: Rollup, span: Span, before: updates.Before
) -> Overlay:
    counts = Counts(store.database, rollup.layout)
    try:
        delta = await count_changes(counts, span, store.config.max_fold_rows)
        update = await updates.after_delta(store, rollup, delta, before, (counts, span.through))
        return update.rows
    except DeltaTooLarge, DocumentTooLarge:
        raise Unprovable(FallbackReason.STREAM_BEHIND) from None
    except RowsDamaged:
        raise Unprovable(FallbackReason.STALE) from None


def _size(row: Document | None) -> int:
    return len(bson.encode(row)) if row else 0
