"""The one poller of a reader, which runs while it has subscribers."""

import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from weakref import WeakSet

from prometheus_client import Gauge
from pymongo.errors import OperationFailure, PyMongoError

from truetally.core.access import Caller
from truetally.core.errors import (
    InvalidSelection,
    StatisticsSubscriberCapacityExceeded,
    TruetallyError,
)
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime, parse_time
from truetally.mongo.driver import Background, GateAbandoned, finish
from truetally.mongo.failures import is_snapshot_lost
from truetally.reader.notifications import changes
from truetally.reader.notifications.changes import GLOBAL, PROJECT, Changes, Marks, News
from truetally.reader.notifications.subscription import Subscription
from truetally.reader.tenants import TenantReader
from truetally.reader.update_log import LoggedRange
from truetally.store.controls import Controls

log = logging.getLogger("truetally.reader")

_POLL_SECONDS = 0.1
_RETRY_SECONDS = 0.5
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
    def __init__(self, tenants: TenantReader) -> None:
        self._tenants = tenants
        self._store = tenants.store
        self.pid = os.getpid()
        self._lock = threading.Lock()
        self._watches: dict[str, _Watch] = {}
        # Weak, so that a subscription that is dropped unclosed gives up its place.
        self._subscribers: WeakSet[Subscription] = WeakSet()
        self._poller: Background | None = None

    async def subscribe(self, tenant: str, caller: Caller, after: str | None) -> Subscription:
        last_id = _parse_id(after) if after else None
        catalogue = self._store.catalogue
        while True:
            snapshot = await self._tenants.current(tenant)
            now = News(snapshot.at, snapshot.controls, {})
            missed = {} if last_id is None else changes.missed(catalogue, snapshot, last_id)
            with self._lock:
                watch = self._watches.get(tenant) or _Watch(now, self._lock)
                # A watch begun since the snapshot would lack the changes between the two.
                if watch.start <= now.at:
                    return self._join(watch, caller, now._replace(changes=missed))

    async def close(self) -> None:
        poller = self._poller
        for subscription in self.subscribers():
            subscription.end()
        await finish(poller)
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
        if self._poller is None:
            self._poller = self._store.driver.spawn(self._run(), "truetally-notifications")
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
            except (PyMongoError, TruetallyError, GateAbandoned) as error:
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
        pause = (await self._store.topology()).poll_seconds
        if self._tenants.uses_stream:
            try:
                logged = await self._tenants.catch_up()
            except Unprovable as unprovable:
                if unprovable.reason is FallbackReason.STREAM_BEHIND:
                    return pause
            else:
                await _advance(watches, logged.buffered.at, partial(self._follow, logged=logged))
                return pause
        started, now = time.monotonic(), await self._store.now()
        await _advance(watches, now, partial(self._poll, now=now))
        return max(_POLL_SECONDS, time.monotonic() - started)

    async def _follow(self, watch: _Watch, logged: LoggedRange) -> None:
        after, controls, _ = watch.news
        if watch.marks or after < logged.start:
            return await self._bridge(watch, logged)
        updates = logged.updates(watch.tenant, after)
        wider = {
            PROJECT: max((update.controls_changed_at for update in updates), default=0),
            GLOBAL: logged.fleet_changed_at,
        }
        found = {key: at for key, at in wider.items() if at > after}
        if found:
            controls = (await self._tenants.at(watch.tenant, logged)).controls
        if updates:
            found |= changes.in_updates(self._store.catalogue, controls, updates)
        return watch.publish(logged.buffered.at, controls, found)

    async def _bridge(self, watch: _Watch, logged: LoggedRange) -> None:
        """Crosses a stretch for which the log has no updates."""
        snapshot = await self._tenants.at(watch.tenant, logged)
        found = changes.since(self._store.catalogue, snapshot, watch.news.at)
        # Polls do not see every writer, and stored revisions do not see skipped settings.
        if watch.marks or (
            snapshot.controls.configuration_digest != watch.news.controls.configuration_digest
        ):
            found = {PROJECT: snapshot.at}
        watch.marks = None
        watch.publish(snapshot.at, snapshot.controls, found)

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
            if not is_snapshot_lost(error):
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
