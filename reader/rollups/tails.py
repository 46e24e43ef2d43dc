"""A rollup's stored rows, and the rows that the changes since its position make of them."""

import time
from dataclasses import dataclass, replace

import bson

from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.reader.change_buffer import BufferedRange
from truetally.rollup.answering import Overlay
from truetally.rollup.deltas import UNPLACED
from truetally.rollup.rows import RowsDamaged
from truetally.source.ranges import EVERYTHING
from truetally.source.rollups.changes import is_touched
from truetally.source.rollups.counts import DeltaTooLarge
from truetally.store.identity import identity_of, same_identity
from truetally.store.rollups import updates
from truetally.store.rollups.records import ROLLUPS, Rollup
from truetally.store.rollups.rows import Standing
from truetally.store.store import DatabaseStore

# The changed rows travel with each answer's pipeline.
_MAX_OVERLAY_BYTES = 4 << 20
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
    at: ClusterTime
    read_at: ClusterTime
    overlay: Overlay
    is_folded: bool  # the rows lack nothing, at `read_at` and at any later time up to `at`
    has_unplaced: bool
    made_at: float

    def carried_to(self, buffered: BufferedRange) -> "Tail | None":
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

    def suits(self, is_repeatable: bool) -> bool:
        """Whether a new answer may be read at `read_at`."""
        is_recent = time.monotonic() - self.made_at < _OVERLAY_SECONDS
        return self.is_folded or (is_recent and (is_repeatable or self.read_at == self.at))


async def read_tail(
    store: DatabaseStore,
    rollup: Rollup,
    standing: Standing,
    buffered: BufferedRange,
    version: object,
) -> Tail:
    """Raises Unprovable."""
    if standing.time is None:
        raise Unprovable(FallbackReason.STALE)
    span, at = buffered.span(standing.time), buffered.at
    if standing.time > at or span.replaces(*rollup.pinned.values()):
        raise Unprovable(FallbackReason.SOURCE_CHANGED)
    is_folded = not is_touched(rollup.definition, span)
    overlay: Overlay = {}
    if not is_folded:
        limit = store.config.max_fold_rows
        try:
            with buffered.in_time():
                overlay = (
                    await updates.after_span(store, rollup, EVERYTHING, span, at, limit)
                ).rows
        except DeltaTooLarge:
            raise Unprovable(FallbackReason.STREAM_BEHIND) from None
        except RowsDamaged:
            raise Unprovable(FallbackReason.STALE) from None
        overlay = _for_answers(overlay)
    has_unplaced = bool(overlay.get(UNPLACED.id(), standing.has_unplaced))
    return Tail(
        rollup,
        buffered.cursor_id,
        version,
        at,
        at,
        overlay,
        is_folded,
        has_unplaced,
        time.monotonic(),
    )


async def require_identity(store: DatabaseStore, rollup: Rollup) -> None:
    """A restored or copied collection has another identity, and no event says so."""
    if not same_identity(rollup.identity, await identity_of(store, rollup.pinned)):
        raise Unprovable(FallbackReason.SOURCE_CHANGED)


def _for_answers(rows: Overlay) -> Overlay:
    kept = {
        row_id: row and {name: value for name, value in row.items() if name != "state"}
        for row_id, row in rows.items()
    }
    if sum(len(bson.encode(row or {})) + 50 for row in kept.values()) > _MAX_OVERLAY_BYTES:
        raise Unprovable(FallbackReason.STREAM_BEHIND)
    return kept
