"""What one kind of operation does, and the one way in which all kinds are driven to an end."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from pymongo.errors import ConnectionFailure, PyMongoError

from truetally.core.errors import BulkSourceIncomplete, CommitUnknown, LeaseLost, TruetallyError
from truetally.core.operation_states import State
from truetally.hook.operations.worker import Worker
from truetally.mongo.failures import explain, is_transient
from truetally.mongo.queries import Document, Session
from truetally.store.operations.records import Record
from truetally.store.store import Store

if TYPE_CHECKING:
    from truetally.hook.operations.library import Operations

log = logging.getLogger("truetally.operations")

# After these the operation is intact, and another worker can carry on.
_RESUMABLE = (LeaseLost, CommitUnknown, ConnectionFailure)


class Finding(NamedTuple):
    """Something that operations have left in the application's documents."""

    detail: str
    remedy: str
    # Whether `doctor` should fail. If not, it only names it.
    is_fault: bool = True
    # Whether only Truetally can undo it, so that `uninstall` must refuse.
    blocks_uninstall: bool = False


class Procedure:
    """Holds no state: all that it needs is in the operation's record, so anyone can finish it."""

    reason = "studies-bulk-changed"
    # Whether the daemon should finish an abandoned one.
    is_recovered = True
    # Whether a sealed one can still be aborted. If not, aborting finishes it.
    aborts_when_sealed = True

    def begin(self, store: Store, record: Record, session: Session) -> None:
        """Runs in the transaction that claims. Raising refuses the operation."""

    def load(self, worker: Worker) -> None:
        """Takes the operation to its seal, if that needs no input from its first worker."""
        raise NotImplementedError

    def finish(self, worker: Worker) -> None:
        """Takes a sealed operation to `worker.complete`."""
        worker.complete(self.reason)

    def roll_back(self, worker: Worker) -> None:
        """Takes an aborting operation to `worker.release`."""
        worker.release(self.reason)

    def stopped(self, record: Record, cause: Document) -> Document:
        """The error to record for an abort."""
        return cause

    def findings(self, store: Store) -> Iterable[Finding]:
        """For `doctor` and `uninstall`. Writes nothing."""
        return ()

    def sweep(self, operations: Operations) -> Iterable[Callable[[], object]]:
        """Routine work, in short pieces, which the daemon runs every `sweep_seconds`."""
        return ()

    @property
    def loads_itself(self) -> bool:
        return type(self).load is not Procedure.load


class KeepsBatches(Procedure):
    """An abort leaves the committed batches, and records where it stopped."""

    def stopped(self, record: Record, cause: Document) -> Document:
        if record.state == State.RUNNING and not record.batches:
            return cause
        planned = f" of {record['planned']:,}" if "planned" in record else ""
        error = BulkSourceIncomplete(
            f"The {record.kind} stopped after {record.documents:,}{planned} documents, whose "
            f"changes stay. Start a new one for the rest. The cause: {cause['message']}"
        )
        return error.to_dict()


def aborted(why: str) -> Document:
    return {"error": "OperationAborted", "message": why}


def drive(
    procedure: Procedure, worker: Worker, load: Callable[[Worker], None] | None = None
) -> None:
    """Carries on from the record's state. A failure aborts, unless others can carry on."""
    if worker.state is State.RUNNING and not (load or procedure.loads_itself):
        worker.abort(aborted("Its worker stopped before it had read all of its input."))
    if worker.state is State.ABORTING:
        return procedure.roll_back(worker)
    try:
        if worker.state is State.RUNNING:
            (load or procedure.load)(worker)
        return procedure.finish(worker)
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, _RESUMABLE) or is_transient(error):
            raise
        _stop_after(error, procedure, worker)
        recorded = worker.record.get("error", {})
        if isinstance(error, Exception) and recorded.get("error") == BulkSourceIncomplete.__name__:
            raise BulkSourceIncomplete(recorded["message"]) from error
        raise


def stop(procedure: Procedure, worker: Worker, cause: Document) -> None:
    if worker.state is State.SEALED and not procedure.aborts_when_sealed:
        return procedure.finish(worker)
    if worker.state is not State.ABORTING:
        worker.abort(procedure.stopped(worker.record, cause))
    return procedure.roll_back(worker)


def _stop_after(error: BaseException, procedure: Procedure, worker: Worker) -> None:
    try:
        worker.refresh()
        stop(procedure, worker, _described(error))
    except (TruetallyError, PyMongoError) as second:
        # The caller hears of the first failure. Recovery deals with what is left.
        facts = {"operation": worker.record.id, "error": str(second)}
        log.warning("a failed operation could not be ended", extra=facts)


def _described(error: BaseException) -> Document:
    if isinstance(error, PyMongoError):
        error = explain(error)
    if isinstance(error, TruetallyError):
        return error.to_dict()
    if isinstance(error, KeyboardInterrupt):
        return aborted("It was interrupted.")
    return aborted(f"{error!r:.300}")
