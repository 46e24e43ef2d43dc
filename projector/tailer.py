"""Tails the one change stream from the stored position, and decides when to commit."""

import logging
import time
from collections import Counter
from collections.abc import Sequence

from pymongo.errors import OperationFailure

from truetally.core.times import SECOND, ClusterTime
from truetally.mongo.changes import EVENT_BYTES, Event, events_between
from truetally.mongo.cursor import Cursor, StreamBroken
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_unexplained
from truetally.mongo.topology import Window
from truetally.projector.folder import TRIES, Folder, Reopen
from truetally.projector.health import Health
from truetally.projector.projection import Definitions
from truetally.projector.term import Term
from truetally.projector.windows import read_to_horizon, take_window

log = logging.getLogger("truetally.projector")

# Commits are spaced out, since a reader adds the unfolded changes itself.
_COMMIT_SECONDS = 0.25
_BACKLOG_COMMIT_SECONDS = 20.0
# The pause between polls grows with the quiet, since hosted servers ration commands.
_SHORTEST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 0.5
_HURRY_SECONDS = 1.0
_MIN_STILL_SECONDS = 3.0
# A new reader's cursor starts at the position, and so has to scan the last fold's own writes.
_LARGE_FOLD_EVENTS = 1_000
# A backlog is weighed against a recount each time that it has grown by this factor.
_BACKLOG_GROWTH = 1.25
# How long a definition that cannot be started waits for its next try.
_RETRY_SECONDS = 5.0


class Tailer:
    def __init__(self, term: Term, definitions: Sequence[Definitions], health: Health) -> None:
        self._term = term
        self._config = term.store.config
        self._health = health
        self._folder = Folder(term, definitions, health)
        self._list_watches = [watch for it in definitions for watch in it.list_watches]
        self._is_sharded = False
        self._hurried_at = 0.0
        self._was_large_fold = False
        self._weighed_events = 0
        self._failures: Counter[ClusterTime] = Counter()

    def run(self) -> None:
        """Returns when the stream must be opened again."""
        term, folder = self._term, self._folder
        start = folder.start()
        watches = [*folder.watches, *self._list_watches]
        topology = run_sync(term.store.topology())
        self._is_sharded = topology.is_sharded
        cursor = Cursor(term.store.database, topology, watches, start)
        try:
            run_sync(cursor.open())
            term.note_position(start)
            self._health.note_poll(start, is_caught_up=False)
            self._follow(cursor)
        except StreamBroken as broken:
            folder.start_over_through(cursor.through, broken.cause)
        except OperationFailure as error:
            if not self._is_stalled(cursor.through, error):
                raise
            folder.start_over_through(cursor.through, "stream-stalled")
        except Reopen:
            log.debug("opening the stream again")
        finally:
            run_sync(cursor.close())

    def _is_stalled(self, at: ClusterTime, error: OperationFailure) -> bool:
        """Whether the server keeps failing to give the event after this time."""
        if is_unexplained(error):
            self._failures = Counter({at: self._failures[at] + 1})
        return self._failures[at] > TRIES

    def _follow(self, cursor: Cursor) -> None:
        term, config = self._term, self._config
        events: list[Event] = []
        opened_at = moved_at = busy_at = time.monotonic()
        saved_at = opened_at - _COMMIT_SECONDS
        # Lease renewals move the stream on. A cursor outlives a step-down, even on a member that
        # is cut off from the rest, and then stands still without an error.
        while time.monotonic() - moved_at < max(config.lease_seconds, _MIN_STILL_SECONDS):
            term.check()
            term.fold_wanted.clear()
            # Under steady writes no batch is empty, so stop at what the server last reported.
            before, reported = cursor.through, max(cursor.server_time, term.wanted)
            events += run_sync(cursor.poll(reported))
            is_behind = not cursor.is_drained and cursor.server_time - cursor.through > SECOND
            if events or term.wanted > term.position:
                busy_at = time.monotonic()
            if self._is_due(cursor, events, time.monotonic() - saved_at, is_behind):
                events, saved_at = self._commit(cursor, events), time.monotonic()
            if cursor.through > before or not cursor.is_drained:
                moved_at = time.monotonic()
            oldest = events[0].time - 1 if events else cursor.through
            self._health.note_poll(oldest, cursor.is_drained and not events)
            if self._folder.is_partial and time.monotonic() - opened_at > _RETRY_SECONDS:
                return
            if cursor.is_drained:
                self._rest(time.monotonic() - busy_at)

    def _is_due(self, cursor: Cursor, events: list[Event], waited: float, is_behind: bool) -> bool:
        term, config = self._term, self._config
        if len(events) >= min(config.max_fold_events, config.max_fold_bytes // EVENT_BYTES):
            return True
        if term.position < term.wanted and (term.wanted <= cursor.through or cursor.is_drained):
            return True
        if not events:
            # Saving every token would feed the stream with our own commits.
            return waited >= (_COMMIT_SECONDS if self._was_large_fold else config.heartbeat_seconds)
        if len(events) >= max(config.min_skip_events, _BACKLOG_GROWTH * self._weighed_events):
            self._weighed_events = len(events)
            if self._folder.would_recount(events, cursor.through):
                return True
        return waited >= (_BACKLOG_COMMIT_SECONDS if is_behind else _COMMIT_SECONDS)

    def _commit(self, cursor: Cursor, events: list[Event]) -> list[Event]:
        """Returns the events that the next fold needs."""
        window: Window | None = Window(cursor.through, cursor.through)
        if self._is_sharded:
            window = self._read_to_horizon(cursor, events)
        if window is None or window.at <= self._term.position:
            return events
        self._was_large_fold, self._weighed_events = len(events) >= _LARGE_FOLD_EVENTS, 0
        self._folder.fold(events, window, cursor.token)
        self._term.note_position(window.at)
        lists = {watch.collection for watch in self._list_watches}
        if any(event.collection in lists for event in events):
            raise Reopen
        return list(events_between(events, window.at, cursor.through))

    def _read_to_horizon(self, cursor: Cursor, events: list[Event]) -> Window | None:
        """On shards, no earlier time's changes are all known until the stream is there."""

        def take(arrived: list[Event]) -> None:
            events.extend(arrived)
            if len(events) * EVENT_BYTES > self._config.max_fold_bytes:
                raise StreamBroken("backlog")

        window = take_window(self._term, self._folder.watches)
        return window if window and read_to_horizon(self._term, cursor, window, take) else None

    def _rest(self, quiet_seconds: float) -> None:
        longest = min(_LONGEST_PAUSE_SECONDS, self._config.heartbeat_seconds)
        pause = min(max(quiet_seconds / 10, _SHORTEST_PAUSE_SECONDS), longest)
        self._term.fold_wanted.wait(pause)
        # A router holds events back until every shard has passed them, however idle it is.
        if self._is_sharded and time.monotonic() - self._hurried_at > _HURRY_SECONDS:
            self._hurried_at = time.monotonic()
            take_window(self._term, self._folder.watches)
