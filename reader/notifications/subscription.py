"""One subscriber's notifications. They say what to read again, and never hold a count."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal, NamedTuple, Protocol, Self

from truetally.core.errors import InvalidConfiguration, InvalidSelection, StatisticsUnavailable
from truetally.core.locks import Flag
from truetally.core.times import ClusterTime, format_time, parse_time
from truetally.mongo.driver import Driver, run_sync
from truetally.reader.notifications.changes import GLOBAL, PROJECT, ROLLUP, Changes, coalesce
from truetally.store import metrics

Scope = Literal["family", "project", "global", "rollup", "outage", "recovered"]

_SCOPES: dict[str, Scope] = {PROJECT: "project", GLOBAL: "global", ROLLUP: "rollup"}
_SENT = metrics.counter("notifications", "Notifications handed to subscribers", "scope")


class Notification(NamedTuple):
    """Ignore a change whose `revision` is not above the `as_of` of the bundle that you hold.

    "outage" says that changes cannot be seen just now, and "recovered" that they can again. Both
    repeat the revision that the subscriber already has.
    """

    revision: str
    scope: Scope
    family: str | None = None

    def to_dict(self) -> dict[str, str | None]:
        return self._asdict()


class Listener(Protocol):
    """One subscriber's place among the changes."""

    def take(self) -> Changes:
        """What is new to the subscriber. Raises StatisticsUnavailable once they have no access."""

    def waiting(self) -> Iterable[str]:
        """The keys that `take` would look at."""


def parse_id(after: str | None) -> ClusterTime | None:
    with suppress(AttributeError, ValueError):
        return parse_time(after) if after else None
    raise InvalidSelection(
        f"{after!r:.60} is not a revision. Pass that of the last notification, or a bundle's as_of."
    )


class Subscription:
    """An async iterator that ends when it is closed or the caller loses access to the tenant.

    It holds at most one revision per family, however long nobody reads it.
    """

    def __init__(
        self,
        driver: Driver,
        listener: Listener,
        started_at: ClusterTime,
        last_id: ClusterTime | None,
        leave: Callable[[Subscription], None],
    ) -> None:
        self._listener = listener
        self._leave = leave
        # Where to resume. A returning client keeps its place until it is told what it missed.
        self.revision = format_time(started_at if last_id is None else last_id)
        self._pending: Changes = {}
        self._is_out = self._was_told_of_outage = False
        self._woken = Flag() if driver.blocking else asyncio.Event()
        self._failure: Exception | None = None
        self._pid = os.getpid()
        self.is_closed = False

    async def get(self, timeout: float | None = None) -> Notification | None:
        """The next one, or None after `timeout` seconds or once closed. Safe to cancel."""
        if self._pid != os.getpid():
            raise InvalidConfiguration(
                "This subscription was opened before a fork, and hears nothing in this process. "
                "Subscribe again after the fork."
            )
        deadline = None if timeout is None else time.monotonic() + timeout
        while True:
            self._woken.clear()
            self._catch_up()
            if self._failure:
                raise self._failure
            if self.is_closed:
                return None
            if notification := self._next():
                _SENT.labels(notification.scope).inc()
                return notification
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

    def note_outage(self, is_out: bool) -> None:
        self._is_out = is_out
        self.wake()

    @property
    def backlog(self) -> int:
        return len({*self._pending, *self._listener.waiting()})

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
        if isinstance(self._woken, Flag):
            self._woken.wait(seconds)
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()

    def _catch_up(self) -> None:
        try:
            if not self.is_closed and (fresh := self._listener.take()):
                self._pending = coalesce(self._pending, fresh)
        except StatisticsUnavailable:
            self.end()

    def _next(self) -> Notification | None:
        """In order of revision, so that the last one received is a place to resume from."""
        if self._pending:
            key = min(self._pending, key=self._pending.__getitem__)
            self.revision = format_time(self._pending.pop(key))
            if key in _SCOPES:
                return Notification(self.revision, _SCOPES[key])
            return Notification(self.revision, "family", key)
        if self._is_out != self._was_told_of_outage:
            self._was_told_of_outage = not self._was_told_of_outage
            return Notification(
                self.revision, "outage" if self._was_told_of_outage else "recovered"
            )
        return None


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
