"""Looks for changes while there are subscribers, and tells them when it cannot."""

import logging
import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from weakref import WeakSet

import pymongo
from pymongo.errors import PyMongoError

from truetally.core.errors import StatisticsSubscriberCapacityExceeded, TruetallyError
from truetally.core.locks import exclusive
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Background, GateAbandoned, finish
from truetally.reader.notifications.subscription import Listener, Subscription
from truetally.store.meters import Gauge
from truetally.store.store import DatabaseStore

log = logging.getLogger("truetally.reader")

_RETRY_SECONDS = 0.5
_METER_SECONDS = 0.5
_WATCHDOG_SECONDS = 0.2
# After this long without progress, the database is asked whether it is there, and has this long.
_STALL_SECONDS = 1.0
_PROBE_SECONDS = 2.0

_FAILURES = (PyMongoError, TruetallyError, GateAbandoned)
_SUBSCRIBERS = Gauge(
    "truetally_notification_subscribers", "Open subscriptions", multiprocess_mode="livesum"
)
_BACKLOG = Gauge(
    "truetally_notification_backlog", "Notifications not yet read", multiprocess_mode="livesum"
)


class Topic:
    """What several subscribers follow. It knows of every change after `start`."""

    def __init__(self, key: Hashable, start: ClusterTime) -> None:
        self.key = key
        self.start = start
        # Weak, so that a subscription that is dropped unclosed gives up its place.
        self._subscribers: WeakSet[Subscription] = WeakSet()
        self.lock = threading.RLock()

    @exclusive
    def add(self, subscription: Subscription) -> None:
        self._subscribers.add(subscription)

    @exclusive
    def discard(self, subscription: Subscription) -> None:
        self._subscribers.discard(subscription)

    @exclusive
    def subscribers(self) -> list[Subscription]:
        return list(self._subscribers)

    def __len__(self) -> int:
        return len(self._subscribers)

    def wake(self) -> None:
        for subscription in self.subscribers():
            subscription.wake()

    def end(self, defect: Exception | None = None) -> None:
        for subscription in self.subscribers():
            subscription.end(defect)


class Behind(Exception):
    """A look could not reach the present in its time. The next one carries on."""


class Poller[T: Topic]:
    """`look` brings the topics up to date, and returns how long to pause."""

    def __init__(self, store: DatabaseStore, look: Callable[[list[T]], Awaitable[float]]) -> None:
        self._store = store
        self._look = look
        self.lock = threading.RLock()
        self._topics: dict[Hashable, T] = {}
        self._running: Background | None = None
        self._progressed_at = 0.0
        self._is_failing = False
        self._is_out = False

    @exclusive
    def join(
        self, new: T, listen: Callable[[T], Listener], last_id: ClusterTime | None
    ) -> Subscription | None:
        """Joins the topic with the key of `new`. None if that began later, and so has a gap."""
        topic = self._topics.get(new.key, new)
        if topic.start > new.start:
            return None
        listener = listen(topic)
        if (count := sum(map(len, self._topics.values()))) >= self._store.config.max_subscribers:
            raise StatisticsSubscriberCapacityExceeded(
                f"This process has {count} subscribers already. Try again later, or raise "
                "TRUETALLY_MAX_SUBSCRIBERS."
            )
        subscription = Subscription(self._store.driver, listener, new.start, last_id, topic.discard)
        topic.add(subscription)
        self._topics[topic.key] = topic
        if self._running is None:
            self._progressed_at, self._is_out = time.monotonic(), False
            self._running = self._store.driver.spawn(self._run(), "truetally-notifications")
        subscription.note_outage(self._is_out)
        return subscription

    async def close(self) -> None:
        running = self._running
        for subscription in self.subscribers():
            subscription.end()
        await finish(running)
        self._topics, self._running = {}, None

    @exclusive
    def subscribers(self) -> list[Subscription]:
        return [it for topic in self._topics.values() for it in topic.subscribers()]

    @exclusive
    def _followed(self) -> list[T]:
        self._topics = {key: it for key, it in self._topics.items() if len(it)}
        if not self._topics:
            self._running = None
        return list(self._topics.values())

    async def _run(self) -> None:
        meter, has_ended = _Meter(), threading.Event()
        watchdog = self._store.driver.spawn(self._watch(has_ended), "truetally-watchdog")
        try:
            while topics := self._followed():
                if time.monotonic() > meter.due:
                    meter.report(self.subscribers())
                await self._store.driver.sleep(await self._look_once(topics))
        finally:
            meter.report([])
            has_ended.set()
            await finish(watchdog)

    async def _look_once(self, topics: list[T]) -> float:
        try:
            pause = await self._look(topics)
        except Behind:
            self._is_failing = False
            return _WATCHDOG_SECONDS
        except _FAILURES as error:
            # No topic has moved past what it was told, so nothing is lost by waiting.
            if not self._is_failing:
                log.warning("notifications are delayed", extra={"error": str(error)})
            self._is_failing = True
            return _RETRY_SECONDS
        except Exception as defect:
            for topic in topics:
                topic.end(defect)
            return 0.0
        self._is_failing = False
        self._note_progress()
        return pause

    @exclusive
    def _note_progress(self) -> None:
        self._progressed_at = time.monotonic()
        self._set_outage(False)

    @exclusive
    def _note_stall(self, since: float) -> None:
        self._set_outage(self._progressed_at == since)

    async def _watch(self, has_ended: threading.Event) -> None:
        """Apart from the looks, since one can wait on a silent connection for minutes."""
        while not has_ended.is_set():
            await self._store.driver.sleep(_WATCHDOG_SECONDS)
            progressed_at = self._progressed_at
            stalled_seconds = time.monotonic() - progressed_at
            if self._is_out or stalled_seconds < _STALL_SECONDS or has_ended.is_set():
                continue
            keeps_failing = self._is_failing and stalled_seconds > _STALL_SECONDS + _PROBE_SECONDS
            if keeps_failing or not await self._is_reachable():
                self._note_stall(progressed_at)

    async def _is_reachable(self) -> bool:
        try:
            with pymongo.timeout(_PROBE_SECONDS):
                await self._store.now()
        except _FAILURES:
            return False
        return True

    def _set_outage(self, is_out: bool) -> None:
        if is_out != self._is_out:
            self._is_out = is_out
            for topic in self._topics.values():
                for subscription in topic.subscribers():
                    subscription.note_outage(is_out)


async def advance[T: Topic](topics: Sequence[T], step: Callable[[T], Awaitable[None]]) -> None:
    for topic in topics:
        try:
            await step(topic)
        except _FAILURES:
            raise
        except Exception as defect:  # one topic's, so the others carry on
            topic.end(defect)


class _Meter:
    """One poller's share of the gauges, which all readers of the process add to."""

    def __init__(self) -> None:
        self._subscribers = self._backlog = 0
        self.due = 0.0

    def report(self, subscriptions: list[Subscription]) -> None:
        subscribers, backlog = len(subscriptions), sum(it.backlog for it in subscriptions)
        _SUBSCRIBERS.inc(subscribers - self._subscribers)
        _BACKLOG.inc(backlog - self._backlog)
        self._subscribers, self._backlog = subscribers, backlog
        self.due = time.monotonic() + _METER_SECONDS
