"""Rollups of one collection, for which a fold reads the changed documents once."""

from collections.abc import Iterable

from pymongo.database import Database
from pymongo.errors import DocumentTooLarge, OperationFailure

from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.rollup.deltas import Delta, ValueTooLarge
from truetally.source.rollups.changes import count_changes_together
from truetally.source.rollups.counts import Counts, DeltaTooLarge
from truetally.store.rollups.records import Rollup, State


class Siblings:
    def __init__(self, database: Database[Document], builds: Iterable[Rollup]) -> None:
        self._database = database
        self._builds = [
            it for it in builds if it.state is State.FRESH and not it.definition.joined_collections
        ]
        # What has been counted for the span with these ends, and not yet taken. None: count alone.
        self._ends: tuple[ClusterTime, ClusterTime] | None = None
        self._deltas: dict[Rollup, Delta | None] = {}

    def take_delta(self, rollup: Rollup, span: Span, max_rows: int) -> Delta | None:
        """None if the rollup must count for itself. Raises DeltaTooLarge."""
        # On shards, a $facet would gather the documents in one place.
        if rollup not in self._builds or span.has_late_events or span.images is not None:
            return None
        if self._ends != (span.after, span.through):
            self._ends, self._deltas = (span.after, span.through), {}
        if rollup not in self._deltas:
            self._deltas |= self._count(rollup, span, max_rows)
        delta, self._deltas[rollup] = self._deltas[rollup], None
        return delta

    def _count(self, rollup: Rollup, span: Span, max_rows: int) -> dict[Rollup, Delta | None]:
        source = rollup.collection, rollup.is_collated
        builds = [it for it in self._builds if (it.collection, it.is_collated) == source]
        if len(builds) > 1:
            counts = [Counts(self._database, it.layout) for it in builds]
            try:
                deltas = run_sync(count_changes_together(counts, span, max_rows))
                return dict(zip(builds, deltas, strict=True))
            except DeltaTooLarge:
                if span.middle():  # it is then halved for all of them
                    raise
            except OperationFailure, DocumentTooLarge, ValueTooLarge:
                pass  # Alone, only the one that is to blame meets the failure.
        return dict.fromkeys(builds)
