"""The transactions that take and drop an operation's fence, and the receipts in between."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal
from uuid import uuid4

import bson
from bson.errors import BSONError
from pymongo import ReturnDocument

from truetally.core.catalogue import Catalogue
from truetally.core.errors import (
    FamilyFenced,
    InvalidCommand,
    OperationConflict,
    StatisticsIdempotencyCapacityExceeded,
)
from truetally.core.footprint import CODEC
from truetally.core.keys import digest
from truetally.core.operation_states import State
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store import metrics
from truetally.store.ledger import append, new_entry, no_deltas
from truetally.store.operations.leases import lease_fields, take_over
from truetally.store.operations.records import IS_UNFINISHED, Record, numbered, records
from truetally.store.store import Store
from truetally.store.transactions import transact

Effect = Literal["none", "live", "unavailable"]

OPERATIONS = metrics.counter("operations", "Fenced operations started or ended", "kind", "state")
BATCHES = metrics.counter("operation_batches", "Batches of fenced operations committed", "kind")
FENCE_REFUSALS = metrics.counter("fence_refusals", "Operations refused by another's fence")
FAILED_RELEASES = metrics.counter("failed_releases", "Attempts to end an operation that failed")

_MAX_ID_LENGTH = 512


@dataclass(frozen=True)
class Claim:
    """`parameters` are stored for whoever finishes the operation, and identify a repeat.

    `partition` is hidden until the operation ends. With no `families`, it claims them all.
    """

    kind: str
    tenant: str
    operation_id: str | None = None
    _: KW_ONLY
    families: Sequence[str] | None = None
    effect: Effect = "none"
    partition: Any = None
    parameters: Mapping[str, Any] = field(default_factory=dict)
    sealed: bool = False


async def claim(
    store: Store,
    wanted: Claim,
    seconds: float,
    session: Session | None = None,
    begin: Callable[[Record, Session], None] | None = None,
) -> Record:
    """A new operation, or the one with this id: taken over, or as it finished.

    `begin` runs in the transaction that claims a new one.
    """
    new = _new_record(store.catalogue, wanted)
    lease = lease_fields(seconds, session)

    async def work(session: Session) -> Record:
        if found := await maybe_await(records(store).find_one(new["_id"], session=session)):
            return Record(found)
        await _require_free(store, session, new)
        record = await _insert(store, session, new, lease)
        if begin:
            begin(record, session)
        return record

    while True:
        record = await transact(store, work, session)
        if record["token"] == lease["token"]["$literal"]:
            OPERATIONS.labels(wanted.kind, "started").inc()
            return record
        if record["digest"] != new["digest"]:
            metrics.CONFLICTS.labels("operation").inc()
            raise OperationConflict(
                f"The operation {new['_id']!r} was already used for a different change. "
                "Nothing was written. Give this one its own id."
            )
        if record.is_finished:
            return record
        if taken := await take_over(store, record, seconds, session):
            return taken


def _new_record(catalogue: Catalogue, wanted: Claim) -> Document:
    key = uuid4().hex if wanted.operation_id is None else wanted.operation_id
    if not isinstance(key, str) or not 0 < len(key) <= _MAX_ID_LENGTH or not key.isprintable():
        raise InvalidCommand(f"An operation id is 1 to {_MAX_ID_LENGTH} printable characters.")
    content = {
        "kind": wanted.kind,
        "tenant": wanted.tenant,
        "families": _claimed_families(catalogue, wanted.families),
        "effect": wanted.effect,
        "partition": wanted.partition,
        "parameters": wanted.parameters,
    }
    try:
        encoded = bson.encode(content, codec_options=CODEC)
    except (BSONError, OverflowError, ValueError) as error:
        raise InvalidCommand(
            f"MongoDB cannot store an argument ({error!s:.200}). Correct it."
        ) from None
    return {
        "_id": key,
        **content,
        "digest": digest(encoded),
        "state": State.SEALED if wanted.sealed else State.RUNNING,
        "batches": 0,
        "documents": 0,
        "created_at": datetime.now(UTC),
    }


def _claimed_families(catalogue: Catalogue, names: Sequence[str] | None) -> list[str]:
    """With the stored families that they read."""
    known = catalogue.families
    if names is None:
        return sorted(known)
    if isinstance(names, str) or not names or any(name not in known for name in names):
        raise InvalidCommand(
            f"{names!r:.200} is not a list of families. Choose from: {', '.join(known)}."
        )
    return sorted({it for name in names for it in (name, *known[name].closure)})


async def _require_free(store: Store, session: Session, new: Document) -> None:
    selector = {**IS_UNFINISHED, "tenant": new["tenant"]}
    others = await listed(records(store).find(selector, session=session))
    require_room(store, sum(other["batches"] for other in others))
    for other in others:
        if not set(other["families"]).isdisjoint(new["families"]):
            FENCE_REFUSALS.inc()
            raise FamilyFenced(
                f"The {other['kind']} {other['_id']!r} holds these statistics. Wait for it, or end "
                "it with `truetally operations resume` or `abort`."
            )


def require_room(store: Store, pinned: int) -> None:
    """One place always stays free, so that unfinished operations never crowd out a point write."""
    if pinned + 1 >= store.config.max_receipts:
        raise StatisticsIdempotencyCapacityExceeded(
            f"Unfinished operations hold {pinned:,} of the tenant's "
            f"{store.config.max_receipts:,} receipts. Finish or abort them, or raise "
            "TRUETALLY_MAX_RECEIPTS."
        )


async def _insert(store: Store, session: Session, new: Document, lease: Document) -> Record:
    # Every claim writes the tenant's document, so two that race cannot both commit.
    held: Document = {
        "fences": {"operation": new["_id"], "families": new["families"], "effect": new["effect"]}
    }
    if new["partition"] is not None:
        held["hidden"] = new["partition"]
    owner = {"_id": new["tenant"]}
    await maybe_await(
        store.tenants.update_one(owner, {"$push": held}, upsert=True, session=session)
    )
    inserted = await maybe_await(
        records(store).find_one_and_update(
            {"_id": new["_id"]},
            [{"$replaceWith": {"$literal": new}}, {"$set": lease}],
            upsert=True,
            return_document=ReturnDocument.AFTER,
            session=session,
        )
    )
    return Record(inserted)


def hidden_partitions(store: Store, tenant: str, session: Session) -> list[Any]:
    """Those that the tenant's unfinished operations hide."""
    state = store.tenants.find_one({"_id": tenant}, ["hidden"], session=session)
    return list((state or {}).get("hidden", ()))


def _mark(record: Record) -> datetime:
    """Keeps receipts apart from those of an earlier operation whose id was freed and reused."""
    created_at: datetime = record["created_at"]
    return created_at


async def add_receipt(store: Store, session: Session, record: Record, documents: int) -> Record:
    """Records a batch that changed the source, and returns the new record."""
    key = {"operation": record.id, "batch": record.batches, "of": _mark(record)}
    facts = {"kind": record.kind, "documents": documents, "pinned": True}
    if record.partition is not None:
        facts["partition"] = record.partition
    entry = new_entry(store, key, "operation-batch", [record.tenant], None, **facts)
    await append(store, session, entry)
    progress = {"batches": record.batches + 1, "documents": record.documents}
    if record.state != State.ABORTING:
        progress["documents"] += documents
    await maybe_await(
        records(store).update_one({"_id": record.id}, {"$set": progress}, session=session)
    )
    return Record(record | progress)


async def drop_fence(store: Store, session: Session, record: Record, reason: str) -> Record:
    """The rest of the step that ends an operation. Returns the finished record."""
    key, tenant = record.id, record.tenant
    held: Document = {"fences": {"operation": key}}
    if record.partition is not None:
        held["hidden"] = record.partition
    await maybe_await(store.tenants.update_one({"_id": tenant}, {"$pull": held}, session=session))
    unpinned = {"$unset": {"pinned": ""}}
    await maybe_await(store.ledger.update_many(numbered(key, "batch"), unpinned, session=session))
    # Behind a fence that held up reads, anyone may have written without leaving a receipt.
    deltas = no_deltas(store) if record["effect"] == "none" else None
    entry = new_entry(store, {"operation": key, "end": _mark(record)}, reason, [tenant], deltas)
    await append(store, session, {**entry, "kind": record.kind})
    ended = {"finished_at": datetime.now(UTC), "expires_at": None, "session": None}
    await maybe_await(records(store).update_one({"_id": key}, {"$set": ended}, session=session))
    return Record(record | ended)
