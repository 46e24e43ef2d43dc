"""Bulk update and delete. The documents are listed first, so each changes at most once."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import bson
from pymongo.errors import OperationFailure

from truetally.core.errors import InvalidCommand
from truetally.core.footprint import CODEC
from truetally.hook.operations.batches import (
    BY_ID,
    SIZED_IDS,
    drop_plan,
    follow_plan,
    owned_by,
    store_plan,
    with_ids,
)
from truetally.hook.operations.procedure import KeepsBatches
from truetally.hook.operations.worker import Worker
from truetally.mongo.failures import Code
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.store.operations.records import Record
from truetally.store.store import Store

BULK_UPDATE = "bulk-update"
BULK_DELETE = "bulk-delete"


class Planned(KeepsBatches):
    """An operation whose `store_plan` items are applied by `change`, a page at a time."""

    def change(self, store: Store, record: Record, items: list[Any], session: Session) -> None:
        raise NotImplementedError

    def save(self, store: Store, record: Record, session: Session) -> None:
        """Runs in the transaction that completes."""

    def finish(self, worker: Worker) -> None:
        follow_plan(worker, partial(self.change, worker.store, worker.record))
        worker.complete(self.reason, partial(self.save, worker.store, worker.record))

    def roll_back(self, worker: Worker) -> None:
        drop_plan(worker)
        worker.release("studies-bulk-changed")


class Matching(Planned):
    """Plans the ids of the tenant's documents that match `selector`."""

    def selector(self, record: Record) -> Document:
        selector: Document = _request(record)["filter"]
        return selector

    def matching(self, store: Store, record: Record) -> Document:
        return {"$and": [owned_by(store, record), self.selector(record)]}

    def load(self, worker: Worker) -> None:
        store_plan(worker, self._ids(worker.store, worker.record))

    def _ids(self, store: Store, record: Record) -> Iterator[tuple[Any, int]]:
        # A scan may meet a document twice if it changes meanwhile.
        once = {"$group": {"_id": "$_id", "size": {"$max": "$size"}}}
        pipeline = [
            {"$match": self.matching(store, record)},
            SIZED_IDS,
            once,
            {"$sort": {"_id": 1}},
        ]
        with store.source.aggregate(pipeline, collation=SIMPLE, allowDiskUse=True) as found:
            yield from ((it["_id"], it["size"]) for it in found)


class BulkUpdate(Matching):
    def change(self, store: Store, record: Record, items: list[Any], session: Session) -> None:
        request, owned = _request(record), owned_by(store, record)
        options: Document = {**BY_ID, "session": session}
        before = store.source.count_documents(with_ids(owned, items), **options)
        try:
            store.source.update_many(
                with_ids(self.matching(store, record), items),
                request["update"],
                array_filters=request["array_filters"],
                **options,
            )
        except OperationFailure as error:
            if error.code == Code.INVALID_OPTIONS and "shard key" in str(error):
                raise _cannot_move(store) from error
            raise
        # The other tenant has no fence and gets no receipt.
        if store.source.count_documents(with_ids(owned, items), **options) != before:
            raise _cannot_move(store)


def _cannot_move(store: Store) -> InvalidCommand:
    return InvalidCommand(
        f"A bulk update cannot change {store.catalogue.tenant.path}, or a shard key. "
        "Move documents with the hook, one by one."
    )


class BulkDelete(Matching):
    def change(self, store: Store, record: Record, items: list[Any], session: Session) -> None:
        selector = with_ids(self.matching(store, record), items)
        store.source.delete_many(selector, session=session, **BY_ID)


def _request(record: Record) -> Document:
    """Stored as bytes, since its names start with $."""
    return bson.decode(record["parameters"]["request"], CODEC)
