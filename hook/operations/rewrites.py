"""Operations whose writes are someone else's: an application's rewrite, or a fence."""

from collections.abc import Callable
from functools import partial

from truetally.core.operation_states import State
from truetally.hook.operations.procedure import KeepsBatches, Procedure
from truetally.hook.operations.worker import Work, Worker
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, Session
from truetally.store.operations.fences import RELEASED, REWRITTEN, ask_for_recount
from truetally.store.operations.records import claim_callback, public_operation


class Fence(Procedure):
    # Nobody can know that the other program has stopped writing.
    is_recovered = False

    def finish(self, worker: Worker) -> None:
        worker.complete(RELEASED, partial(_recount, worker))

    def roll_back(self, worker: Worker) -> None:
        worker.release(RELEASED, partial(_recount, worker))


def _recount(worker: Worker, session: Session) -> None:
    run_sync(ask_for_recount(worker.store, session, worker.record))


class ApplicationRewrite(KeepsBatches):
    # Only the application knows the passes that are left.
    is_recovered = False


class Rewrite:
    """An open rewrite. Reads of its families get the 503 until `finish`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.id: str = worker.record.id
        self.token: str = worker.record["token"]

    @property
    def batches(self) -> int:
        """How many batches have changed something, those of earlier workers included."""
        return self._worker.record.batches

    @property
    def is_finished(self) -> bool:
        return self._worker.record.is_finished

    def batch(self, change: Callable[[Session], int]) -> int:
        """`change(session)` writes in that session and returns how many documents it changed."""
        return self._worker.batch(change)

    def finish(
        self, save: Work | None = None, on_complete: Callable[[], object] | None = None
    ) -> Document:
        """`save(session)` commits with the release. `on_complete` runs once, after that commit."""
        worker = self._worker
        if worker.state is State.RUNNING:
            worker.seal()
        if worker.state is not State.COMPLETED:
            worker.complete(REWRITTEN, save)
        if on_complete and claim_callback(worker.store, worker.record):
            on_complete()
        return public_operation(worker.record)
