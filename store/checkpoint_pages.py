"""The checkpoint_pages collection: compressed pages, each named by its digest."""

from collections.abc import Iterable, Mapping

from pymongo import ReplaceOne

from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.store.history import page_id
from truetally.store.store import Store

_NAME = "checkpoint_pages"


async def read_pages(
    store: Store, tenant: str, names: Iterable[str], at: ClusterTime | None = None
) -> dict[str, bytes]:
    """Those that are stored whole, now or in a snapshot."""
    collection, selector = store.own(_NAME), {"_id": {"$in": list(names)}}
    found = await (
        read_at(collection, [{"$match": selector}], at) if at else listed(collection.find(selector))
    )
    return {page["_id"]: page["data"] for page in found if _is_whole(tenant, page)}


async def save_pages(
    store: Store, session: Session, tenant: str, pages: Mapping[str, bytes]
) -> None:
    writes = [
        ReplaceOne({"_id": name}, {"tenant": tenant, "data": data}, upsert=True)
        for name, data in pages.items()
    ]
    if writes:
        await maybe_await(store.own(_NAME).bulk_write(writes, ordered=False, session=session))


async def delete_unused(store: Store, session: Session, tenant: str, used: Iterable[str]) -> None:
    unused = {"tenant": tenant, "_id": {"$nin": list(used)}}
    await maybe_await(store.own(_NAME).delete_many(unused, session=session))


def _is_whole(tenant: str, page: Document) -> bool:
    is_ours = page.get("tenant") == tenant and isinstance(page.get("data"), bytes)
    return is_ours and page_id(tenant, page["data"]) == page["_id"]
