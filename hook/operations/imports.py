"""A staged import: new documents in a new partition, hidden until one write reveals them.

The partition is hidden from statistics only: any program can find the documents and write to them.
So nothing is written until all of the input has been checked, and a rollback removes only the
documents that are still exactly as they were loaded.
"""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo.errors import BulkWriteError

from truetally.core.errors import DocumentExists, InvalidCatalogue, InvalidCommand
from truetally.core.footprint import CODEC
from truetally.core.keys import spell
from truetally.hook.operations.batches import BY_ID, owned_by, with_ids
from truetally.hook.operations.import_input import NewDocument, checked_input, exists
from truetally.hook.operations.partitions import spelled_alike
from truetally.hook.operations.procedure import Procedure
from truetally.hook.operations.worker import Worker
from truetally.mongo.failures import Code
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.store.operations import imports
from truetally.store.operations.imports import Loaded
from truetally.store.store import Store

IMPORT = "import"

log = logging.getLogger("truetally.operations")


class Import(Procedure):
    """Override `begin`, `reveal`, `discard` and `keep` to keep a settings entry in step."""

    reason = "studies-imported"
    aborts_when_sealed = False

    def begin(self, store: Store, record: Document, session: Session) -> None:
        require_new_partition(store, record, session)

    def reveal(self, store: Store, record: Document, session: Session) -> None:
        """Runs in the transaction that reveals."""

    def discard(self, store: Store, record: Document, session: Session) -> None:
        """Runs in the transaction that ends a rollback."""

    def keep(self, store: Store, record: Document, session: Session) -> None:
        """Runs in place of `discard` when documents stay, because others have written to them."""
        self.reveal(store, record, session)

    def finish(self, worker: Worker) -> None:
        def save(session: Session) -> None:
            imports.forget_loaded(worker.store, session, worker.record)
            self.reveal(worker.store, worker.record, session)

        worker.complete(self.reason, save)

    def roll_back(self, worker: Worker) -> None:
        store, record = worker.store, worker.record
        error = record["error"]

        def save(session: Session) -> None:
            nonlocal error
            error, owned = record["error"], owned_by(store, record)
            if kept := store.source.count_documents(owned, collation=SIMPLE, session=session):
                error = _with_kept(record, kept)
                imports.replace_error(store, session, record, error)
                self.keep(store, record, session)
            else:
                self.discard(store, record, session)

        while worker.batch(partial(_remove_untouched, store, record)):
            pass
        worker.release("source-import-aborted", save)
        worker.record["error"] = error
        if "kept" in error:
            log.warning(error["message"], extra={"operation": record["_id"]})


def _with_kept(record: Document, kept: int) -> Document:
    message = (
        f"{record['error']['message']} {kept:,} of the import's documents may hold another "
        f"program's writes, so those stay, and count, as {spell(record['partition'])!r:.80}."
    )
    return {**record["error"], "message": message, "kept": kept}


def require_new_partition(store: Store, record: Document, session: Session = None) -> None:
    path, partition = store.catalogue.partition, record["partition"]
    if path is None:
        raise InvalidCatalogue(
            f"The catalogue {store.catalogue.name!r} has no partition, so it cannot hide an "
            "import. Declare one, or insert the documents directly."
        )
    if partition is None or isinstance(partition, list | dict):
        raise InvalidCommand(f"{partition!r:.80} cannot be a {path}. Give a text or an id.")
    alike = {**owned_by(store, record), path: {"$in": spelled_alike([partition])}}
    if store.source.find_one(alike, {"_id": 1}, collation=SIMPLE, session=session):
        raise DocumentExists(
            f"There are documents with the {path} {spell(partition)!r:.80}. "
            "An import needs a new one: name another, or to repeat a file pass --again."
        )


def stage(worker: Worker, documents: Iterable[Mapping[str, Any]]) -> None:
    """Checks all of the input, then writes it. Skips what an earlier worker wrote."""
    store, record = worker.store, worker.record
    tenant, partition, written = record["tenant"], record["partition"], record["documents"]
    with checked_input(store, tenant, partition, documents, written) as batches:
        for batch in batches:
            worker.batch(partial(_insert, store, worker.record, batch))


def rehearse(store: Store, record: Document, documents: Iterable[Mapping[str, Any]]) -> int:
    """Makes the checks of an import, writes nothing, and returns the number of documents."""
    require_new_partition(store, record)
    with checked_input(store, record["tenant"], record["partition"], documents) as batches:
        return sum(map(len, batches))


def _insert(store: Store, record: Document, batch: list[NewDocument], session: Session) -> int:
    try:
        store.source.insert_many([RawBSONDocument(it.data) for it in batch], session=session)
    except BulkWriteError as error:
        if not error.details["writeErrors"]:
            raise
        fault = error.details["writeErrors"][0]
        if fault["code"] == Code.DUPLICATE_KEY:
            raise exists(fault.get("keyValue") or fault["errmsg"]) from None
        raise InvalidCommand(
            f"MongoDB refused a document ({fault['errmsg']:.200}). Correct it."
        ) from None
    loaded = [Loaded(it.id, _checksum(it.data)) for it in batch]
    imports.add_loaded(store, session, record, loaded)
    return len(batch)


def _remove_untouched(store: Store, record: Document, session: Session) -> int:
    """Takes back one batch. A write that races with this makes the transaction run again."""
    loaded = imports.take_loaded(store, session, record)
    if not loaded:
        return 0
    checksums, owned = {it.checksum for it in loaded}, owned_by(store, record)
    options: Document = {**BY_ID, "session": session}
    untouched = []
    source: Any = store.source.with_options(CODEC.with_options(document_class=RawBSONDocument))
    for document in source.find(with_ids(owned, [it.id for it in loaded]), **options):
        if _checksum(document.raw) in checksums:
            untouched.append(document["_id"])
    store.source.delete_many(with_ids(owned, untouched), **options)
    return len(loaded)


def _checksum(data: bytes) -> bytes:
    return sha256(data).digest()[:16]
