"""Everything that is kept about one tenant, and its removal."""

from collections.abc import Iterator
from typing import NamedTuple

from pymongo.collection import Collection

from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, Session
from truetally.store.operations.guards import drop_guards
from truetally.store.operations.records import Record, records
from truetally.store.receipts import bare_receipts_of
from truetally.store.rows import rows_of
from truetally.store.samples import remove_samples_of
from truetally.store.store import Store

# History goes before its pages, so that no checkpoint is ever seen without them.
_BY_TENANT_FIELD = ("jobs", "mismatches", "checkpoints", "checkpoint_pages", "operations")
_DELETES_PER_STEP = 200


class Traces(NamedTuple):
    """As many documents as one transaction should delete."""

    collection: Collection[Document]
    ids: list[object]

    def delete(self, session: Session) -> None:
        self.collection.delete_many({"_id": {"$in": self.ids}}, session=session)


def has_traces(store: Store, tenant: str, session: Session) -> bool:
    places = [(store.revisions, {"_id": tenant}), (store.ledger, {"tenants": tenant})]
    return any(collection.find_one(it, session=session) for collection, it in places)


def forget_revisions(store: Store, tenant: str, session: Session) -> None:
    store.revisions.delete_one({"_id": tenant}, session=session)


def find_traces(store: Store, purge: Record) -> Iterator[Traces]:
    """Delete each batch before asking for the next."""
    tenant = purge.tenant
    others: Document = {"tenant": tenant, "_id": {"$ne": purge.id}}
    places = [(store.own(name), others) for name in _BY_TENANT_FIELD]
    places.append((store.rows, rows_of(tenant)))
    places += [(store.ledger, it) for it in (_entries_of(tenant), bare_receipts_of(tenant))]
    for collection, selector in places:
        while found := collection.find(selector, ["_id"], limit=_DELETES_PER_STEP).to_list():
            yield Traces(collection, [it["_id"] for it in found])


def forget_tenant(store: Store, purge: Record, session: Session) -> None:
    """The last traces, those of the purge itself included."""
    tenant = purge.tenant
    store.ledger.delete_many(_entries_of(tenant), session=session)
    # An entry about a move between two tenants stays as the other's.
    left = {"$pull": {"tenants": tenant, "pending": tenant}}
    store.ledger.update_many({"tenants": tenant}, left, session=session)
    forget_revisions(store, tenant, session)
    drop_guards(store, session, tenant)
    run_sync(remove_samples_of(store, session, tenant))
    store.tenants.delete_one({"_id": tenant}, session=session)
    records(store).delete_one({"_id": purge.id}, session=session)


def _entries_of(tenant: str) -> Document:
    return {"tenants": {"$all": [tenant], "$size": 1}}
