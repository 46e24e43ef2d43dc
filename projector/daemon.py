"""The projector: stands by until it gets the lease, then supervises the fold and the tasks.

It runs in threads of its own, so that a busy application's thread pool cannot starve the lease.
"""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self
from uuid import uuid4

import anyio
import pymongo

from truetally.core.catalogue import Catalogue
from truetally.core.errors import (
    InvalidConfiguration,
    LeaseLost,
    NotInitialised,
    TruetallyError,
    UnsupportedFormat,
)
from truetally.mongo.clients import refuse_strict_api
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explained
from truetally.mongo.retry import Backoff
from truetally.projector.catalogue import CatalogueProjection
from truetally.projector.health import FOLD, Health
from truetally.projector.leader import Leader
from truetally.projector.projection import Definitions, PeriodicTask
from truetally.projector.rollups.projection import Rollups
from truetally.projector.setup_restorer import SetupRestorer
from truetally.projector.tailer import Tailer
from truetally.projector.term import Term
from truetally.store import lease, schema
from truetally.store.config import Config
from truetally.store.store import SHARED_PREFIX, DatabaseStore, Store

log = logging.getLogger("truetally.projector")

_MAX_PAUSE_SECONDS = 5.0
# A server that takes longer is away, and the lease is left to expire.
_RESIGN_SECONDS = 5.0
# One each for the lease, the stream, a recount and its next scan.
_MIN_CONNECTIONS = 4


class Projector:
    """Keeps every rollup of the database and the catalogues that it is given.

    Run as many as you like, each with the same catalogues: one holds the lease and the others
    stand by.
    """

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue | Sequence[Catalogue] | None = None,
        config: Config | None = None,
        *,
        only_job: str | None = None,
    ) -> None:
        catalogues = [catalogue] if isinstance(catalogue, Catalogue) else catalogue or ()
        self.store = DatabaseStore(database, config)
        self.stores = [Store(database, it, self.store.config) for it in catalogues]
        self.health = Health(self.store.config.health_seconds)
        self.holder = f"{socket.gethostname()}:{os.getpid()}:{uuid4().hex[:6]}"
        self.failure: BaseException | None = None
        self.restorers = [SetupRestorer(store) for store in self.stores]
        prefixes = [store.prefix for store in self.stores]
        self._candidate = lease.Holder(self.holder, prefixes, is_daemon=only_job is None)
        self._only_job = only_job
        self._stopping = threading.Event()
        self._term: Term | None = None
        self._refuse_what_cannot_work()

    @property
    def trouble(self) -> TruetallyError | None:
        return self.health.trouble

    def run(self) -> None:
        """Blocks until SIGINT or SIGTERM, then hands the lease over."""
        signalled: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: signalled.append(number))
        with self.running():
            while not (signalled or self._stopping.is_set()):
                time.sleep(0.05)

    async def serve(self) -> None:
        """Runs until `stop` is called or the task is cancelled."""
        thread = self._start()
        try:
            while not self._stopping.is_set():
                await anyio.sleep(0.05)
        finally:
            self.stop()
            with anyio.move_on_after(_RESIGN_SECONDS, shield=True):
                while thread.is_alive():
                    await anyio.sleep(0.01)
        if self.failure:
            raise self.failure

    @contextmanager
    def running(self) -> Iterator[Self]:
        """Runs in the background of this process."""
        thread = self._start()
        try:
            yield self
        finally:
            self.stop()
            thread.join(_RESIGN_SECONDS)
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        self._stopping.set()
        if term := self._term:
            term.end()

    def _refuse_what_cannot_work(self) -> None:
        refuse_strict_api(self.store.client)
        if len(set(self._candidate.catalogues)) < len(self.stores):
            raise InvalidConfiguration(SHARED_PREFIX)
        connections = self.store.client.options.pool_options.max_pool_size
        if self._candidate.is_daemon and 0 < (connections or 0) < _MIN_CONNECTIONS:
            raise InvalidConfiguration(
                f"With maxPoolSize={connections}, a recount would keep the projector from renewing "
                f"its lease. Give it a client with a maxPoolSize of at least {_MIN_CONNECTIONS}."
            )

    def _start(self) -> threading.Thread:
        self._stopping.clear()
        self.failure = None
        return self._spawn("projector", self._main)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """An exception that `work` lets out ends the daemon."""

        def run() -> None:
            try:
                # A client's timeoutMS is meant for its requests, and a recount can take longer.
                # Only then, since under any such setting the driver repeats a failed read for ever.
                with pymongo.timeout(0 if self.store.client.options.timeout else None):
                    work()
            except BaseException as error:
                self.failure = error
                self.stop()

        thread = threading.Thread(target=run, name=f"truetally-{name}", daemon=True)
        thread.start()
        return thread

    def _main(self) -> None:
        with explained():
            run_sync(schema.check_server(self.store))
            for store in self.stores:
                run_sync(schema.require_format(store))
        pause = 0.1 if self._only_job else min(self.store.config.lease_seconds / 10, 1.0)
        while not self._stopping.is_set():
            try:
                term = self._elect()
                self.health.note_success("election")
            except UnsupportedFormat:
                raise
            except Exception as error:
                self.health.report("election", error)
            else:
                if term:
                    self._lead(term)
            self._stopping.wait(pause)

    def _elect(self) -> Term | None:
        holder = run_sync(lease.read_holder(self.store))
        self.health.note_standby()
        if holder and not self._candidate.may_take_from(holder):
            self._stand_by(holder)
            return None
        for restorer, store in zip(self.restorers, self.stores, strict=True):
            restorer.restore()
            run_sync(schema.require_format(store))
        return Term.elect(self.store, self._candidate)

    def _stand_by(self, holder: lease.Holder) -> None:
        for restorer in self.restorers:
            restorer.seen = None
        lacking = [it.catalogue.name for it in self.stores if it.prefix not in holder.catalogues]
        if lacking and holder.is_daemon:
            raise InvalidConfiguration(
                f"The projector {holder.name} holds this database's lease, and lacks the catalogue "
                f"{lacking[0]!r}. Give every projector all catalogues, by repeating --catalogue."
            )

    def _lead(self, term: Term) -> None:
        log.info("took the lease", extra={"holder": self.holder})
        self._term, self.health.is_leader = term, True
        definitions = self._definitions(term)
        tasks = [
            PeriodicTask("lease", self.store.config.lease_seconds / 5, term.renew),
            PeriodicTask(FOLD, 0.02, Tailer(term, definitions, self.health).run),
            *(task for it in definitions for task in it.tasks(self._only_job)),
        ]
        try:
            threads = [self._spawn(it.name, partial(self._repeat, term, it)) for it in tasks]
            if not self._stopping.is_set():
                term.ended.wait()
        finally:
            # A thread that is still at work can no longer write: its term has ended.
            term.resign()
            self._term, self.health.is_leader = None, False
        for task in tasks:
            if task.wake:
                task.wake.set()
        # The tailer closes its cursor, and should still have a client for that.
        threads[1].join(0.5)
        self.health.forget_troubles()

    def _definitions(self, term: Term) -> list[Definitions]:
        catalogues = [
            CatalogueProjection(Leader(store, term), restorer)
            for store, restorer in zip(self.stores, self.restorers, strict=True)
        ]
        return [*catalogues, Rollups(term)]

    def _repeat(self, term: Term, task: PeriodicTask) -> None:
        # A failed renewal must be tried again before the lease runs out.
        longest = task.pause_seconds if task.name == "lease" else _MAX_PAUSE_SECONDS
        backoff = Backoff(0.05, longest)
        while not term.ended.is_set():
            started = time.monotonic()
            try:
                task.run()
            except UnsupportedFormat:
                raise
            except LeaseLost, NotInitialised:
                if not term.ended.is_set():
                    log.warning("lost the lease", extra={"holder": self.holder})
                    term.end()
            except Exception as error:
                if not term.ended.is_set():
                    self.health.report(task.name, error)
                if time.monotonic() - started > _MAX_PAUSE_SECONDS:
                    backoff.reset()
                term.ended.wait(backoff.pause())
            else:
                self.health.note_success(task.name)
                backoff.reset()
                (task.wake or term.ended).wait(task.pause_seconds)
                if task.wake:
                    task.wake.clear()
