"""Commits a span for every projection at once, and gets each past whatever cannot be folded."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from pymongo.errors import PyMongoError

from truetally.core.errors import LeaseLost, NotInitialised, TruetallyError, UnsupportedFormat
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Event, Span, span_of
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import (
    is_outage,
    is_snapshot_lost,
    is_too_large,
    is_unexplained,
)
from truetally.mongo.queries import Document, Session
from truetally.mongo.topology import Window
from truetally.mongo.watches import Watch
from truetally.projector.health import Health
from truetally.projector.images import span_from_images
from truetally.projector.projection import Definitions, Projection, StartOver, TooManyRows, Write
from truetally.projector.term import Term
from truetally.projector.windows import take_window
from truetally.store import metrics, position

log = logging.getLogger("truetally.projector")

# A fold that fails this often in a row, for no known reason, is replaced by a recount.
TRIES = 5
_ENDS_TERM = (LeaseLost, NotInitialised, UnsupportedFormat)


class Reopen(Exception):
    """The times or the projections are no longer those that the stream was opened for."""


class Folder:
    def __init__(self, term: Term, definitions: Sequence[Definitions], health: Health) -> None:
        self._term = term
        self._store = term.store
        self._definitions = definitions
        self._health = health
        self._projections: dict[str, Projection] = {}
        self._times: dict[str, ClusterTime] = {}
        self._failures: Counter[str] = Counter()
        # The one whose step is under way, and so to blame for an error.
        self._current: Projection | None = None
        # Whether one could not be started, and is left out.
        self.is_partial = False
        self._primary: object = None

    @property
    def watches(self) -> list[Watch]:
        return [watch for it in self._projections.values() for watch in it.watches]

    def start(self) -> ClusterTime:
        """Finds a time that can be trusted for each projection, and returns the earliest."""
        self._primary = self._current_primary()
        listed = run_sync(self._store.now())
        projections = [it for kind in self._definitions for it in kind.projections()]
        stored = run_sync(position.read_position(self._store)).times
        now = run_sync(self._store.now())
        self._projections, self._times, self.is_partial = {}, {}, False
        for projection in projections:
            with self._left_out_on_error(projection):
                self._times[projection.key] = self._trusted(
                    projection, stored.get(projection.key), now
                )
                self._projections[projection.key] = projection
        # No later than the list was read, so that a change to it is not missed.
        return min([listed, *self._times.values()])

    def start_over_through(self, broken_at: ClusterTime, cause: str) -> None:
        """Starts over those that need the stream at the time where it broke."""
        for key, projection in self._projections.items():
            if self._times[key] <= broken_at:
                self._start_over(projection, cause)

    def would_recount(self, events: Sequence[Event], through: ClusterTime) -> bool:
        return any(
            self._projections[key].is_cheaper_to_recount(span_of(events, at, through, None))
            for key, at in self._times.items()
            if at < through
        )

    def fold(self, events: Sequence[Event], window: Window, token: Document | None) -> None:
        horizon = window.horizon if run_sync(self._store.topology()).is_sharded else None
        with self._term.folding, self._recovering():
            self._fold(partial(span_of, events, horizon=horizon), window.at, token)
        self._failures.clear()
        metrics.FOLDED_EVENTS.inc(len(events))

    def _fold(
        self,
        span_between: Callable[[ClusterTime, ClusterTime], Span],
        through: ClusterTime,
        token: Document | None,
    ) -> None:
        spans = {key: span_between(at, through) for key, at in self._times.items() if at < through}
        if not spans:
            return
        if self._has_committed(spans, token):
            return
        if middle := span_between(min(self._times.values()), through).middle():
            self._fold(span_between, middle, None)
            self._fold(span_between, through, token)
            return
        # Alone, so that only those that do not fit give up.
        for key, span in spans.items():
            if len(spans) == 1 or not self._has_committed({key: span}, token):
                self._current = projection = self._projections[key]
                self._commit({key: span}, {key: projection.give_up(span)}, token)

    def _has_committed(self, spans: Mapping[str, Span], token: Document | None) -> bool:
        """False if the spans are too large for one transaction."""
        writes, started = {}, time.perf_counter()
        try:
            for key, span in spans.items():
                self._current = projection = self._projections[key]
                if span.has_late_events:
                    projection.check(span.after)
                if span.events:
                    writes[key] = projection.prepare(span)
            self._commit(spans, writes, token)
        except (TooManyRows, PyMongoError) as error:
            if isinstance(error, PyMongoError) and not is_too_large(error):
                raise
            return False
        metrics.FOLD_SECONDS.observe(time.perf_counter() - started)
        return True

    def _commit(
        self, spans: Mapping[str, Span], writes: Mapping[str, Write], token: Document | None
    ) -> None:
        after = {key: span.after for key, span in spans.items()}
        [through] = {span.through for span in spans.values()}

        def work(session: Session) -> None:
            if not run_sync(position.advance(self._store, session, after, through, token)):
                raise Reopen
            # A restore may have kept the position and undone the changes that were counted.
            if writes and self._current_primary() != self._primary:
                raise Reopen
            for key, write in writes.items():
                self._current = self._projections[key]
                write(session)

        self._term.transact(work)
        for key, span in spans.items():
            self._times[key] = through
            self._projections[key].committed(span)

    def _current_primary(self) -> object:
        """None on shards, where a router does not tell."""
        topology = run_sync(self._store.topology())
        if topology.is_sharded:
            return None
        window = run_sync(topology.window([self._store.projector.name], 0))
        return window and window.primary

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        self._current = None
        try:
            yield
        except (Reopen, *_ENDS_TERM):
            raise
        except Exception as error:
            projection = self._current
            if projection is None:
                raise
            if not (is_snapshot_lost(error) and self._has_caught_up_from_images(projection)):
                cause = self._cause_to_start_over(projection, error)
                if cause is None:
                    raise
                self._start_over(projection, cause)
            raise Reopen from error

    def _cause_to_start_over(self, projection: Projection, error: Exception) -> str | None:
        if isinstance(error, StartOver):
            return error.cause
        if is_snapshot_lost(error):
            return "snapshot-too-old"
        if is_too_large(error):
            return "transaction-too-large"
        if not is_unexplained(error):
            return None
        self._failures[projection.key] += 1
        if self._failures[projection.key] < TRIES:
            return None
        log.warning("the stream cannot be folded from here", exc_info=error)
        return "stream-stalled"

    def _has_caught_up_from_images(self, projection: Projection) -> bool:
        span = span_from_images(self._term, projection.watches, self._times[projection.key])
        try:
            return span is not None and self._has_committed({projection.key: span}, None)
        except (StartOver, PyMongoError) as error:
            if isinstance(error, PyMongoError) and not is_snapshot_lost(error):
                raise
            return False

    def _trusted(
        self, projection: Projection, at: ClusterTime | None, now: ClusterTime
    ) -> ClusterTime:
        try:
            projection.check(at)
        except StartOver as reason:
            return self._start_over(projection, reason.cause)
        if at is None or at > now:
            return self._start_over(projection, "foreign-position" if at else "first-start")
        return at

    def _start_over(self, projection: Projection, cause: str) -> ClusterTime:
        """It has no time in between, so nothing is served, and a crash there leads here again."""
        store, key = self._store, projection.key
        log.info("starting over; the counts will be rebuilt", extra={"cause": cause, "key": key})
        metrics.RESTARTS.labels(cause).inc()
        self._term.note_position(0)
        self._failures.pop(key, None)

        def commit(write: Write, at: ClusterTime | None, session: Session) -> None:
            write(session)
            run_sync(position.set_time(store, session, key, at))

        if key in run_sync(position.read_position(store)).times:
            self._term.transact(partial(commit, partial(projection.invalidate, cause), None))
        now, write = projection.begin(cause)
        # On shards, a count at that time could miss a transaction that is still prepared.
        while not take_window(self._term, []):
            self._term.check()
        self._term.transact(partial(commit, write, now))
        projection.committed(None)
        return now

    @contextmanager
    def _left_out_on_error(self, projection: Projection) -> Iterator[None]:
        """One definition's trouble, such as a view in place of its source, stops no other."""
        try:
            yield
        except (TruetallyError, PyMongoError) as error:
            if isinstance(error, _ENDS_TERM) or is_outage(error):
                raise
            self._health.report(projection.key, error)
            self.is_partial = True
        else:
            self._health.note_success(projection.key)
