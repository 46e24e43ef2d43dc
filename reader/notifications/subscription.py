"""One subscriber's notifications. They say what to read again, and never hold a count."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple, Self

from truetally.core.access import Caller
from truetally.core.catalogue import Catalogue
from truetally.core.errors import StatisticsUnavailable
from truetally.core.times import ClusterTime, format_time
from truetally.mongo.driver import run_sync
from truetally.reader.notifications.audience import Audience
from truetally.reader.notifications.changes import GLOBAL, PROJECT, Changes, News, coalesce
from truetally.store import metrics
from truetally.store.store import Store

_SENT = metrics.counter("notifications", "Notifications handed to subscribers", "scope")


class Notification(NamedTuple):
    """Ignore one whose `revision` is not above the `as_of` of the bundle that you hold."""

    revision: str
    scope: Literal["family", "project", "global"]
    family: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        return self._asdict()


class Subscription:
    """An async iterator that ends when it is closed or the caller loses access to the tenant.

    It holds at most one revision per family, however long nobody reads it.
    """

    def __init__(
        self,
        store: Store,
        caller: Caller,
        start: News,
        news: Callable[[], News],
        leave: Callable[["Subscription"], None],
    ) -> None:
        """`start` has the changes to tell first, and `news` gives the tenant's latest."""
        self._catalogue: Catalogue = store.catalogue
        self._caller = caller
        self._news = news
        self._leave = leave
        self._audience = Audience(store.catalogue, start.controls, caller)
        # A place to resume from, but only once the notifications that were missed are received.
        self.started_at: ClusterTime = start.at
        self._through: ClusterTime = start.at
        self._pending = self._audible(start.changes)
        self._woken = threading.Event() if store.driver.blocking else asyncio.Event()
        self._failure: Exception | None = None
        self.is_closed = False

    async def get(self, timeout: float | None = None) -> Notification | None:
        """The next one, or None after `timeout` seconds or once closed. Safe to cancel."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._woken.clear()
            self._catch_up()
            if self._failure:
                raise self._failure
            if self.is_closed:
                return None
            if self._pending:
                return self._oldest()
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return None
            await self._sleep(left)

    async def close(self) -> None:
        self.end()

    aclose = close

    def end(self, failure: Exception | None = None) -> None:
        self._failure, self.is_closed = failure, True
        self._leave(self)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    @property
    def backlog(self) -> int:
        unread = (key for key, at in self._news().changes.items() if at > self._through)
        return len({*self._pending, *unread})

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Notification:
        if notification := await self.get():
            return notification
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        self.end()

    async def _sleep(self, seconds: float | None) -> None:
        if isinstance(self._woken, threading.Event):
            self._woken.wait(seconds)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()

    def _catch_up(self) -> None:
        news = self._news()
        if self.is_closed or news.at <= self._through:
            return
        fresh = {key: at for key, at in news.changes.items() if at > self._through}
        if PROJECT in fresh or GLOBAL in fresh:
            try:
                self._audience = Audience(self._catalogue, news.controls, self._caller)
            except StatisticsUnavailable:
                self.end()
                return
        self._pending = coalesce(self._pending, self._audible(fresh))
        self._through = news.at

    def _audible(self, changes: Changes) -> Changes:
        heard = ((self._audience.hears_as(key), at) for key, at in changes.items())
        return coalesce(*({key: at} for key, at in heard if key))

    def _oldest(self) -> Notification:
        """In order of revision, so that the last one received is a place to resume from."""
        key = min(self._pending, key=self._pending.__getitem__)
        revision = format_time(self._pending.pop(key))
        notification = Notification(revision, "family", key)
        if key in (PROJECT, GLOBAL):
            notification = Notification(revision, "project" if key == PROJECT else "global")
        _SENT.labels(notification.scope).inc()
        return notification


class Notifications:
    """A `Subscription` for blocking code. Iteration ends after `timeout` quiet seconds."""

    def __init__(self, subscription: Subscription, timeout: float | None) -> None:
        self._subscription = subscription
        self._timeout = timeout

    def get(self, timeout: float | None = None) -> Notification | None:
        """The next one, or None after `timeout` seconds or once closed."""
        return run_sync(self._subscription.get(timeout))

    def close(self) -> None:
        """Any thread may call it."""
        self._subscription.end()

    @property
    def is_closed(self) -> bool:
        return self._subscription.is_closed

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Notification:
        if notification := self.get(self._timeout):
            return notification
        self.close()
        raise StopIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
