"""The one poller of a reader, which runs while it has subscribers."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from prometheus_client import Gauge
from pymongo.errors import OperationFailure, PyMongoError

from truetally.core.access import Caller
from truetally.core.classifier import Classifier
from truetally.core.errors import (
    InvalidSelection,
    StatisticsSubscriberCapacityExceeded,
    TruetallyError,
)
from truetally.core.lifecycle import FallbackReason
from truetally.core.times import ClusterTime, parse_time
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import Code
from truetally.reader.notifications import changes
from truetally.reader.notifications.changes import GLOBAL, PROJECT, Changes, Marks, News
from truetally.reader.notifications.subscription import Subscription
from truetally.store import clock
from truetally.store.controls import Controls
from truetally.store.cursor import Signal
from truetally.store.feed import Moment, Unprovable
from truetally.store.observer import Observer

log = logging.getLogger("truetally.reader")

_CURSOR_SECONDS = 0.02
_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
# More events than this are classified away from the event loop.
_FEW_EVENTS = 100
_METER_SECONDS = 0.5

_SUBSCRIBERS = Gauge(
    "truetally_notification_subscribers", "Open subscriptions", multiprocess_mode="livesum"
)
_BACKLOG = Gauge(
    "truetally_notification_backlog", "Notifications not yet read", multiprocess_mode="livesum"
)


class _Watch:
    """One tenant, for all of its subscribers. `news` has every change after `start`."""

    def __init__(self, news: News, lock: threading.Lock) -> None:
        self._lock = lock
        self.tenant = news.controls.tenant
        self.start = news.at
        self.news = news
        self.subscribers: WeakSet[Subscription] = WeakSet()
        # Set while the tenant is polled for want of a cursor.
        self.marks: Marks | None = None

    def publish(self, at: ClusterTime, controls: Controls, found: Changes) -> None:
        known = self.news.changes
        self.news = News(at, controls, changes.coalesce(known, found) if found else known)
        for subscription in self._listeners() if found else ():
            subscription.wake()

    def fail(self, defect: Exception) -> None:
        for subscription in self._listeners():
            subscription.end(defect)

    def _listeners(self) -> list[Subscription]:
        with self._lock:
            return list(self.subscribers)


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


class Hub:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._store = observer.store
        self._classifier = Classifier(observer.store.catalogue)
        self._lock = threading.Lock()
        self._watches: dict[str, _Watch] = {}
        # Weak, so that a subscription that is dropped unclosed gives up its place.
        self._subscribers: WeakSet[Subscription] = WeakSet()
        self._poller: threading.Thread | asyncio.Task[None] | None = None

    async def subscribe(self, tenant: str, caller: Caller, after: str | None) -> Subscription:
        last_id = _parse_id(after) if after else None
        catalogue = self._store.catalogue
        while True:
            observation = await self._observer.observe(tenant)
            now = News(observation.at, observation.controls, {})
            missed = {} if last_id is None else changes.missed(catalogue, observation, last_id)
            with self._lock:
                watch = self._watches.get(tenant) or _Watch(now, self._lock)
                # A watch begun since the observation would lack the changes between the two.
                if watch.start <= now.at:
                    return self._join(watch, caller, now._replace(changes=missed))

    async def close(self) -> None:
        poller = self._poller
        for subscription in self.subscribers():
            subscription.end()
        if isinstance(poller, threading.Thread):
            poller.join()
        elif poller and poller.cancel():
            await asyncio.wait([poller])
            self._watches, self._poller = {}, None

    def subscribers(self) -> list[Subscription]:
        with self._lock:
            return list(self._subscribers)

    def _join(self, watch: _Watch, caller: Caller, start: News) -> Subscription:
        leave = partial(self._leave, watch)
        subscription = Subscription(self._store, caller, start, lambda: watch.news, leave)
        if len(self._subscribers) >= self._store.config.max_subscribers:
            raise StatisticsSubscriberCapacityExceeded(
                f"This process has {len(self._subscribers)} subscribers already. Try again "
                "later, or raise TRUETALLY_MAX_SUBSCRIBERS."
            )
        self._subscribers.add(subscription)
        watch.subscribers.add(subscription)
        self._watches[watch.tenant] = watch
        if self._poller is None and self._store.driver.blocking:
            self._poller = threading.Thread(
                target=lambda: run_sync(self._run()), name="truetally-notifications", daemon=True
            )
            self._poller.start()
        elif self._poller is None:
            self._poller = asyncio.create_task(self._run())
        return subscription

    def _leave(self, watch: _Watch, subscription: Subscription) -> None:
        with self._lock:
            watch.subscribers.discard(subscription)
            self._subscribers.discard(subscription)

    def _watched(self) -> list[_Watch]:
        with self._lock:
            self._watches = {name: it for name, it in self._watches.items() if it.subscribers}
            if not self._watches:
                self._poller = None
            return list(self._watches.values())

    async def _run(self) -> None:
        meter = _Meter()
        try:
            await self._keep_looking(meter)
        finally:
            meter.report([])

    async def _keep_looking(self, meter: _Meter) -> None:
        is_troubled = False
        while watches := self._watched():
            if time.monotonic() > meter.due:
                meter.report(self.subscribers())
            try:
                pause, is_troubled = await self._look(watches), False
            except (PyMongoError, TruetallyError) as error:
                # No watch has moved past what it was told, so nothing is lost by waiting.
                if not is_troubled:
                    log.warning("notifications are delayed", extra={"error": str(error)})
                pause, is_troubled = _RETRY_SECONDS, True
            except Exception as defect:
                pause = 0.0
                for watch in watches:
                    watch.fail(defect)
            await self._store.driver.sleep(pause)

    async def _look(self, watches: list[_Watch]) -> float:
        """Returns how long to pause."""
        if self._store.config.writers != "declared":
            try:
                moment = await self._observer.feed.peek()
            except Unprovable as unprovable:
                if unprovable.reason is FallbackReason.STREAM_BEHIND:
                    return _CURSOR_SECONDS
            else:
                await _advance(watches, moment.at, partial(self._follow, moment=moment))
                return _CURSOR_SECONDS
        started, now = time.monotonic(), await clock.now(self._store)
        await _advance(watches, now, partial(self._poll, now=now))
        return max(_POLL_SECONDS, time.monotonic() - started)

    async def _follow(self, watch: _Watch, moment: Moment) -> None:
        after, controls, _ = watch.news
        if watch.marks or after < moment.start:
            return await self._bridge(watch, moment)
        events = moment.events(watch.tenant, after)
        signalled = [it.time for it in events if isinstance(it, Signal) and it.kind == "tenant"]
        found = {PROJECT: max(signalled)} if signalled else {}
        if moment.controls_changed > after:
            found[GLOBAL] = moment.controls_changed
        if found:
            controls = (await self._observer.observe_at(watch.tenant, moment)).controls
        if events:
            moved = partial(
                changes.in_events, self._store.catalogue, self._classifier, controls, events
            )
            is_few = len(events) <= _FEW_EVENTS
            found |= moved() if is_few else await self._store.driver.compute(moved)
        return watch.publish(moment.at, controls, found)

    async def _bridge(self, watch: _Watch, moment: Moment) -> None:
        """Crosses a stretch for which the cursor has no events."""
        observation = await self._observer.observe_at(watch.tenant, moment)
        found = changes.since(self._store.catalogue, observation, watch.news.at)
        # Polls do not see every writer, and stored revisions do not see skipped settings.
        if watch.marks or (
            observation.controls.configuration_digest != watch.news.controls.configuration_digest
        ):
            found = {PROJECT: moment.at}
        watch.marks = None
        watch.publish(moment.at, observation.controls, found)

    async def _poll(self, watch: _Watch, now: ClusterTime) -> None:
        earlier = watch.marks or await self._marks_at_start(watch)
        watch.marks = marks = await Marks.read(self._store, watch.tenant, now)
        told_through = max(watch.news.changes.get(PROJECT, 0), watch.start)
        key = marks.changed_key(earlier, told_through) if earlier else PROJECT
        watch.publish(now, marks.controls, {key: now} if key else {})

    async def _marks_at_start(self, watch: _Watch) -> Marks | None:
        try:
            return await Marks.read(self._store, watch.tenant, watch.news.at)
        except OperationFailure as error:
            if error.code != Code.SNAPSHOT_TOO_OLD:
                raise
            return None


async def _advance(
    watches: list[_Watch], at: ClusterTime, step: Callable[[_Watch], Awaitable[None]]
) -> None:
    for watch in watches:
        try:
            if watch.news.at < at:
                await step(watch)
        except (PyMongoError, TruetallyError):
            raise
        except Exception as defect:  # one tenant's, so the others carry on
            watch.fail(defect)


def _parse_id(after: str) -> ClusterTime:
    with suppress(AttributeError, ValueError):
        return parse_time(after)
    raise InvalidSelection(
        f"{after!r:.60} is not a revision. Pass that of the last notification, or a bundle's as_of."
    )
