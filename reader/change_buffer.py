"""A reader's one change cursor, and the recent events that it gave.

What a reader remembers is valid only while one server cursor lives. Any failure ends the cursor,
and the next one starts from the stored position under a new `cursor_id`.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import pymongo
from pymongo.errors import OperationFailure, PyMongoError

from truetally.core.errors import UnsupportedServer
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.changes import EVENT_BYTES, Event, Span, span_of
from truetally.mongo.cursor import Cursor, StreamBroken
from truetally.mongo.driver import Gate
from truetally.mongo.failures import (
    is_before_a_catalog_change,
    is_denied,
    is_snapshot_lost,
    is_unexplained,
)
from truetally.mongo.topology import Topology, Window
from truetally.mongo.watches import Watch
from truetally.reader.coalescer import Coalescer
from truetally.store.position import position_at
from truetally.store.store import DatabaseStore

# After this long unused, the rows probably hold most of what the cursor has yet to read.
_IDLE_SECONDS = 30.0
_REFUSED_SECONDS = 5.0
# A batch that is under way at the deadline may take this share of `catch_up_seconds` more.
_GRACE = 0.5


class BufferedRange(NamedTuple):
    """Knows every change in (start, at]. `gap` says why it knows none before.

    `at` is at or after every write that was acknowledged when the request arrived. `cursor_id`
    changes whenever what was learnt from earlier ranges must be dropped.
    """

    at: ClusterTime
    horizon: ClusterTime | None
    start: ClusterTime
    gap: FallbackReason
    events: Sequence[Event]
    cursor_id: object
    watches: Mapping[str, Sequence[Watch]]
    deadline: float

    def span(self, after: ClusterTime) -> Span:
        if after < self.start:
            raise Unprovable(self.gap)
        return span_of(self.events, after, self.at, self.horizon)

    @contextmanager
    def in_time(self) -> Iterator[None]:
        """Wrap the reads of a span's documents in this."""
        try:
            with _within(self.deadline):
                yield
        except PyMongoError as error:
            if self.horizon is not None and is_before_a_catalog_change(error):
                raise Unprovable(FallbackReason.STREAM_BEHIND) from error
            raise


@contextmanager
def _within(deadline: float) -> Iterator[None]:
    """Running out of time, or out of the snapshot window, makes the answer live."""
    try:
        with pymongo.timeout(max(deadline - time.monotonic(), 0.001)):
            yield
    except PyMongoError as error:
        if error.timeout or is_snapshot_lost(error):
            raise Unprovable(FallbackReason.STREAM_BEHIND) from error
        raise


@dataclass
class _Open:
    cursor: Cursor
    watches: Mapping[str, Sequence[Watch]]
    primary: object
    start: ClusterTime
    gap: FallbackReason
    id: object = field(default_factory=object)
    events: list[Event] = field(default_factory=list)
    has_caught_up: bool = False
    # Past this `time.monotonic`, ask whether the position has overtaken the cursor.
    trusted_until: float = 0.0


class ChangeBuffer:
    def __init__(self, store: DatabaseStore, gate: Gate) -> None:
        self._store = store
        self._coalescer: Coalescer[BufferedRange] = Coalescer(gate)
        self._open: _Open | None = None
        self._refused_until = 0.0
        # No cursor can be read from this time or before, for this reason.
        self._unreachable: tuple[ClusterTime, FallbackReason] = 0, FallbackReason.STREAM_BEHIND

    async def catch_up(self, watches: Mapping[str, Sequence[Watch]]) -> BufferedRange:
        """`watches` are by key of the position. A new mapping opens a new cursor."""
        return await self._coalescer.join(lambda: self._prove(watches))

    async def close(self) -> None:
        opened, self._open = self._open, None
        if opened:
            await opened.cursor.close()

    async def _prove(self, watches: Mapping[str, Sequence[Watch]]) -> BufferedRange:
        if time.monotonic() < self._refused_until:
            raise Unprovable(FallbackReason.STREAM_UNAVAILABLE)
        deadline = time.monotonic() + self._store.config.catch_up_seconds
        # The second try has a new cursor.
        for _ in range(2):
            try:
                return await self._advance(watches, deadline)
            except StreamBroken:
                continue
            except (UnsupportedServer, OperationFailure) as error:
                if isinstance(error, UnsupportedServer) or is_denied(error):
                    self._refused_until = time.monotonic() + _REFUSED_SECONDS
                    break
                if not is_unexplained(error) or error.timeout:
                    raise
        raise Unprovable(FallbackReason.STREAM_UNAVAILABLE)

    async def _advance(
        self, watches: Mapping[str, Sequence[Watch]], deadline: float
    ) -> BufferedRange:
        topology = await self._store.topology()
        names = [watch.collection for group in watches.values() for watch in group]
        window = await topology.window(
            [self._store.projector.name, *dict.fromkeys(names)], deadline
        )
        if window is None:
            raise Unprovable(FallbackReason.PENDING_WRITES)
        # Taken out while it changes, so that an exception at any point leaves nothing behind.
        opened, self._open = self._open, None
        try:
            if opened and not await self._is_usable(opened, watches, window):
                await opened.cursor.close()
                opened = None
            opened = opened or await self._new(topology, watches, window)
            has_caught_up = await self._read(opened, window, deadline)
        except BaseException as error:
            if opened:
                self._note_failure(opened, window, error)
                await opened.cursor.close()
            raise
        self._open = opened
        if not has_caught_up:
            raise Unprovable(FallbackReason.STREAM_BEHIND)
        through = opened.cursor.through
        at, horizon = (
            (max(window.at, opened.start), through) if topology.is_sharded else (through, None)
        )
        # Waiting for the time itself is no part of what the counts may take.
        grace = _GRACE * self._store.config.catch_up_seconds
        counts_by = max(deadline, time.monotonic() + grace)
        return BufferedRange(
            at, horizon, opened.start, opened.gap, opened.events, opened.id, watches, counts_by
        )

    async def _is_usable(
        self, opened: _Open, watches: Mapping[str, Sequence[Watch]], window: Window
    ) -> bool:
        # A cursor outlives a step-down, and its end is not seen while there is nothing to read.
        if opened.watches is not watches or opened.primary != window.primary:
            return False
        if time.monotonic() < opened.trusted_until:
            return True
        return min(await self._positions(watches, window), default=0) <= opened.cursor.through

    async def _positions(
        self, watches: Mapping[str, Sequence[Watch]], window: Window
    ) -> list[ClusterTime]:
        # Not the latest: the rows that this request reads may be from before that fold.
        times = (await position_at(self._store, window.at)).times
        return [times[key] for key in watches if key in times]

    async def _new(
        self, topology: Topology, watches: Mapping[str, Sequence[Watch]], window: Window
    ) -> _Open:
        """A cursor at the earliest position that can be reached, or else at the present."""
        unreachable, gap = self._unreachable
        positions = [it for it in await self._positions(watches, window) if it > unreachable]
        start = min([*positions, window.at])
        wanted = [watch for group in watches.values() for watch in group]
        cursor = Cursor(self._store.database, topology, wanted, start)
        return _Open(cursor, watches, window.primary, start, gap)

    async def _read(self, opened: _Open, window: Window, deadline: float) -> bool:
        cursor, config = opened.cursor, self._store.config
        if cursor.through < window.horizon or not cursor.is_open:
            grace = _GRACE * config.catch_up_seconds
            with _within(max(deadline, time.monotonic()) + grace):
                if not cursor.is_open:
                    await cursor.open()
                while cursor.through < window.horizon:
                    opened.events += await cursor.poll(window.horizon)
                    if time.monotonic() > deadline:
                        break
        if len(opened.events) * EVENT_BYTES > config.max_buffer_bytes:
            _drop_older_half(opened, window)
        has_caught_up = cursor.through >= window.horizon
        opened.has_caught_up |= has_caught_up
        opened.trusted_until = time.monotonic() + (_IDLE_SECONDS if has_caught_up else 0)
        return has_caught_up

    def _note_failure(self, opened: _Open, window: Window, error: BaseException) -> None:
        if isinstance(error, StreamBroken):
            is_lost = error.cause == "history-lost"
            gap = FallbackReason.STREAM_UNAVAILABLE if is_lost else FallbackReason.SOURCE_CHANGED
            self._unreachable = opened.cursor.through, gap
        elif isinstance(error, Unprovable) and not opened.has_caught_up:
            self._unreachable = opened.start, FallbackReason.STREAM_BEHIND


def _drop_older_half(opened: _Open, window: Window) -> None:
    """Makes a new list, since earlier ranges still read the old one."""
    start = min(opened.events[len(opened.events) // 2].time, window.at)
    opened.events = [event for event in opened.events if event.time > start]
    opened.start, opened.gap = max(start, opened.start), FallbackReason.STREAM_BEHIND
