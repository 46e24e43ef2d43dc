"""Reclaims old receipts, and remembers how far, so that a late repeat is refused."""

from datetime import UTC, datetime, timedelta
from functools import partial

from truetally.mongo.queries import Document, Session
from truetally.projector.isolation import isolated
from truetally.projector.leader import Leader
from truetally.store.store import Store

_BATCH = 1_000
_RECLAIMABLE = {"pending": {"$exists": False}, "pinned": {"$exists": False}}


def reclaim_receipts(leader: Leader) -> None:
    # None stands for the entries about documents that belong to no tenant.
    for tenant in {None, *leader.store.ledger.distinct("tenants")}:
        with isolated("receipts", tenant):
            _reclaim_of(leader, {"tenants": [] if tenant is None else tenant})


def _reclaim_of(leader: Leader, owned: Document) -> None:
    store = leader.store
    expired = {**owned, **_RECLAIMABLE, "recorded_at": {"$lt": _cutoff(store, owned)}}
    while entries := store.ledger.find(expired, ["tenants", "created_at"], limit=_BATCH).to_list():
        leader.transact(partial(_reclaim, store, entries))


def _cutoff(store: Store, owned: Document) -> datetime:
    config, now = store.config, datetime.now(UTC)
    cutoff = now - timedelta(days=config.receipt_days)
    newest_first = [("recorded_at", -1)]
    beyond = store.ledger.find_one(
        owned, {"_id": 0, "recorded_at": 1}, sort=newest_first, skip=config.max_receipts
    )
    if beyond:
        cutoff = max(cutoff, beyond["recorded_at"].replace(tzinfo=UTC) + timedelta(milliseconds=1))
    return min(cutoff, now - timedelta(seconds=config.min_receipt_seconds))


def _reclaim(store: Store, entries: list[Document], session: Session) -> None:
    horizons: dict[str | None, datetime] = {}
    for entry in entries:
        for tenant in (entry["tenants"] or [None]) if "created_at" in entry else ():
            created: datetime = entry["created_at"]
            horizons[tenant] = max(horizons.get(tenant, created), created)
    for tenant, horizon in horizons.items():
        update = {"$max": {"reclaimed_through": horizon}}
        store.revisions.update_one({"_id": tenant}, update, upsert=True, session=session)
    store.ledger.delete_many({"_id": {"$in": [it["_id"] for it in entries]}}, session=session)
