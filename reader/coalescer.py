"""Lets concurrent requests share a piece of work without sharing a stale result."""

from collections.abc import Awaitable, Callable

from pymongo.errors import PyMongoError

from truetally.core.errors import TruetallyError
from truetally.core.lifecycle import Unprovable
from truetally.mongo.driver import Gate


class Coalescer[T]:
    """A caller only ever gets the outcome of a run that began after it arrived."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._begun = 0
        self._last: tuple[int, T | Exception] | None = None

    async def join(self, work: Callable[[], Awaitable[T]]) -> T:
        arrived = self._begun
        async with self._gate:
            if self._last is None or self._last[0] <= arrived:
                self._begun += 1
                try:
                    self._last = self._begun, await work()
                except (PyMongoError, TruetallyError, Unprovable) as error:
                    # Shared, or each waiter would time out in turn. Others are the caller's own.
                    self._last = self._begun, error
            outcome = self._last[1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
