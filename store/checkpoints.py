"""The checkpoints collection: manifests, and tombstones of those that retention removed.

`store.history` says what a manifest holds. One may be damaged, so they stay plain documents.
"""

from collections.abc import Iterable

from pymongo import ReplaceOne

from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.store.store import Store

_NAME = "checkpoints"
_TOMBSTONE = ("tenant", "as_of", "observed_at", "trigger")


async def add_manifest(store: Store, session: Session, manifest: Document) -> None:
    await maybe_await(store.own(_NAME).insert_one(manifest, session=session))


async def newest_manifest(store: Store, tenant: str) -> Document | None:
    found: Document | None = await maybe_await(
        store.own(_NAME).find_one({"tenant": tenant}, sort=[("as_of", -1)])
    )
    return found


async def manifests_before(
    store: Store, tenant: str, as_of: str, limit: int | None, at: ClusterTime
) -> list[Document]:
    """Newest first, with the tombstones."""
    pipeline: list[Document] = [
        {"$match": {"tenant": tenant, "as_of": {"$lt": as_of}}},
        {"$sort": {"as_of": -1}},
        *([{"$limit": limit}] if limit else []),
    ]
    return await read_at(store.own(_NAME), pipeline, at)


async def find_manifest(
    store: Store, tenant: str, checkpoint_id: str, at: ClusterTime
) -> Document | None:
    match = {"$match": {"_id": checkpoint_id, "tenant": tenant}}
    return next(iter(await read_at(store.own(_NAME), [match], at)), None)


async def kept_manifests(store: Store, session: Session, tenant: str) -> list[Document]:
    """Oldest first."""
    found = store.own(_NAME).find({"tenant": tenant, "compacted": None}, session=session)
    return await listed(found.sort("as_of"))


async def bury(store: Store, session: Session, tenant: str, manifests: Iterable[Document]) -> None:
    """A tombstone says what became of a checkpoint. There are no more than the cap allows."""
    collection = store.own(_NAME)
    writes = [
        ReplaceOne(
            {"_id": it["_id"]}, {**{key: it.get(key) for key in _TOMBSTONE}, "compacted": True}
        )
        for it in manifests
    ]
    await maybe_await(collection.bulk_write(writes, session=session))
    buried = collection.find({"tenant": tenant, "compacted": True}, ["_id"], session=session)
    if surplus := await listed(buried.sort("as_of", -1).skip(store.config.max_checkpoints)):
        ids = [it["_id"] for it in surplus]
        await maybe_await(collection.delete_many({"_id": {"$in": ids}}, session=session))
