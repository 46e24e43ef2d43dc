"""A staged import: new documents in a new partition, hidden until one write reveals them."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from bson import ObjectId
from bson.errors import InvalidId
from bson.raw_bson import RawBSONDocument
from pymongo.errors import BulkWriteError

from truetally.core.errors import DocumentExists, InvalidCatalogue, InvalidCommand
from truetally.core.keys import spell
from truetally.hook.operations.batches import (
    BY_ID,
    as_stored,
    chunks,
    drain,
    encoded,
    owned_by,
    with_ids,
)
from truetally.hook.operations.procedure import Procedure
from truetally.hook.operations.worker import Worker
from truetally.mongo.failures import Code
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.store.store import Store

IMPORT = "import"


class Import(Procedure):
    """Override `begin`, `reveal` and `discard` to keep a settings entry in step."""

    reason = "studies-imported"
    aborts_when_sealed = False

    def begin(self, store: Store, record: Document, session: Session) -> None:
        path, partition = store.catalogue.partition, record["partition"]
        if path is None:
            raise InvalidCatalogue(
                f"The catalogue {store.catalogue.name!r} has no partition, so it cannot hide an "
                "import. Declare one, or insert the documents directly."
            )
        if partition is None or isinstance(partition, list | dict):
            raise InvalidCommand(f"{partition!r:.80} cannot be a {path}. Give a text or an id.")
        alike = {**owned_by(store, record), path: {"$in": _spelled_alike(partition)}}
        if store.source.find_one(alike, {"_id": 1}, collation=SIMPLE, session=session):
            raise DocumentExists(
                f"The project has documents with the {path} {spell(partition)!r:.80}. "
                "An import needs a new one: name another, or to repeat a file pass --again."
            )

    def reveal(self, store: Store, record: Document, session: Session) -> None:
        """Runs in the transaction that reveals."""

    def discard(self, store: Store, record: Document, session: Session) -> None:
        """Runs in the transaction that ends a rollback."""

    def finish(self, worker: Worker) -> None:
        worker.complete(self.reason, partial(self.reveal, worker.store, worker.record))

    def roll_back(self, worker: Worker) -> None:
        source, staged = worker.store.source, owned_by(worker.store, worker.record)

        def remove(ids: list[Any], session: Session) -> None:
            source.delete_many(with_ids(staged, ids), session=session, **BY_ID)

        drain(worker, staged, remove)
        worker.release("source-import-aborted", partial(self.discard, worker.store, worker.record))


def _spelled_alike(partition: Any) -> list[Any]:
    """Partitions are hidden by their spelling, so hiding "7" would hide 7 as well."""
    text = spell(partition)
    values = [partition, text]
    with suppress(InvalidId):
        values.append(ObjectId(text))
    if text.removeprefix("-").isdecimal() and len(text) < 19:
        values.append(int(text))
    return values


def stage(worker: Worker, documents: Iterable[Mapping[str, Any]]) -> None:
    """Writes each batch while the next is being read. Skips what an earlier worker wrote."""
    remaining = islice(documents, worker.record["documents"], None)
    writing: Future[int] | None = None
    with ThreadPoolExecutor(1, "truetally-import") as writer:
        for chunk in chunks(_prepared(worker, remaining), worker.store.config):
            if writing:
                writing.result()
            writing = writer.submit(worker.batch, partial(_insert, worker.store, chunk))
        # Inside the block, so that an interrupt here still waits for the batch under way.
        if writing:
            writing.result()


def _prepared(
    worker: Worker, documents: Iterable[Mapping[str, Any]]
) -> Iterator[tuple[RawBSONDocument, int]]:
    store, record = worker.store, worker.record
    catalogue = store.catalogue
    places = [
        (catalogue.tenant.path.split("."), catalogue.tenant.value(record["tenant"])),
        (str(catalogue.partition).split("."), record["partition"]),
    ]
    for number, given in enumerate(documents, record["documents"] + 1):
        if not isinstance(given, Mapping):
            raise InvalidCommand(f"Item {number:,} is not a document. Give dictionaries.")
        document = dict(given)
        if "_id" not in document:
            document["_id"] = ObjectId()
        for names, value in places:
            _place(store, document, names, value, number)
        data = encoded(store, document, "a document")
        yield RawBSONDocument(data), len(data)


def _place(store: Store, document: Document, names: list[str], value: Any, number: int) -> None:
    for name in names[:-1]:
        inner = document.get(name, {})
        if not isinstance(inner, Mapping):
            raise InvalidCommand(f"In document {number:,}, {name} must be an object. Correct it.")
        document[name] = document = dict(inner)
    given = document.get(names[-1])
    if given is not None and spell(as_stored(store, given, "a document")) != spell(value):
        raise InvalidCommand(
            f"Document {number:,} has the {'.'.join(names)} {spell(given)!r:.80}, and this import "
            f"is for {spell(value)!r:.80}. Leave the field out, or import that part by itself."
        )
    document[names[-1]] = value


def _insert(store: Store, chunk: list[Any], session: Session) -> int:
    try:
        store.source.insert_many(chunk, session=session)
    except BulkWriteError as error:
        if not error.details["writeErrors"]:
            raise
        fault = error.details["writeErrors"][0]
        if fault["code"] == Code.DUPLICATE_KEY:
            raise DocumentExists(
                f"A document with {fault.get('keyValue') or fault['errmsg']!s:.200} exists. "
                "An import adds new documents only: change that value or leave it out."
            ) from None
        raise InvalidCommand(
            f"MongoDB refused a document ({fault['errmsg']:.200}). Correct it."
        ) from None
    return len(chunk)
