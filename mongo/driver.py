"""The only place where sync and async differ.

All database logic is written once, as coroutines. On a blocking client they never suspend, so
`run_sync` runs one to its end without an event loop.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import copy_context
from itertools import islice
from queue import Empty, SimpleQueue
from types import CoroutineType
from typing import Any

from pymongo.collection import Collection

Gate = AbstractAsyncContextManager[None]
Background = threading.Thread | asyncio.Task[None]

_ABANDONED_CHECK_SECONDS = 1.0


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        # An interruption can skip the end of a `pymongo.timeout`, which must not stay in force.
        copy_context().run(coroutine.send, None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise TypeError("This needs a blocking MongoClient. Use the Async class with an async client.")


async def maybe_await(result: Any) -> Any:
    """The value of a PyMongo call, made on either kind of client."""
    return await result if type(result) is CoroutineType else result


async def finish(background: Background | None) -> None:
    """Waits for a thread, and cancels a task."""
    if isinstance(background, threading.Thread):
        background.join()
    elif background and background.cancel():
        await asyncio.wait([background])


async def batches(cursor: Any, size: int = 2000) -> AsyncGenerator[list[Any]]:
    try:
        while batch := await maybe_await(cursor.to_list(size)):
            yield batch
    finally:
        await maybe_await(cursor.close())


class GateAbandoned(Exception):
    """The state that the gate guarded was dropped. Start again with the new one."""


class _ThreadGate:
    """A signal handler's exception can come between taking a place and giving it back."""

    def __init__(self, places: int, is_abandoned: Callable[[], bool]) -> None:
        # Unlike a semaphore, it has no inner lock that such an exception could leave held.
        self._places: SimpleQueue[None] = SimpleQueue()
        self._is_abandoned = is_abandoned
        for _ in range(places):
            self._places.put(None)

    async def __aenter__(self) -> None:
        while True:
            try:
                return self._places.get(timeout=_ABANDONED_CHECK_SECONDS)
            except Empty:
                if self._is_abandoned():
                    raise GateAbandoned from None

    async def __aexit__(self, *error: object) -> None:
        self._places.put(None)


class _TaskGate:
    """The same for tasks, in which a handler's exception is raised too."""

    def __init__(self, places: int, is_abandoned: Callable[[], bool]) -> None:
        self._places = asyncio.Semaphore(places)
        self._is_abandoned = is_abandoned

    async def __aenter__(self) -> None:
        while self._places.locked():
            with suppress(TimeoutError):
                async with asyncio.timeout(_ABANDONED_CHECK_SECONDS):
                    await self._places.acquire()
                return
            if self._is_abandoned():
                raise GateAbandoned
        await self._places.acquire()

    async def __aexit__(self, *error: object) -> None:
        self._places.release()


class Driver:
    def __init__(self, blocking: bool) -> None:
        self.blocking = blocking

    @classmethod
    def of(cls, collection: object) -> Driver:
        return cls(isinstance(collection, Collection))

    def gate(self, places: int = 1, is_abandoned: Callable[[], bool] = lambda: False) -> Gate:
        return (_ThreadGate if self.blocking else _TaskGate)(places, is_abandoned)

    def spawn(self, work: Coroutine[Any, Any, None], name: str) -> Background:
        if not self.blocking:
            return asyncio.create_task(work, name=name)
        thread = threading.Thread(target=run_sync, args=[work], name=name, daemon=True)
        thread.start()
        return thread

    async def sleep(self, seconds: float) -> None:
        if self.blocking:
            time.sleep(seconds)
        else:
            await asyncio.sleep(seconds)

    async def compute[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs long pure work without holding up an event loop."""
        if self.blocking:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    async def ahead[T](
        self, calls: Iterator[Coroutine[Any, Any, T]], width: int = 1
    ) -> AsyncGenerator[T]:
        """Each call's result, in order. The next `width` are under way while the caller uses it."""
        under_way: deque[Future[T] | asyncio.Task[T]] = deque()

        def begin(count: int) -> None:
            under_way.extend(
                threads.submit(copy_context().run, run_sync, call)
                if self.blocking
                else asyncio.create_task(call)
                for call in islice(calls, count)
            )

        with ThreadPoolExecutor(width) as threads:
            try:
                # The first runs here, so that a single call needs no thread.
                if first := next(calls, None):
                    begin(width - 1)
                    result = await first
                    begin(1)
                    yield result
                while under_way:
                    oldest = under_way[0]
                    result = oldest.result() if isinstance(oldest, Future) else await oldest
                    under_way.popleft()
                    begin(1)
                    yield result
            finally:
                for pending in under_way:
                    # A failure that nobody asks for would be logged.
                    if not pending.cancel() and pending.done() and not pending.cancelled():
                        pending.exception()
