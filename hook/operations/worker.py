"""One generation of an operation's lease. Every write of the operation goes through it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pymongo.errors import PyMongoError

from truetally.core.operation_states import State, Step
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, Session
from truetally.store.operations import claims, guards, leases
from truetally.store.operations.records import Record
from truetally.store.store import Store
from truetally.store.transactions import transact

# Runs inside a transaction, perhaps several times, so it has no effect outside the session.
Work = Callable[[Session], object]
# Called with the record after each committed step.
OnStep = Callable[[Record], None]


class Worker:
    def __init__(
        self, store: Store, record: Record, session: Session, on_step: OnStep | None = None
    ) -> None:
        self.store = store
        self.record = record
        self._session = session
        self._on_step = on_step

    @property
    def state(self) -> State:
        return self.record.state

    @contextmanager
    def leased(self) -> Iterator[None]:
        """Keeps the lease alive, and gives it up if the operation is left unfinished."""
        stopped = threading.Event()
        heart = threading.Thread(target=self._renew_until, args=[stopped], daemon=True)
        heart.start()
        try:
            yield
        finally:
            stopped.set()
            heart.join()
            if not self.record.is_finished:
                with suppress(PyMongoError):
                    run_sync(leases.let_go(self.store, self.record))

    def _renew_until(self, stopped: threading.Event) -> None:
        while not stopped.wait(self.store.config.operation_lease_seconds / 4):
            with suppress(PyMongoError):
                if run_sync(leases.renew(self.store, self.record)) is None:
                    return

    def refresh(self) -> None:
        """After an interruption, only the stored record says whether the last step committed."""
        record = run_sync(leases.renew(self.store, self.record))
        if record is None:
            raise leases.superseded(self.record)
        self.record = record

    def await_guarded_writes(self) -> None:
        """Afterwards, no write can add a reference that read the settings before this call."""
        guards.await_guarded_writes(self.store, self.record.tenant)

    def batch(self, change: Callable[[Session], int]) -> int:
        """`change` writes the source and returns the number of documents, which is returned."""
        changed = 0

        def work(record: Record, session: Session) -> Record:
            nonlocal changed
            changed = change(session)
            if not changed:
                return record
            if record.state != State.ABORTING:
                claims.require_room(self.store, record.batches)
            return run_sync(claims.add_receipt(self.store, session, record, changed))

        self._step("batch", work)
        claims.BATCHES.labels(self.record.kind).inc()
        return changed

    def commit(self, work: Work) -> None:
        """A step that leaves the source alone, and so needs no receipt."""
        self._step("batch", lambda record, session: _after(work, session, record))

    def seal(self, **facts: Any) -> None:
        """`facts` join the record, for whoever finishes the operation."""
        self._step("seal", lambda record, session: record, **facts)

    def complete(self, reason: str, save: Work | None = None) -> None:
        """Runs `save`, drops the fence and reveals the partition, all in one transaction."""
        self._end("complete", reason, save)

    def abort(self, error: Document) -> None:
        self._step("abort", lambda record, session: record, error=error)

    def release(self, reason: str, save: Work | None = None) -> None:
        """Ends an aborted operation as `complete` ends the others."""
        self._end("release", reason, save)

    def _end(self, step: Step, reason: str, save: Work | None) -> None:
        def work(record: Record, session: Session) -> Record:
            ended = run_sync(claims.drop_fence(self.store, session, record, reason))
            return _after(save, session, ended)

        try:
            self._step(step, work)
        except Exception:
            claims.FAILED_RELEASES.inc()
            raise
        claims.OPERATIONS.labels(self.record.kind, self.record.state).inc()

    def _step(self, step: Step, work: Callable[[Record, Session], Record], **fields: Any) -> None:
        async def fenced(session: Session) -> Record:
            stepped = await leases.take_step(self.store, session, self.record, step, **fields)
            return work(stepped, session)

        self.record = run_sync(transact(self.store, fenced, self._session))
        if self._on_step and not self.record.is_finished:
            self._on_step(self.record)


def _after(work: Work | None, session: Session, record: Record) -> Record:
    if work:
        work(session)
    return record
