"""How long the ledger remembers a write.

An entry goes after `receipt_days`. One that `max_receipts` pushes out sooner is cut down to its
receipt, which stays in the collection under the same id, so a repeat is still answered from it.
When a receipt goes, its tenants' horizon moves, and older operations are refused.
"""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, find_one
from truetally.store.store import Store

_BATCH = 1_000
_RECLAIMABLE = {"pending": {"$exists": False}, "pinned": {"$exists": False}}
# A bare receipt has `owners` in place of `tenants`, which keeps it out of every listing.
_BARE = {"tenants": None}
_KEPT = ("reason", "digest", "document_id", "revision_before", "revision_after")
_CUT_DOWN = [
    {"$project": {**dict.fromkeys((*_KEPT, "created_at", "recorded_at"), 1), "owners": "$tenants"}}
]
# Nobody can repeat a write that was given no operation id.
_REPEATABLE = {"digest": {"$exists": True}, "anonymous": {"$ne": True}}


class StoredReceipt(NamedTuple):
    operation_id: str
    tenants: list[str]
    reason: str
    digest: str
    document_id: Any
    revision_before: str | None
    revision_after: str | None

    @classmethod
    def parse(cls, entry: Document) -> StoredReceipt:
        tenants = entry.get("tenants") or entry.get("owners", [])
        return cls(entry["_id"], tenants, *(entry[name] for name in _KEPT))


async def find_receipt(store: Store, operation_id: str, session: Session) -> StoredReceipt | None:
    entry = await find_one(store.ledger, {"_id": operation_id}, {"moves": 0}, session)
    return None if entry is None else StoredReceipt.parse(entry)


def ledger_tenants(store: Store) -> list[str | None]:
    """None stands for the entries about documents that belong to no tenant."""
    return list({None, *store.ledger.distinct("tenants")})


def expired(store: Store) -> Iterator[list[object]]:
    """Batches of the ids of bare receipts that are past `receipt_days`. Reclaim each in turn."""
    return _batches(store, {**_BARE, "recorded_at": {"$lt": _oldest_kept(store)}})


def surplus(store: Store, tenant: str | None) -> Iterator[list[object]]:
    """The same for a tenant's entries that are too old or too many."""
    owned: Document = {"tenants": [] if tenant is None else tenant}
    newest_first, cutoff = [("recorded_at", -1)], _oldest_kept(store)
    beyond = store.ledger.find_one(
        owned, {"_id": 0, "recorded_at": 1}, sort=newest_first, skip=store.config.max_receipts
    )
    if beyond:
        cutoff = max(cutoff, beyond["recorded_at"].replace(tzinfo=UTC) + timedelta(milliseconds=1))
    young = datetime.now(UTC) - timedelta(seconds=store.config.min_receipt_seconds)
    return _batches(store, {**owned, **_RECLAIMABLE, "recorded_at": {"$lt": min(cutoff, young)}})


def _oldest_kept(store: Store) -> datetime:
    config = store.config
    seconds = max(config.receipt_days * 24 * 3600, config.min_receipt_seconds)
    return datetime.now(UTC) - timedelta(seconds=seconds)


def _batches(store: Store, selector: Document) -> Iterator[list[object]]:
    while found := store.ledger.find(selector, ["_id"], limit=_BATCH).to_list():
        yield [entry["_id"] for entry in found]


def reclaim(store: Store, ids: list[object], session: Session) -> None:
    chosen: Document = {"_id": {"$in": ids}}
    repeatable = {**chosen, **_REPEATABLE}
    young = {**repeatable, "recorded_at": {"$gte": _oldest_kept(store)}}
    store.ledger.update_many({**young, "owners": None}, _CUT_DOWN, session=session)
    horizons: dict[str | None, datetime] = {}
    fields = ["tenants", "owners", "created_at"]
    for entry in store.ledger.find({**repeatable, "$nor": [young]}, fields, session=session):
        created: datetime = entry["created_at"]
        for tenant in entry.get("tenants") or entry.get("owners") or [None]:
            horizons[tenant] = max(horizons.get(tenant, created), created)
    for tenant, horizon in horizons.items():
        update = {"$max": {"reclaimed_through": horizon}}
        store.revisions.update_one({"_id": tenant}, update, upsert=True, session=session)
    store.ledger.delete_many({**chosen, "$nor": [young]}, session=session)


async def is_past_horizon(
    store: Store, tenants: Sequence[str], created_at: datetime, session: Session
) -> bool:
    """Whether an operation of that age may have had a receipt that is gone."""
    owners: list[str | None] = [*tenants] or [None]
    reclaimed = {"_id": {"$in": owners}, "reclaimed_through": {"$gte": created_at}}
    return await maybe_await(store.revisions.find_one(reclaimed, session=session)) is not None


def bare_receipts_of(tenant: str) -> Document:
    return {**_BARE, "owners": [tenant]}
