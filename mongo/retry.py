"""The one retry policy: pauses that double, with jitter, until a deadline."""

import math
import random
import time
from collections.abc import Awaitable, Callable

from pymongo.errors import PyMongoError

from truetally.mongo.driver import Driver


class Backoff:
    def __init__(self, first_seconds: float, longest_seconds: float) -> None:
        self._first = first_seconds
        self._longest = max(first_seconds, longest_seconds)
        self._next = first_seconds

    def pause(self) -> float:
        """The seconds to wait now. The jitter keeps rivals from colliding again."""
        seconds, self._next = self._next, min(2 * self._next, self._longest)
        return seconds * random.uniform(0.5, 1)

    def reset(self) -> None:
        self._next = self._first


async def retrying[T](
    driver: Driver,
    work: Callable[[], Awaitable[T]],
    should_retry: Callable[[PyMongoError], bool],
    seconds: float = math.inf,
) -> T:
    """Raises the last error once `seconds` have passed since the first try began."""
    deadline, backoff = time.monotonic() + seconds, Backoff(0.002, 0.25)
    while True:
        try:
            return await work()
        except PyMongoError as error:
            if not should_retry(error) or time.monotonic() > deadline:
                raise
        await driver.sleep(backoff.pause())
