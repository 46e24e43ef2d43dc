"""Applies retention to one tenant's history. Readers in flight keep their own snapshot of it."""

from contextlib import suppress
from datetime import datetime

from pymongo import ReplaceOne

from truetally.mongo.queries import Document, Session
from truetally.store import history
from truetally.store.history_retention import Mark, next_review, retained
from truetally.store.store import Store

_TOMBSTONE = ("tenant", "as_of", "observed_at", "trigger")


def compact(store: Store, tenant: str, now: datetime, session: Session) -> int:
    """Returns how many checkpoints it replaced with tombstones."""
    found = history.manifests(store).find({"tenant": tenant, "compacted": None}, session=session)
    manifests = {manifest["_id"]: manifest for manifest in found.sort("as_of")}
    faults = {key: history.fault(manifest) for key, manifest in manifests.items()}
    marks = [
        Mark(key, history.observed_at(it), it.get("trigger") == "daily", faults[key] is None)
        for key, it in manifests.items()
        if faults[key] != "incompatible"
    ]
    kept = retained(marks, now, store.config.max_checkpoints)
    review = {"$set": {"history.compact_at": next_review(kept, now)}}
    store.revisions.update_one({"_id": tenant}, review, session=session)
    dropped = [manifests.pop(mark.id) for mark in set(marks) - set(kept)]
    if dropped:
        _bury(store, tenant, dropped, session)
        # Nobody knows which pages a checkpoint of another format needs.
        if "incompatible" not in faults.values():
            _sweep_pages(store, tenant, list(manifests.values()), session)
    return len(dropped)


def _bury(store: Store, tenant: str, dropped: list[Document], session: Session) -> None:
    """A tombstone says what became of a checkpoint. There are no more than the cap allows."""
    collection = history.manifests(store)
    writes = [
        ReplaceOne(
            {"_id": it["_id"]}, {**{key: it.get(key) for key in _TOMBSTONE}, "compacted": True}
        )
        for it in dropped
    ]
    collection.bulk_write(writes, session=session)
    buried = collection.find({"tenant": tenant, "compacted": True}, ["_id"], session=session)
    if surplus := [it["_id"] for it in buried.sort("as_of", -1).skip(store.config.max_checkpoints)]:
        collection.delete_many({"_id": {"$in": surplus}}, session=session)


def _sweep_pages(store: Store, tenant: str, kept: list[Document], session: Session) -> None:
    used: set[str] = set()
    for manifest in kept:
        # A damaged manifest spares the pages that it can still name.
        with suppress(AttributeError, KeyError, TypeError):
            used.update(history.pages_in(manifest))
    unused = {"tenant": tenant, "_id": {"$nin": list(used)}}
    history.pages(store).delete_many(unused, session=session)
