"""Removes all that Truetally keeps about a deleted tenant. Its own documents are not touched."""

from functools import partial

from truetally.core.errors import DocumentNotFound, InvalidCommand
from truetally.hook.operations.batches import owned_by
from truetally.hook.operations.procedure import Procedure
from truetally.hook.operations.settings import read_settings
from truetally.hook.operations.worker import Worker
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import SIMPLE, Session
from truetally.store.operations import purges
from truetally.store.operations.fences import ask_for_recount
from truetally.store.operations.records import Record
from truetally.store.store import Store

PURGE = "purge"


class Purge(Procedure):
    reason = "project-purged"
    aborts_when_sealed = False

    def begin(self, store: Store, record: Record, session: Session) -> None:
        _require_deleted(store, record, session)
        run_sync(ask_for_recount(store, session, record))
        # A fold under way writes that document too, so it ends first or runs again.
        purges.forget_revisions(store, record.tenant, session)

    def finish(self, worker: Worker) -> None:
        for traces in purges.find_traces(worker.store, worker.record):
            worker.commit(traces.delete)
        worker.complete(self.reason, partial(purges.forget_tenant, worker.store, worker.record))


def _require_deleted(store: Store, record: Record, session: Session) -> None:
    tenant, declared = record.tenant, store.catalogue.settings
    if declared is None:
        if store.source.find_one(owned_by(store, record), collation=SIMPLE, session=session):
            raise InvalidCommand(f"The tenant {tenant!r:.80} has documents. Delete them first.")
    elif (settings := read_settings(store, tenant, session)) is not None:
        if not declared.deleted(settings):
            raise InvalidCommand(f"The tenant {tenant!r:.80} is not deleted. Delete it first.")
        return
    if not purges.has_traces(store, tenant, session):
        raise DocumentNotFound(f"Nothing is kept about a tenant {tenant!r:.80}. Check the id.")
