"""The ledger: one entry per hooked write, holding its receipt, deltas and provenance."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pymongo import UpdateMany
from pymongo.errors import DuplicateKeyError

from truetally.core.classifier import Classifier
from truetally.core.deltas import Deltas
from truetally.core.keys import spell
from truetally.core.times import ClusterTime, format_time, from_timestamp, to_timestamp
from truetally.mongo.driver import batches, maybe_await
from truetally.mongo.queries import Document, Session, cursor_at, listed, read_at
from truetally.mongo.statements import Statement, execute, has_bulk_write
from truetally.store.rows import describe
from truetally.store.store import Store

_SETTLED = {"$unset": {"pending": ""}}


def new_entry(
    store: Store,
    entry_id: object,
    reason: str,
    tenants: Iterable[str],
    deltas: Deltas | None,
    **provenance: Any,
) -> Document:
    """`deltas` is None where they are not known: `declared` reads are then live until the fold.

    An entry with `partition` changes that partition alone, and holds up no read while it is hidden.
    One with `pinned` belongs to an unfinished operation and is never reclaimed.
    """
    names = sorted(set(tenants))
    cells = None if deltas is None else [list(cell) for cell in deltas.cells()]
    if cells and not _fits(store, cells):
        cells = None
    entry = {
        "_id": entry_id,
        "reason": reason,
        "tenants": names,
        "recorded_at": datetime.now(UTC),
        "moves": cells,
        "catalogue_version": store.catalogue.version,
        **provenance,
    }
    return entry if cells == [] or not names else {**entry, "pending": names}


def _fits(store: Store, cells: list[list[Any]]) -> bool:
    config = store.config
    amounts = [amount for *_, buckets in cells for amount in buckets.values()]
    size = sum(len(str(part)) for cell in cells for part in cell)
    return (
        len(cells) <= config.max_entry_rows
        and len(amounts) <= config.max_entry_moves
        and size <= config.max_entry_bytes
        and max(map(abs, amounts)) < 1 << 63
    )


async def can_append_together(store: Store) -> bool:
    # A write that changes a document's shard key must be the only one in its command.
    return not (await store.topology()).is_sharded and await has_bulk_write(store.ledger)


async def append(
    store: Store,
    session: Session,
    entry: Document,
    change: Statement | None = None,
    together: bool = False,
) -> None:
    """Makes the change and adds its entry. `together` needs `can_append_together`."""
    statements = [change] if change else []
    await execute([*statements, Statement("insert", store.ledger, {}, entry)], session, together)


async def note_conflict(store: Store, operation_id: str, digest: str, tenants: list[str]) -> None:
    """Outside the refused write's transaction. The entry's id makes a retry harmless."""
    key = {"operation": operation_id, "conflict": digest}
    entry = new_entry(store, key, "operation-conflict", tenants, no_deltas(store))
    with suppress(DuplicateKeyError):
        await append(store, None, entry)


def no_deltas(store: Store) -> Deltas:
    return Deltas(Classifier(store.catalogue))


async def pending_entries(store: Store, tenant: str, at: ClusterTime) -> list[Document]:
    """At most one more than the ceiling."""
    pipeline: list[Document] = [
        {"$match": {"pending": tenant}},
        {"$limit": store.config.max_pending_entries + 1},
        {"$project": {"moves": 1, "catalogue_version": 1, "partition": 1, "document_id": 1}},
    ]
    return await read_at(store.ledger, pipeline, at)


async def settle(
    store: Store, session: Session | None, ids: Sequence[object], through: ClusterTime
) -> None:
    """Records that the rows reflect these entries."""
    update = {**_SETTLED, "$set": {"folded_through": to_timestamp(through)}}
    chunks = [ids[start : start + 1000] for start in range(0, len(ids), 1000)]
    if chunks:
        writes = [UpdateMany({"_id": {"$in": chunk}}, update) for chunk in chunks]
        await maybe_await(store.ledger.bulk_write(writes, session=session))


async def visible_at(store: Store, ids: Sequence[object], at: ClusterTime) -> list[object]:
    """Those of the entries that a snapshot holds."""
    found = []
    for start in range(0, len(ids), 1000):
        chosen = {"_id": {"$in": ids[start : start + 1000]}}
        found += await read_at(store.ledger, [{"$match": chosen}, {"$project": {"_id": 1}}], at)
    return [entry["_id"] for entry in found]


async def settle_visible(store: Store, at: ClusterTime) -> None:
    """Settles exactly the entries that a skip to `at` passes over."""
    pipeline: list[Document] = [{"$match": {"pending": {"$gte": ""}}}, {"$project": {"_id": 1}}]
    async for entries in batches(await cursor_at(store.ledger, pipeline, at)):
        await settle(store, None, [entry["_id"] for entry in entries], at)


async def latest_marks(store: Store, tenant: str, limit: int, at: ClusterTime) -> list[Document]:
    """Of the newest entries: the id, the `partition`, and `is_idle` where no count changed."""
    recent: list[Document] = [
        {"$match": {"tenants": tenant}},
        {"$sort": {"recorded_at": -1}},
        {"$limit": limit},
        {"$project": {"partition": 1, "is_idle": {"$eq": ["$moves", []]}}},
    ]
    return await read_at(store.ledger, recent, at)


async def count_pending(store: Store) -> int:
    return int(await maybe_await(store.ledger.count_documents({"pending": {"$gte": ""}})))


async def recent_entries(store: Store, tenant: str, limit: int) -> list[Document]:
    """Why the tenant's counts changed, newest first."""
    found = store.ledger.find({"tenants": tenant}, sort=[("recorded_at", -1)], limit=limit)
    return [_public(entry, tenant) for entry in await listed(found)]


def _public(entry: Document, tenant: str) -> Document:
    moves = entry["moves"] and [
        {"family": family, **describe(row, partition, bucket), "amount": amount}
        for owner, partition, family, row, buckets in entry["moves"]
        if owner == tenant
        for bucket, amount in buckets.items()
    ]
    folded = from_timestamp(entry.get("folded_through"))
    key = entry["_id"]
    return {
        "operation": key["operation"] if isinstance(key, dict) else key,
        "reason": entry["reason"],
        "recorded_at": entry["recorded_at"].replace(tzinfo=UTC).isoformat(),
        "actor": entry.get("actor"),
        "document_id": spell(entry["document_id"]) if "document_id" in entry else None,
        "revision_before": entry.get("revision_before"),
        "revision_after": entry.get("revision_after"),
        "pending": "pending" in entry,
        "folded_through": format_time(folded) if folded else None,
        "moves": moves,
    }
