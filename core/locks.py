"""Locks that a signal handler's exception cannot leave held.

In Python 3.14, a handler can run after `with` has taken a lock and before its block has begun.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from queue import Empty, SimpleQueue
from typing import Concatenate, Protocol


class Guarded(Protocol):
    # An RLock knows its owner, so a thread that never got it cannot release it.
    lock: threading.RLock


def exclusive[S: Guarded, **P, T](
    method: Callable[Concatenate[S, P], T],
) -> Callable[Concatenate[S, P], T]:
    """Runs the method under its object's `lock`."""

    @wraps(method)
    def run(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            self.lock.acquire()
            return method(self, *args, **kwargs)
        finally:
            # No call may come before the release, since a handler can run after any.
            try:  # noqa: SIM105
                self.lock.release()
            except RuntimeError:
                pass

    return run


class Flag:
    """A `threading.Event`, without the lock that it takes by `with`."""

    def __init__(self) -> None:
        self._tokens: SimpleQueue[None] = SimpleQueue()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def clear(self) -> None:
        with suppress(Empty):
            while True:
                self._tokens.get_nowait()

    def wait(self, timeout: float | None) -> None:
        with suppress(Empty):
            self._tokens.get(timeout=timeout)
            self.set()
