"""Starts, resumes and aborts operations of any kind."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name

from truetally.core.errors import (
    FamilyFenced,
    InvalidCatalogue,
    InvalidCommand,
    OperationConflict,
)
from truetally.core.operation_states import State
from truetally.hook.operations.bulk import BULK_DELETE, BULK_UPDATE, BulkDelete, BulkUpdate
from truetally.hook.operations.imports import IMPORT, Import
from truetally.hook.operations.procedure import Finding, Procedure, aborted, drive, stop
from truetally.hook.operations.purge import PURGE, Purge
from truetally.hook.operations.rewrites import ApplicationRewrite, Fence
from truetally.hook.operations.worker import OnStep, Worker
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.mongo.retry import Backoff
from truetally.store.operations.claims import Claim, claim
from truetally.store.operations.fences import FENCE, REWRITE
from truetally.store.operations.leases import take_over
from truetally.store.operations.records import Record, public_operation, require_record
from truetally.store.schema import require_format
from truetally.store.store import Store

_BUILT_IN: dict[str, type[Procedure]] = {
    IMPORT: Import,
    BULK_UPDATE: BulkUpdate,
    BULK_DELETE: BulkDelete,
    FENCE: Fence,
    REWRITE: ApplicationRewrite,
    PURGE: Purge,
}
# The first and the longest pause while waiting for another worker.
POLL_SECONDS = 0.05, 0.5


class Runner:
    def __init__(self, store: Store, on_step: OnStep | None = None) -> None:
        self._store = store
        self._on_step = on_step

    def procedure(self, kind: str) -> Procedure:
        name = self._store.catalogue.operations.get(kind)
        try:
            found = _BUILT_IN[kind] if name is None else resolve_name(name)
        except (LookupError, ImportError, AttributeError, ValueError) as error:
            raise InvalidCatalogue(
                f"The operation kind {kind!r:.80} cannot be loaded ({error!r:.200}). Name its "
                "Procedure class in the catalogue's `operations`, as module:name."
            ) from error
        if not (isinstance(found, type) and issubclass(found, Procedure)):
            raise InvalidCatalogue(f"{name} is not a Procedure class. Name one.")
        return found()

    def procedures(self) -> list[Procedure]:
        """The catalogue's own."""
        return [self.procedure(kind) for kind in self._store.catalogue.operations]

    def findings(self) -> list[Finding]:
        return [it for procedure in self.procedures() for it in procedure.findings(self._store)]

    @contextmanager
    def claimed(self, wanted: Claim) -> Iterator[Worker]:
        """The worker's record is finished already if the operation is a repeat."""
        store = self._store
        if wanted.kind not in (FENCE, REWRITE, PURGE):
            store.catalogue.require_writable()
        run_sync(require_format(store))
        store.catalogue.tenant.value(wanted.tenant)
        begin = partial(self.procedure(wanted.kind).begin, store)
        with store.client.start_session() as session:
            seconds = store.config.operation_lease_seconds
            record = run_sync(claim(store, wanted, seconds, session, begin))
            worker = Worker(store, record, session, self._on_step)
            with worker.leased():
                _refuse_aborted(record)
                yield worker

    def run(self, wanted: Claim, load: Callable[[Worker], None] | None = None) -> Document:
        with self.claimed(wanted) as worker:
            if not worker.record.is_finished:
                drive(self.procedure(wanted.kind), worker, load)
        _refuse_aborted(worker.record)
        return public_operation(worker.record)

    def resume(self, operation_id: str) -> Document:
        record = run_sync(require_record(self._store, operation_id))
        if record.is_finished:
            return public_operation(record)
        procedure, state = self.procedure(record.kind), record.state
        if record.kind == REWRITE and state != State.ABORTING:
            raise InvalidCommand(
                "Only its application can finish this rewrite. Start it there again with the id "
                f"{operation_id!r}, or abort it."
            )
        if record.kind == FENCE and not record["abandoned"]:
            raise FamilyFenced("The fence has not expired. End it with `truetally fence release`.")
        # Taking this one from a living worker would throw its work away.
        is_lossy = state == State.RUNNING and not procedure.loads_itself
        return self._end(record, partial(drive, procedure), is_lossy)

    def abort(self, operation_id: str) -> Document:
        record = run_sync(require_record(self._store, operation_id))
        if record.is_finished:
            return public_operation(record)
        action = partial(stop, self.procedure(record.kind), cause=aborted("It was aborted."))
        # A rewrite that was opened over HTTP has no worker whose end could be awaited.
        has_worker = record.kind == REWRITE and record.has_worker
        return self._end(record, action, only_abandoned=has_worker)

    def recover(self, record: Record) -> bool:
        """Ends an abandoned operation, if that is possible without its first worker."""
        procedure = self.procedure(record.kind)
        if not procedure.is_recovered and record.state != State.ABORTING:
            return False
        return self._take_over(record, partial(drive, procedure), if_expired=True) is not None

    def _end(
        self, record: Record, action: Callable[[Worker], None], only_abandoned: bool
    ) -> Document:
        first_expiry, backoff = record["expires_at"], Backoff(*POLL_SECONDS)
        while not record.is_finished:
            if ended := self._take_over(record, action, only_abandoned):
                return public_operation(ended)
            time.sleep(backoff.pause())
            record = run_sync(require_record(self._store, record.id))
            if only_abandoned and not record.is_finished and record["expires_at"] > first_expiry:
                raise FamilyFenced(
                    f"The worker of the {record.kind} {record.id!r} is alive. "
                    "Let it finish, or stop it first."
                )
        return public_operation(record)

    def _take_over(
        self, seen: Record, action: Callable[[Worker], None], if_expired: bool
    ) -> Record | None:
        store = self._store
        with store.client.start_session() as session:
            seconds = store.config.operation_lease_seconds
            record = run_sync(take_over(store, seen, seconds, session, if_expired))
            if record is None:
                return None
            worker = Worker(store, record, session, self._on_step)
            with worker.leased():
                action(worker)
            return worker.record


def _refuse_aborted(record: Record) -> None:
    if record.state == State.ABORTED:
        raise OperationConflict(
            f"The operation {record.id!r} was aborted. Start a new one with its own id. "
            f"Its record says: {record['error']['message']}"
        )
