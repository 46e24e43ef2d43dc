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
from truetally.core.errors import LeaseLost, NotInitialised, TruetallyError, UnsupportedFormat
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain, explained
from truetally.projector.chores import Chore, chores
from truetally.projector.health import FOLD, Health
from truetally.projector.keeper import Keeper
from truetally.projector.leader import Leader
from truetally.projector.stalls import GuardedTailer
from truetally.store import schema
from truetally.store.config import Config
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")

T = TypeVar("T")

_MAX_PAUSE_SECONDS = 5.0
# A server that takes longer is away, and the lease is left to expire.
_RESIGN_SECONDS = 5.0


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
        self.keeper = Keeper(self.store)
        self._only_job = only_job
        self._stopping = threading.Event()
        self._electing = threading.Lock()
        self._leader: Leader | None = None

    @property
    def trouble(self) -> TruetallyError | None:
        return self.health.trouble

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
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._work)
                while not self._stopping.is_set():
                    await anyio.sleep(0.02)
                tasks.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            raise _first(group) from None

    async def _work(self) -> None:
        with explained():
            await _in_thread(lambda: run_sync(schema.require_format(self.store)))
        async with anyio.create_task_group() as tasks:
            if not self._only_job:
                pause = self.store.config.lease_seconds / 4
                tasks.start_soon(self._repeat, Chore("set-up", pause, self.keeper.run))
            while True:
                await self._stand_for_election()
                await anyio.sleep(min(self.store.config.lease_seconds / 20, 0.25))

    async def _stand_for_election(self) -> None:
        try:
            await _in_thread(self._elect)
            self.health.note_success("election")
            if self._leader:
                await self._lead(self._leader)
        except (UnsupportedFormat, ExceptionGroup):
            raise
        except Exception as error:
            self._note_trouble("election", error)
        finally:
            # Also after a cancellation, which may have come just as the lease was won.
            with anyio.move_on_after(_RESIGN_SECONDS, shield=True):
                await _in_thread(self._resign)

    def _elect(self) -> None:
        with self._electing:
            run_sync(schema.require_format(self.store))
            self._leader = Leader.elect(self.store, self.holder)
            self.health.note_standby()

    def _resign(self) -> None:
        with self._electing:
            leader, self._leader = self._leader, None
        if leader:
            leader.resign()

    async def _lead(self, leader: Leader) -> None:
        log.info("took the lease", extra={"holder": self.holder})
        work = [
            Chore("lease", self.store.config.lease_seconds / 5, leader.renew),
            Chore(FOLD, 0.02, GuardedTailer(leader, self.health).run),
            *chores(leader, self._only_job),
        ]
        self.health.is_leader = True
        try:
            async with anyio.create_task_group() as tasks:
                for chore in work:
                    tasks.start_soon(self._repeat, chore, (LeaseLost, NotInitialised))
        except* (LeaseLost, NotInitialised):
            log.warning("lost the lease", extra={"holder": self.holder})
        finally:
            leader.end()
            self.health.is_leader = False
            for chore in work:
                self.health.note_success(chore.name)

    async def _repeat(self, chore: Chore, until: tuple[type[Exception], ...] = ()) -> None:
        """Only a format that this release cannot read ends the daemon."""
        backoff = 0.0
        # A failed renewal must be tried again before the lease runs out.
        longest = chore.pause_seconds if chore.name == "lease" else _MAX_PAUSE_SECONDS
        while True:
            started = anyio.current_time()
            try:
                await _in_thread(chore.run)
                self.health.note_success(chore.name)
                backoff = 0.0
            except Exception as error:
                if isinstance(error, (UnsupportedFormat, *until)):
                    raise
                self._note_trouble(chore.name, error)
                is_new = anyio.current_time() - started > _MAX_PAUSE_SECONDS
                backoff = 0.05 if is_new else min(2 * backoff + 0.05, longest)
            await anyio.sleep(backoff or chore.pause_seconds)

    def _note_trouble(self, task: str, error: Exception) -> None:
        trouble = _typed(task, error)
        if self.health.note_trouble(task, trouble):
            defect = None if isinstance(error, PyMongoError | TruetallyError) else error
            details = {"task": task, "error": str(trouble)}
            log.warning("will try again", extra=details, exc_info=defect)


def _typed(task: str, error: Exception) -> TruetallyError:
    if isinstance(error, PyMongoError):
        return explain(error)
    if isinstance(error, TruetallyError):
        return error
    return TruetallyError(f"The task {task!r} raised {error!r:.200}. The log has the traceback.")


async def _in_thread(function: Callable[[], T]) -> T:
    # An abandoned thread can no longer write: its leader's term has ended.
    return await to_thread.run_sync(function, abandon_on_cancel=True)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
