"""An operation's plan: its list of work, in pages that are taken as they are done."""

from typing import Any

from truetally.mongo.queries import Session
from truetally.store.operations.records import Record, numbered, records
from truetally.store.store import Store


def add_page(store: Store, record: Record, number: int, items: list[Any], session: Session) -> None:
    page = {
        "_id": {"operation": record.id, "page": number},
        "tenant": record.tenant,
        "items": items,
    }
    records(store).insert_one(page, session=session)


def has_pages(store: Store, record: Record) -> bool:
    return records(store).find_one(numbered(record.id, "page"), ["_id"]) is not None


def take_page(store: Store, record: Record, session: Session) -> list[Any]:
    """Removes the first page and returns its items. There are none when the plan is done."""
    pages = numbered(record.id, "page")
    page = records(store).find_one_and_delete(pages, sort=[("_id", 1)], session=session)
    return list(page["items"]) if page else []
