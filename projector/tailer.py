"""Tails the change stream from the stored position and decides when to commit."""

import logging
import time

from pymongo.errors import PyMongoError

from truetally.core.classifier import Classifier
from truetally.core.moves import Change
from truetally.core.times import SECOND
from truetally.projector.backlog import Backlog
from truetally.projector.fold import Batch, PositionMoved, TooManyRows, fold
from truetally.projector.health import Health
from truetally.projector.leader import Leader
from truetally.projector.restart import restart, trusted_position
from truetally.store import metrics
from truetally.store.cursor import Cursor, Event, StreamBroken, weight
from truetally.store.driver import wait
from truetally.store.failures import is_too_large

log = logging.getLogger("truetally.projector")

_AWAIT_MS = 40
# Commits are spaced out, since a reader adds the unfolded events itself.
_COMMIT_SECONDS = 0.25
_BACKLOG_COMMIT_SECONDS = 10.0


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
            wait(cursor.open(position.token, _AWAIT_MS))
            self._leader.note_position(position.time)
            self._health.note_poll(position.time, is_caught_up=False)
            self._follow(cursor)
        except StreamBroken as broken:
            restart(self._leader, broken.cause)
            self._leader.needs_repairs.set()
        except PositionMoved:
            log.info("the position was moved; opening the stream there")
        finally:
            wait(cursor.close())

    def _follow(self, cursor: Cursor) -> None:
        config, saved, saved_at = self._store.config, cursor.through, time.monotonic()
        events: list[Event] = []
        size, backlog = 0, None
        while True:
            self._leader.check()
            arrived = wait(cursor.poll())
            events += arrived
            size += sum(map(weight, arrived))
            if cursor.is_drained:
                backlog = None
            elif arrived:
                backlog = backlog or Backlog(self._store, arrived[0].time)
                self._skip_if_faster(backlog, cursor, arrived)
            waited = time.monotonic() - saved_at
            is_behind = not cursor.is_drained and cursor.server_time - cursor.through > SECOND
            if events:
                is_due = waited >= (_BACKLOG_COMMIT_SECONDS if is_behind else _COMMIT_SECONDS)
            else:
                # Saving every token would feed the stream with our own commits.
                is_due = waited >= config.heartbeat_seconds
            is_full = len(events) >= config.max_fold_events or size >= config.max_fold_bytes
            is_wanted = saved < self._leader.wanted <= cursor.through
            if cursor.through > saved and (is_due or is_full or is_wanted):
                self._commit(Batch(saved, cursor.through, cursor.token, events))
                saved, saved_at, events, size = cursor.through, time.monotonic(), [], 0
            self._health.note_poll(
                events[0].time - 1 if events else cursor.through, cursor.is_drained and not events
            )

    def _skip_if_faster(self, backlog: Backlog, cursor: Cursor, arrived: list[Event]) -> None:
        costly = sum(isinstance(it, Change) and it.before is not None for it in arrived)
        if backlog.is_worth_skipping(costly, cursor.through, cursor.server_time):
            raise StreamBroken("backlog")

    def _commit(self, batch: Batch) -> None:
        started = time.perf_counter()
        try:
            self._fold(batch, give_up=False)
        except (TooManyRows, PyMongoError) as error:
            if isinstance(error, PyMongoError) and not is_too_large(error):
                raise
            if halves := batch.halves():
                self._commit(halves[0])
                return self._commit(halves[1])
            self._fold(batch, give_up=True)
        metrics.FOLD_SECONDS.observe(time.perf_counter() - started)
        metrics.FOLDED_EVENTS.inc(len(batch.events))
        return self._leader.note_position(batch.through)

    def _fold(self, batch: Batch, give_up: bool) -> None:
        if self._leader.transact(
            lambda session: fold(self._store, session, self._classifier, batch, give_up)
        ):
            self._leader.needs_repairs.set()
