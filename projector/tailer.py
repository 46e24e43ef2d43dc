"""Tails the change stream from the stored position and decides when to commit."""

import logging
import time
from bisect import bisect_right
from operator import itemgetter

from pymongo.errors import PyMongoError

from truetally.core.classifier import Classifier
from truetally.core.deltas import Change
from truetally.core.times import SECOND, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_too_large
from truetally.mongo.queries import Session
from truetally.projector.backlog import Backlog
from truetally.projector.cuts import Cuts
from truetally.projector.fold import Batch, PositionMoved, TooManyRows, fold
from truetally.projector.fold_ahead import fold_ahead
from truetally.projector.health import Health
from truetally.projector.leader import Leader
from truetally.projector.restart import restart, trusted_position
from truetally.store import metrics
from truetally.store.cursor import Cursor, Event, StreamBroken, weight
from truetally.store.tenants import read_build

log = logging.getLogger("truetally.projector")

_AWAIT_MS = 40
# Commits are spaced out, since a reader adds the unfolded events itself.
_COMMIT_SECONDS = 0.25
_BACKLOG_COMMIT_SECONDS = 20.0
_MIN_STILL_SECONDS = 3.0


class Tailer:
    def __init__(self, leader: Leader, health: Health) -> None:
        self._leader = leader
        self._store = leader.store
        self._health = health
        self._classifier = Classifier(leader.store.catalogue)

    def run(self) -> None:
        """Returns when the stream must be opened again."""
        position = trusted_position(self._leader)
        if position.time is None:
            return
        cursor = Cursor(self._store, position.time, folding=True)
        try:
            run_sync(cursor.open(position.token, _AWAIT_MS))
            self._leader.note_position(position.time)
            self._health.note_poll(position.time, is_caught_up=False)
            self._follow(cursor)
        except StreamBroken as broken:
            restart(self._leader, broken.cause)
            self._leader.needs_repairs.set()
        except PositionMoved:
            log.info("the position was moved; opening the stream there")
        finally:
            run_sync(cursor.close())

    def _follow(self, cursor: Cursor) -> None:
        config, saved, saved_at = self._store.config, cursor.through, time.monotonic()
        events: list[Event] = []
        size, backlog, still_seconds = 0, None, 0.0
        cuts = Cuts(self._store) if cursor.is_routed else None
        is_whole, identity = cuts is None, run_sync(read_build(self._store)).identity
        # Lease renewals move the stream on. A cursor outlives a step-down, even on a member that
        # is cut off from the rest, and then stands still without an error.
        while still_seconds < max(config.lease_seconds, _MIN_STILL_SECONDS):
            self._leader.check()
            # Under steady writes no batch is empty, so stop at what the server last reported.
            before, reported, asked_at = cursor.through, cursor.server_time, time.monotonic()
            arrived = run_sync(cursor.poll(reported))
            is_still = cursor.is_drained and cursor.through == before
            still_seconds = still_seconds + time.monotonic() - asked_at if is_still else 0.0
            events += arrived
            size += sum(map(weight, arrived))
            is_caught_up = cursor.is_drained or cursor.through >= reported
            backlog = None if is_caught_up else self._watch_backlog(backlog, cursor, arrived)
            is_full = len(events) >= config.max_fold_events or size >= config.max_fold_bytes
            through = cursor.through
            if cuts:
                run_sync(cursor.require_identity(identity))
                cuts.look(through, events, not is_whole or self._leader.wanted > saved)
                through = through if is_full and cuts.latest <= saved else cuts.latest
            is_wanted = not is_whole or saved < self._leader.wanted <= through
            if through > saved and (is_full or is_wanted or self._is_due(cursor, events, saved_at)):
                count = bisect_right(events, through, key=itemgetter(0))
                is_whole = cuts is None or through == cuts.latest
                batch = Batch(saved, through, None if cuts else cursor.token, events[:count])
                self._commit(batch, is_whole, cursor.is_routed)
                if cuts and not is_whole:
                    cuts.forget()
                saved, saved_at, events = through, time.monotonic(), events[count:]
                size = sum(map(weight, events))
            self._health.note_poll(
                events[0].time - 1 if events else cursor.through, cursor.is_drained and not events
            )

    def _is_due(self, cursor: Cursor, events: list[Event], saved_at: float) -> bool:
        waited = time.monotonic() - saved_at
        if not events:
            # Saving every token would feed the stream with our own commits.
            return waited >= self._store.config.heartbeat_seconds
        is_behind = not cursor.is_drained and cursor.server_time - cursor.through > SECOND
        return waited >= (_BACKLOG_COMMIT_SECONDS if is_behind else _COMMIT_SECONDS)

    def _watch_backlog(
        self, backlog: Backlog | None, cursor: Cursor, arrived: list[Event]
    ) -> Backlog | None:
        if arrived:
            backlog = backlog or Backlog(self._store, arrived[0].time)
            costly = sum(isinstance(it, Change) and it.before is not None for it in arrived)
            if backlog.is_worth_skipping(costly, cursor.through, cursor.server_time):
                raise StreamBroken("backlog")
        return backlog

    def _commit(self, batch: Batch, is_whole: bool, is_routed: bool) -> None:
        """A position is whole if it lies inside no transaction. On a replica set, all are."""
        started, is_marked = time.perf_counter(), is_whole and is_routed
        try:
            fold_ahead(self._leader, self._classifier, batch)
            self._fold(batch, is_marked, give_up=False)
        except (TooManyRows, PyMongoError) as error:
            if isinstance(error, PyMongoError) and not is_too_large(error):
                raise
            if halves := batch.halves():
                self._commit(halves[0], not is_routed, is_routed)
                self._commit(halves[1], is_whole, is_routed)
                return
            self._fold(batch, is_marked, give_up=True)
        metrics.FOLD_SECONDS.observe(time.perf_counter() - started)
        metrics.FOLDED_EVENTS.inc(len(batch.events))
        if is_whole:
            self._leader.note_position(batch.through)

    def _fold(self, batch: Batch, is_marked: bool, give_up: bool) -> None:
        def work(session: Session) -> bool:
            if is_marked:
                mark = {"$set": {"whole_at": to_timestamp(batch.through)}}
                self._store.control.update_one({"_id": "position"}, mark, session=session)
            return fold(self._store, session, self._classifier, batch, give_up)

        if self._leader.transact(work):
            self._leader.needs_repairs.set()
