"""A reader's proof of the present, and the lifetime of all that it remembers."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from pymongo.errors import PyMongoError, ServerSelectionTimeoutError

from truetally.core.errors import StatisticsBundleSnapshotUnavailable, TruetallyError
from truetally.mongo.driver import Gate, GateAbandoned
from truetally.mongo.failures import explain, is_lasting
from truetally.mongo.retry import retrying
from truetally.mongo.watches import Watch
from truetally.reader.change_buffer import BufferedRange, ChangeBuffer
from truetally.store.store import DatabaseStore

# What a forked child inherited. Collecting it would end the parent's cursor.
_INHERITED: list[Memory] = []


class Memory:
    """The cursor, caches and locks of one process. It is dropped whole, and never mended."""

    def __init__(self, store: DatabaseStore) -> None:
        self._driver = store.driver
        self._parts: dict[object, Any] = {}
        self.pid = os.getpid()
        self.is_dropped = False
        self.buffer = ChangeBuffer(store, self.gate())
        self.live_places = self.gate(store.config.max_live_calculations)

    def gate(self, places: int = 1) -> Gate:
        return self._driver.gate(places, lambda: self.is_dropped)

    def part[T](self, make: Callable[[Memory], T]) -> T:
        """What `make` returned when it was first given here."""
        found: T = self._parts.get(make) or self._parts.setdefault(make, make(self))
        return found


class SnapshotReader:
    def __init__(self, store: DatabaseStore) -> None:
        self.store = store
        self._watches: Mapping[str, Sequence[Watch]] = {}
        self._memory = Memory(store)
        self._has_read = False

    @property
    def memory(self) -> Memory:
        # Not a fork handler: servers that fork from C run none.
        if self._memory.pid != os.getpid():
            _INHERITED.append(self._memory)
            self._memory = Memory(self.store)
        return self._memory

    def watch(self, watches: Mapping[str, Sequence[Watch] | None]) -> None:
        """Sets, or with None removes, the watches of these keys of the position."""
        merged = {key: it for key, it in {**self._watches, **watches}.items() if it is not None}
        if merged != self._watches:
            self._watches = merged

    async def catch_up(self) -> BufferedRange:
        """Includes every write acknowledged before this call. Raises Unprovable."""
        while True:
            watches = self._watches
            buffered = await self.memory.buffer.catch_up(watches)
            # A shared run may have been another caller's, with the watches from before.
            if buffered.watches is watches or buffered.watches is self._watches:
                return buffered

    def forget(self) -> None:
        dropped, self._memory = self.memory, Memory(self.store)
        dropped.is_dropped = True

    async def close(self) -> None:
        await self.memory.buffer.close()

    async def retrying[T](self, read: Callable[[], Awaitable[T]]) -> T:
        """An election or an index build can end a snapshot. The whole read then starts again."""
        store = self.store
        try:
            result = await retrying(
                store.driver, read, self._may_retry, store.config.read_retry_seconds
            )
        except GateAbandoned:
            return await self.retrying(read)
        except PyMongoError as error:
            if is_lasting(error):
                raise explain(error) from error
            raise StatisticsBundleSnapshotUnavailable(
                f"No snapshot could be read. {explain(error)}"
            ) from error
        except TruetallyError, asyncio.CancelledError:
            raise
        except BaseException:
            # It may be a signal handler's, raised between any two steps.
            self.forget()
            raise
        self._has_read = True
        return result

    def _may_retry(self, error: PyMongoError) -> bool:
        # If no server has ever answered, the URI is probably wrong, and the driver has waited.
        is_hopeless = isinstance(error, ServerSelectionTimeoutError) and not self._has_read
        return not (is_hopeless or is_lasting(error))
