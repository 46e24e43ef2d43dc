"""The only place where sync and async differ.

All database logic is written once, as coroutines. On a blocking client they never suspend, so
`run_sync` runs one to its end without an event loop.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from types import CoroutineType
from typing import Any, TypeVar

from pymongo.collection import Collection

T = TypeVar("T")
Gate = AbstractAsyncContextManager[None]
Background = threading.Thread | asyncio.Task[None]


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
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


async def batches(cursor: Any, size: int = 2000) -> AsyncGenerator[list[Any], None]:
    try:
        while batch := await maybe_await(cursor.to_list(size)):
            yield batch
    finally:
        await maybe_await(cursor.close())


class GateAbandoned(Exception):
    """The state that the gate guarded was dropped. Start again with the new one."""


class _ThreadGate:
    def __init__(self, places: int, is_abandoned: Callable[[], bool]) -> None:
        self._places = threading.Lock() if places == 1 else threading.Semaphore(places)
        self._is_abandoned = is_abandoned

    async def __aenter__(self) -> None:
        # A signal handler's exception can come between an acquire and its release.
        while not self._places.acquire(timeout=1):
            if self._is_abandoned():
                raise GateAbandoned

    async def __aexit__(self, *error: object) -> None:
        self._places.release()


class Driver:
    def __init__(self, blocking: bool) -> None:
        self.blocking = blocking

    @classmethod
    def of(cls, collection: object) -> "Driver":
        return cls(isinstance(collection, Collection))

    def gate(self, places: int = 1, is_abandoned: Callable[[], bool] = lambda: False) -> Gate:
        return _ThreadGate(places, is_abandoned) if self.blocking else asyncio.Semaphore(places)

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

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs long pure work without holding up an event loop."""
        if self.blocking:
            return function(*arguments)
        return await asyncio.to_thread(function, *arguments)

    async def one_ahead(self, calls: Iterator[Coroutine[Any, Any, T]]) -> AsyncGenerator[T, None]:
        """Each call's result. The next call is under way while the caller uses this one."""
        with ThreadPoolExecutor(1) as thread:
            call = next(calls, None)
            ahead: Future[T] | asyncio.Task[T] | None = None
            try:
                while call:
                    if isinstance(ahead, Future):
                        result = ahead.result()
                    else:
                        result = await (ahead or call)
                    if call := next(calls, None):
                        ahead = (
                            thread.submit(copy_context().run, run_sync, call)
                            if self.blocking
                            else asyncio.create_task(call)
                        )
                    yield result
            finally:
                if ahead:
                    ahead.cancel()
