"""Removes all that Truetally keeps about a deleted tenant. Its own documents are not touched."""

from functools import partial

from pymongo.collection import Collection

from truetally.core.errors import DocumentNotFound, InvalidCommand
from truetally.hook.operations.batches import owned_by
from truetally.hook.operations.procedure import Procedure
from truetally.hook.operations.settings import read_settings
from truetally.hook.operations.worker import Worker
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.store.operations.fences import ask_for_recount
from truetally.store.operations.guards import drop_guards
from truetally.store.operations.records import records
from truetally.store.receipts import bare_receipts_of
from truetally.store.rows import rows_of
from truetally.store.store import Store

PURGE = "purge"

# History goes before its pages, so that no checkpoint is ever seen without them.
_BY_TENANT_FIELD = ("jobs", "mismatches", "checkpoints", "checkpoint_pages", "operations")
_DELETES_PER_STEP = 200


class Purge(Procedure):
    reason = "project-purged"
    aborts_when_sealed = False

    def begin(self, store: Store, record: Document, session: Session) -> None:
        _require_deleted(store, record, session)
        run_sync(ask_for_recount(store, session, record))
        # A fold under way writes this document too, so it ends first or runs again.
        store.revisions.delete_one({"_id": record["tenant"]}, session=session)

    def finish(self, worker: Worker) -> None:
        store, tenant = worker.store, worker.record["tenant"]
        others = {"tenant": tenant, "_id": {"$ne": worker.record["_id"]}}
        for name in _BY_TENANT_FIELD:
            _empty(worker, store.own(name), others)
        _empty(worker, store.rows, rows_of(tenant))
        _empty(worker, store.ledger, {"tenants": {"$all": [tenant], "$size": 1}})
        _empty(worker, store.ledger, bare_receipts_of(tenant))
        worker.complete(self.reason, partial(_forget, store, worker.record))


def _require_deleted(store: Store, record: Document, session: Session) -> None:
    tenant, declared = record["tenant"], store.catalogue.settings
    if declared is None:
        if store.source.find_one(owned_by(store, record), collation=SIMPLE, session=session):
            raise InvalidCommand(f"Project {tenant!r:.80} has documents. Delete them first.")
    elif (settings := read_settings(store, tenant, session)) is not None:
        if not declared.deleted(settings):
            raise InvalidCommand(f"Project {tenant!r:.80} is not deleted. Delete it first.")
        return
    traces = [(store.revisions, {"_id": tenant}), (store.ledger, {"tenants": tenant})]
    if not any(collection.find_one(it, session=session) for collection, it in traces):
        raise DocumentNotFound(f"Nothing is kept about a project {tenant!r:.80}. Check the id.")


def _empty(worker: Worker, collection: Collection[Document], selector: Document) -> None:
    while found := collection.find(selector, {"_id": 1}, limit=_DELETES_PER_STEP).to_list():
        worker.commit(partial(_delete, collection, [it["_id"] for it in found]))


def _delete(collection: Collection[Document], ids: list[object], session: Session) -> None:
    collection.delete_many({"_id": {"$in": ids}}, session=session)


def _forget(store: Store, record: Document, session: Session) -> None:
    tenant = record["tenant"]
    store.ledger.delete_many({"tenants": {"$all": [tenant], "$size": 1}}, session=session)
    # An entry about a move between two tenants stays as the other's.
    left = {"$pull": {"tenants": tenant, "pending": tenant}}
    store.ledger.update_many({"tenants": tenant}, left, session=session)
    store.revisions.delete_one({"_id": tenant}, session=session)
    drop_guards(store, session, tenant)
    store.tenants.delete_one({"_id": tenant}, session=session)
    records(store).delete_one({"_id": record["_id"]}, session=session)
