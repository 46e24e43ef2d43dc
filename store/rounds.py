"""Lets concurrent requests share a piece of work without sharing a stale result."""

from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from truetally.mongo.driver import Driver

T = TypeVar("T")


class Rounds(Generic[T]):
    """A caller only ever gets the outcome of a round that began after it arrived."""

    def __init__(self, driver: Driver) -> None:
        self._gate = driver.gate()
        self._begun = 0
        self._last: tuple[int, T | Exception] | None = None

    async def join(self, work: Callable[[], Awaitable[T]]) -> T:
        arrived = self._begun
        async with self._gate:
            if self._last is None or self._last[0] <= arrived:
                self._begun += 1
                try:
                    self._last = self._begun, await work()
                except Exception as error:  # shared too, or each waiter would time out in turn
                    self._last = self._begun, error
            outcome = self._last[1]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
