"""A reader's own change cursor: one per process, shared by every request."""

import time
from bisect import bisect_right
from collections import defaultdict
from operator import itemgetter
from typing import NamedTuple

from pymongo.errors import PyMongoError

from truetally.core.deltas import Change
from truetally.core.lifecycle import FallbackReason
from truetally.core.times import NEVER, ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import is_denied
from truetally.mongo.queries import Document
from truetally.store import clock, shards
from truetally.store.controls import Position
from truetally.store.cursor import Cursor, Event, StreamBroken, weight
from truetally.store.rounds import Rounds
from truetally.store.schema import identity, require_format, same_identity
from truetally.store.store import Store

Buffer = dict[str, list[Event]]

_TIME = itemgetter(0)
_IDLE_SECONDS = 30.0
_DENIED_SECONDS = 5.0
_PEEK_SECONDS = 1.0
_ROUTED_PEEK_SECONDS = 0.25


class Unprovable(Exception):
    """The rows cannot be proved current, so the bundle is calculated live."""

    def __init__(self, reason: FallbackReason) -> None:
        super().__init__(reason)
        self.reason = reason


class Moment(NamedTuple):
    """Knows every event in (start, at]. `gap` says why it knows none before."""

    at: ClusterTime
    start: ClusterTime
    gap: FallbackReason
    controls_changed: ClusterTime
    identity: Document | None
    buffers: tuple[Buffer, Buffer]
    # On a sharded cluster: the end of the events that the snapshot at `at` may already hold.
    horizon: ClusterTime = 0

    def late_events(self, tenant: str) -> list[Event]:
        return self._replace(at=self.horizon).events(tenant, self.at)

    def events(self, tenant: str, after: ClusterTime) -> list[Event]:
        """The tenant's events in (after, at]."""
        if after < self.start:
            raise Unprovable(self.gap)
        found: list[Event] = []
        for buffer in self.buffers:
            events = buffer.get(tenant)
            if events and events[-1].time > after:
                first = bisect_right(events, after, key=_TIME)
                found += events[first : bisect_right(events, self.at, key=_TIME)]
        return found


class Feed:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._patience = store.config.catch_up_seconds
        self._rounds: Rounds[Moment | None] = Rounds(store.driver)
        self._cursor: Cursor | None = None
        self._moment: Moment | None = None
        self._newer_start: ClusterTime = 0
        self._newer_bytes = 0
        self._behind_bytes = 0
        self._used_at = 0.0
        self._denied_until = 0.0
        self._confirmed: tuple[float, Moment] | None = None

    async def catch_up(self) -> Moment:
        """A moment that includes every write acknowledged before this call."""
        # A round that only peeked gives None, and proves nothing.
        while (moment := await self._rounds.join(self._round)) is None:
            pass
        return moment

    async def peek(self) -> Moment:
        """A recent moment, for frequent polling. It may lack a write that is acknowledged.

        With several members or shards, `catch_up` makes the servers write, and this seldom does.
        """
        if self._confirmed and self._cursor:
            age, moment = time.monotonic() - self._confirmed[0], self._confirmed[1]
            if self._cursor.is_routed:
                if age < _ROUTED_PEEK_SECONDS:
                    return moment
            elif age < _PEEK_SECONDS:
                await self._rounds.join(self._glance)
                if self._cursor and self._moment:
                    return self._moment
        return await self.catch_up()

    async def close(self) -> None:
        cursor, self._cursor = self._cursor, None
        if cursor:
            await cursor.close()

    async def _glance(self) -> None:
        cursor = self._cursor
        try:
            if cursor:
                self._absorb(await cursor.poll(cursor.server_time + 1), cursor.through)
                self._behind_bytes = 0
        except BaseException as error:
            # The next round opens a cursor at the same place, and deals with the cause.
            await self.close()
            if not isinstance(error, StreamBroken | PyMongoError):
                raise

    async def _round(self) -> Moment:
        if time.monotonic() < self._denied_until:
            raise Unprovable(FallbackReason.STREAM_UNAVAILABLE)
        try:
            try:
                return await self._advance(await self._opened())
            except StreamBroken as broken:
                lost = broken.cause == "history-lost"
                await self._start_over(
                    FallbackReason.STREAM_UNAVAILABLE if lost else FallbackReason.SOURCE_CHANGED
                )
                return await self._advance(await self._opened())
        except Unprovable:
            raise
        except BaseException as error:
            await self.close()
            if isinstance(error, PyMongoError) and is_denied(error):
                self._denied_until = time.monotonic() + _DENIED_SECONDS
            elif not isinstance(error, StreamBroken):
                raise
            raise Unprovable(FallbackReason.STREAM_UNAVAILABLE) from error

    async def _opened(self) -> Cursor:
        if self._behind_bytes or time.monotonic() - self._used_at > _IDLE_SECONDS:
            await self._skip_what_is_folded()
        self._used_at = time.monotonic()
        if self._cursor is None:
            assert self._moment
            found = await identity(self._store)
            if self._moment.at > await clock.now(self._store):
                raise StreamBroken("foreign-position")
            if not same_identity(self._moment.identity or found, found):
                raise StreamBroken("source-changed")
            self._moment = self._moment._replace(identity=self._moment.identity or found)
            cursor = Cursor(self._store, self._moment.at)
            await cursor.open()
            self._cursor = cursor
        return self._cursor

    async def _skip_what_is_folded(self) -> None:
        """Reading the rows again is cheaper than reading a backlog that they already hold."""
        if self._moment is None:
            await require_format(self._store)
        position = Position.parse(
            await maybe_await(self._store.control.find_one({"_id": "position"}))
        )
        if position.time and (self._moment is None or position.time > self._moment.at):
            await self._start_over(FallbackReason.STREAM_BEHIND, position.time)
        elif self._moment is None or self._behind_bytes > self._store.config.max_buffer_bytes:
            await self._start_over(FallbackReason.STREAM_BEHIND)

    async def _start_over(self, gap: FallbackReason, start: ClusterTime = NEVER) -> None:
        """Forgets all. Reads are live until the projector's position has passed the new start."""
        await self.close()
        start = min(start, await clock.now(self._store))
        self._moment = Moment(start, start, gap, 0, None, ({}, defaultdict(list)))
        self._newer_start, self._newer_bytes, self._behind_bytes = start, 0, 0

    async def _advance(self, cursor: Cursor) -> Moment:
        if clock.is_sole_member(self._store):
            # Alone, the server's next reply says how far it has committed: one round trip fewer.
            return await self._drain(cursor, None)
        if not cursor.is_routed:
            moment = await self._drain(cursor, await clock.now(self._store))
        elif window := await shards.settle(self._store, time.monotonic() + self._patience):
            moment = await self._drain(cursor, window.horizon)
            await cursor.require_identity(moment.identity)
            moment = moment._replace(at=window.at, horizon=window.horizon)
        else:
            raise Unprovable(FallbackReason.PENDING_WRITES)
        self._confirmed = time.monotonic(), moment
        return moment

    async def _drain(self, cursor: Cursor, target: ClusterTime | None) -> Moment:
        deadline = time.monotonic() + self._patience
        last_reply = cursor.server_time
        while True:
            events = await cursor.poll(last_reply if target is None else target)
            moment = self._absorb(events, cursor.through)
            if target is None and (cursor.is_drained or cursor.server_time != last_reply):
                target = cursor.server_time
                if target < cursor.through:
                    raise StreamBroken("foreign-position")
            if target is not None and cursor.through >= target:
                self._behind_bytes = 0
                return moment
            if time.monotonic() > deadline:
                self._behind_bytes += 1
                if cursor.is_drained:
                    # A cursor outlives a step-down, on a member that may be cut off.
                    await self.close()
                raise Unprovable(FallbackReason.STREAM_BEHIND)

    def _absorb(self, events: list[Event], through: ClusterTime) -> Moment:
        moment = self._moment
        assert moment
        if not events and through == moment.at:
            return moment
        newer, controls_changed = moment.buffers[1], moment.controls_changed
        for event in events:
            if isinstance(event, Change):
                for tenant in {image.tenant for image in (event.before, event.after) if image}:
                    newer[tenant].append(event)
            elif event.kind == "fleet":
                controls_changed = event.time
            else:
                newer[event.tenant].append(event)
        size = sum(map(weight, events))
        self._newer_bytes += size
        self._behind_bytes += size
        moment = moment._replace(at=through, controls_changed=controls_changed)
        if self._newer_bytes > self._store.config.max_buffer_bytes // 2:
            moment = moment._replace(
                start=self._newer_start,
                gap=FallbackReason.STREAM_BEHIND,
                buffers=(newer, defaultdict(list)),
            )
            self._newer_start, self._newer_bytes = through, 0
        self._moment = moment
        return moment
