"""Decides when recounting everything is faster than reading a backlog's images."""

from truetally.core.times import SECOND, ClusterTime, to_timestamp
from truetally.mongo.queries import Document
from truetally.store.cursor import token_time
from truetally.store.store import Store

# An event with images costs about as much as recounting this many documents.
_DOCUMENTS_PER_EVENT = 6
# A tenant's reconcile has a fixed cost of about this many events.
_EVENTS_PER_TENANT = 300


class Backlog:
    """Counts updates and deletes only. Inserts need no image look-up, so they fold quickly."""

    def __init__(self, store: Store, start: ClusterTime) -> None:
        self._store = store
        self._first = start
        self._seen = 0
        self._threshold: int | None = None
        self._is_ruled_out = False

    def is_worth_skipping(self, events: int, through: ClusterTime, now: ClusterTime) -> bool:
        """Called after each full batch, with the number of updates and deletes in it."""
        self._seen += events
        if self._is_ruled_out or not events:
            return False
        # The rate so far is a cheap guess that usually spares the exact count.
        seconds_read = (through - self._first) // SECOND + 1
        guess = self._seen * ((now - through) // SECOND + 1) // seconds_read
        if self._threshold is None:
            self._threshold = self._break_even()
        if guess < self._threshold:
            return False
        self._is_ruled_out = True
        return self._count(through, now, self._threshold) >= self._threshold

    def _break_even(self) -> int:
        store = self._store
        recount = store.source.estimated_document_count() // _DOCUMENTS_PER_EVENT
        recount += store.tenants.estimated_document_count() * _EVENTS_PER_TENANT
        return max(recount, store.config.min_skip_events)

    def _count(self, after: ClusterTime, until: ClusterTime, enough: int) -> int:
        pipeline: list[Document] = [
            {"$match": {"operationType": {"$in": ["update", "replace", "delete"]}}},
            {"$project": {"_id": 1}},
        ]
        with self._store.source.watch(
            pipeline,
            start_at_operation_time=to_timestamp(after),
            max_await_time_ms=200,
            batch_size=min(enough, 10_000),
        ) as stream:
            count = empty = 0
            # Through mongos the first batch is always empty.
            while count < enough and empty < 2:
                event = stream.try_next()
                # Under steady writes no batch is empty, and what comes after `until` is no backlog.
                if event and token_time(event["_id"]) > until:
                    break
                count, empty = (count + 1, 0) if event else (count, empty + 1)
            return count
