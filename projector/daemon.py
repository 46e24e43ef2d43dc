"""The projector: stands by until it gets the lease, then supervises the fold and the chores."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar
from uuid import uuid4

import anyio
from anyio import to_thread
from pymongo.errors import PyMongoError

from truetally.core.catalogue import Catalogue
from truetally.core.errors import LeaseLost, MissingPrivilege, NotInitialised, TruetallyError
from truetally.projector.chores import Chore, chores
from truetally.projector.health import Health
from truetally.projector.leader import Leader
from truetally.projector.tailer import Tailer
from truetally.store import schema
from truetally.store.config import Config
from truetally.store.driver import wait
from truetally.store.failures import explain, explained
from truetally.store.store import AnyDatabase, Store

log = logging.getLogger("truetally.projector")

T = TypeVar("T")

# Trouble with the server is waited out. Anything else is a defect, and ends the daemon.
_PASSING = (PyMongoError, MissingPrivilege, NotInitialised)
_MAX_PAUSE_SECONDS = 5.0


class Projector:
    """Run as many as you like: one holds the lease and the others stand by."""

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue,
        config: Config | None = None,
        *,
        only_job: str | None = None,
    ) -> None:
        self.store = Store(database, catalogue, config)
        self.health = Health(self.store.config.health_seconds)
        self.holder = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self.failure: BaseException | None = None
        self.trouble: TruetallyError | None = None
        self._only_job = only_job
        self._stopping = threading.Event()

    def run(self) -> None:
        """Blocks until SIGINT or SIGTERM, then hands the lease over."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.stop())
        anyio.run(self.serve)

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Runs in a background thread of this process."""

        def run() -> None:
            try:
                anyio.run(self.serve)
            except BaseException as error:
                self.failure = error

        self._stopping.clear()
        thread = threading.Thread(target=run, name="truetally-projector", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            self.stop()
            thread.join()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        self._stopping.set()

    async def serve(self) -> None:
        """Runs until `stop` is called or the task is cancelled."""
        with explained():
            await _in_thread(lambda: wait(schema.require_format(self.store)))
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._stand_by)
                while not self._stopping.is_set():
                    await anyio.sleep(0.02)
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise _first(group) from None

    async def _stand_by(self) -> None:
        while True:
            try:
                # Never abandoned: a lease won after the cancellation would go unreleased.
                leader = await to_thread.run_sync(self._elect)
            except _PASSING as error:
                self._note_trouble("election", error)
                leader = None
            if leader:
                await self._lead(leader)
            await anyio.sleep(min(self.store.config.lease_seconds / 20, 0.25))

    def _elect(self) -> Leader | None:
        wait(schema.require_format(self.store))
        leader = Leader.elect(self.store, self.holder)
        self.health.note_standby()
        return leader

    async def _lead(self, leader: Leader) -> None:
        log.info("took the lease", extra={"holder": self.holder})
        self.health.is_leader = True
        work = [
            Chore("lease", self.store.config.lease_seconds / 4, leader.renew),
            Chore("fold", 0.02, Tailer(leader, self.health).run),
            *chores(leader, self._only_job),
        ]
        try:
            async with anyio.create_task_group() as tasks:
                for chore in work:
                    tasks.start_soon(self._repeat, chore)
        except* (LeaseLost, NotInitialised):
            log.warning("lost the lease", extra={"holder": self.holder})
        finally:
            self.health.is_leader = False
            with anyio.CancelScope(shield=True):
                await to_thread.run_sync(leader.resign)

    async def _repeat(self, chore: Chore) -> None:
        backoff = 0.0
        while True:
            started = anyio.current_time()
            try:
                await _in_thread(chore.run)
                backoff = 0.0
            except (PyMongoError, MissingPrivilege) as error:
                self._note_trouble(chore.name, error)
                is_new = anyio.current_time() - started > _MAX_PAUSE_SECONDS
                backoff = 0.05 if is_new else min(2 * backoff + 0.05, _MAX_PAUSE_SECONDS)
            await anyio.sleep(backoff or chore.pause_seconds)

    def _note_trouble(self, task: str, error: Exception) -> None:
        trouble = explain(error) if isinstance(error, PyMongoError) else error
        assert isinstance(trouble, TruetallyError)
        if str(trouble) != self.health.problem:
            log.warning("will try again", extra={"task": task, "error": str(trouble)})
        self.trouble, self.health.problem = trouble, str(trouble)


async def _in_thread(function: Callable[[], T]) -> T:
    # An abandoned thread can no longer write: its leader has resigned.
    return await to_thread.run_sync(function, abandon_on_cancel=True)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
