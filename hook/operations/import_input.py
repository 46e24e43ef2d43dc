"""An import's input, read to its end and checked before any of it reaches the database."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import bson
from bson import ObjectId

from truetally.core.errors import DocumentExists, InvalidCommand
from truetally.core.footprint import CODEC
from truetally.core.keys import spell
from truetally.hook.operations.batches import BY_ID, as_stored, chunks, encoded
from truetally.mongo.queries import Document
from truetally.store.store import Store

_MAX_DOCUMENT_BYTES = 16 * 1024 * 1024
_NEW_ONLY = "An import adds new documents only: change that value or leave it out."


class NewDocument(NamedTuple):
    id: Any
    data: bytes  # BSON


@contextmanager
def checked_input(
    store: Store,
    tenant: str,
    partition: Any,
    documents: Iterable[Mapping[str, Any]],
    skip: int = 0,
) -> Iterator[Iterator[list[NewDocument]]]:
    """The documents in batches, less the first `skip`. They wait in a temporary file."""
    # An empty name is a private file that SQLite erases itself, even after a crash.
    with closing(sqlite3.connect("")) as spool:
        try:
            spool.execute("PRAGMA journal_mode = OFF")
            spool.execute("CREATE TABLE input (id, is_given, data)")
            spool.execute("CREATE UNIQUE INDEX given_ids ON input (id) WHERE is_given")
            _fill(spool, store, tenant, partition, documents)
        except sqlite3.OperationalError as error:
            raise InvalidCommand(
                f"There is no temporary space for the import ({error}). Free some, or set TMPDIR."
            ) from error
        given = spool.execute("SELECT id FROM input WHERE is_given AND rowid > ?", (skip,))
        for ids in chunks(((_decoded(key), len(key)) for (key,) in given), store.config):
            if found := store.source.find_one({"_id": {"$in": ids}}, {"_id": 1}, **BY_ID):
                raise exists(found)
        rows = spool.execute("SELECT id, data FROM input WHERE rowid > ? ORDER BY rowid", (skip,))
        sized = ((NewDocument(_decoded(key), data), len(data)) for key, data in rows)
        yield chunks(sized, store.config)


def exists(fields: object) -> DocumentExists:
    return DocumentExists(f"A document with {fields!s:.200} exists. {_NEW_ONLY}")


def _decoded(key: bytes) -> Any:
    return bson.decode(key, CODEC)[""]


def _fill(
    spool: sqlite3.Connection,
    store: Store,
    tenant: str,
    partition: Any,
    documents: Iterable[Mapping[str, Any]],
) -> None:
    catalogue = store.catalogue
    places = [
        *((path.split("."), it) for path, it in catalogue.tenant.selector(tenant).items()),
        (str(catalogue.partition).split("."), partition),
    ]
    for number, given in enumerate(documents, 1):
        if not isinstance(given, Mapping):
            raise InvalidCommand(f"Item {number:,} is not a document. Give dictionaries.")
        document = dict(given)
        if "_id" not in document:
            document["_id"] = ObjectId()
        elif isinstance(document["_id"], list | tuple | bson.Regex | re.Pattern):
            raise InvalidCommand(f"The _id of document {number:,} cannot be an id. Change it.")
        for names, value in places:
            _place(store, document, names, value, number)
        data = encoded(store, document, f"document {number:,}")
        if len(data) > _MAX_DOCUMENT_BYTES:
            raise InvalidCommand(f"Document {number:,} is over MongoDB's 16 MiB. Shorten it.")
        key = encoded(store, {"": document["_id"]}, "an id")
        try:
            spool.execute("INSERT INTO input VALUES (?, ?, ?)", (key, "_id" in given, data))
        except sqlite3.IntegrityError:
            raise DocumentExists(
                f"Document {number:,} repeats the _id {document['_id']!r:.80}. {_NEW_ONLY}"
            ) from None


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
