"""Cuts work into batches that fit a transaction, by count and by bytes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import bson
from bson.errors import BSONError

from truetally.core.errors import InvalidCommand
from truetally.core.footprint import CODEC
from truetally.hook.operations.worker import Worker
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import SIMPLE, Document, Session, listed
from truetally.store.config import Config
from truetally.store.operations import plans
from truetally.store.store import Store

SIZED_IDS: Document = {"$project": {"size": {"$bsonSize": "$$ROOT"}}}
# Options for a `with_ids` filter. Unhinted, each batch may walk the tenant's whole index.
BY_ID: Document = {"collation": SIMPLE, "hint": [("_id", 1)]}


def chunks[T](items: Iterable[tuple[T, int]], config: Config) -> Iterator[list[T]]:
    """Each item comes with its size in bytes."""
    chunk: list[T] = []
    total = 0
    for item, size in items:
        if chunk and (len(chunk) >= config.batch_documents or total + size > config.batch_bytes):
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size
    if chunk:
        yield chunk


def encoded(store: Store, value: Any, what: str) -> bytes:
    """With the caller's codec, such as its UUID representation."""
    try:
        return bson.encode(value, codec_options=store.caller_codec)
    except (BSONError, OverflowError, TypeError, ValueError) as error:
        raise InvalidCommand(f"MongoDB cannot store {what}: {error!s:.200}. Correct it.") from None


def as_stored(store: Store, value: Any, what: str) -> Any:
    return bson.decode(encoded(store, {"": value}, what), CODEC)[""]


def owned_by(store: Store, record: Document) -> Document:
    """The filter for the documents of the operation's tenant, and of its partition if any."""
    catalogue = store.catalogue
    selector = {
        path: _exactly(it) for path, it in catalogue.tenant.selector(record["tenant"]).items()
    }
    if catalogue.partition and record["partition"] is not None:
        selector[catalogue.partition] = _exactly(record["partition"])
    return selector


def _exactly(value: Any) -> Document:
    # Equality alone also matches an array that holds the value, which is nobody's document.
    return {"$eq": value, "$not": {"$type": "array"}}


def with_ids(selector: Document, ids: list[Any]) -> Document:
    return {"$and": [selector, {"_id": {"$in": ids}}]}


def drain(
    worker: Worker,
    selector: Document,
    change: Callable[[list[Any], Session], object],
    most: int | None = None,
) -> None:
    """Runs batches until nothing matches. `change` makes the given ids match no more."""
    store = worker.store
    limit = min(most or store.config.batch_documents, store.config.batch_documents)
    pipeline: list[Document] = [{"$match": selector}, {"$limit": limit}, SIZED_IDS]

    def batch(session: Session) -> int:
        cursor = store.source.aggregate(pipeline, session, collation=SIMPLE, batchSize=limit + 1)
        sized = ((it["_id"], it["size"]) for it in run_sync(listed(cursor)))
        for ids in islice(chunks(sized, store.config), 1):
            change(ids, session)
            return len(ids)
        return 0

    while worker.batch(batch):
        pass


def store_plan(worker: Worker, items: Iterable[tuple[Any, int]]) -> None:
    """Stores the whole list of work, one page per batch, and seals the operation."""
    drop_plan(worker)
    store, record, planned = worker.store, worker.record, 0
    for number, chunk in enumerate(chunks(items, store.config)):
        worker.commit(partial(plans.add_page, store, record, number, chunk))
        planned += len(chunk)
    worker.seal(planned=planned)


def follow_plan(worker: Worker, change: Callable[[list[Any], Session], object]) -> None:
    """A page goes in the transaction that applies it, so each applies once."""

    def batch(session: Session) -> int:
        if items := plans.take_page(worker.store, worker.record, session):
            change(items, session)
        return len(items)

    while worker.batch(batch):
        pass


def drop_plan(worker: Worker) -> None:
    while plans.has_pages(worker.store, worker.record):
        worker.commit(partial(plans.take_page, worker.store, worker.record))
