"""What an import keeps beside its record: a page for each batch, listing what the batch loaded."""

from typing import Any, NamedTuple

from truetally.mongo.queries import Document, Session
from truetally.store.operations.records import numbered, records
from truetally.store.store import Store


class Loaded(NamedTuple):
    id: Any
    checksum: bytes  # of the whole document, as it was inserted


def add_loaded(store: Store, session: Session, record: Document, loaded: list[Loaded]) -> None:
    key = {"operation": record["_id"], "page": record["batches"]}
    page = {"_id": key, "tenant": record["tenant"], "items": loaded}
    records(store).insert_one(page, session=session)


def take_loaded(store: Store, session: Session, record: Document) -> list[Loaded]:
    """Removes and returns one page. It is empty when none is left."""
    page = records(store).find_one_and_delete(_pages(record), sort=[("_id", 1)], session=session)
    return [Loaded(*item) for item in page["items"]] if page else []


def forget_loaded(store: Store, session: Session, record: Document) -> None:
    records(store).delete_many(_pages(record), session=session)


def replace_error(store: Store, session: Session, record: Document, error: Document) -> None:
    records(store).update_one({"_id": record["_id"]}, {"$set": {"error": error}}, session=session)


def erase_import(store: Store, session: Session, record: Document) -> None:
    """For an import whose tenant never came to be, so that nothing could show its traces."""
    for name in ("batch", "end"):
        store.ledger.delete_many(numbered(record["_id"], name), session=session)
    unused: Document = {"_id": record["tenant"], "fences": [], "allowed": None, "families": None}
    store.tenants.delete_one(unused, session=session)
    records(store).delete_one({"_id": record["_id"]}, session=session)


def _pages(record: Document) -> Document:
    return numbered(record["_id"], "page")
