"""What keeps each of our collections from growing for ever, and how to measure it."""

from typing import NamedTuple

from truetally.mongo.queries import Document
from truetally.store.config import Config
from truetally.store.schema import INDEXES
from truetally.store.store import Store

_DAY = 24 * 3600


class Ceiling(NamedTuple):
    """`setting` names the limit in Config. `sizes` yields a `size` for each thing it applies to."""

    setting: str
    sizes: list[Document]


class Bound(NamedTuple):
    rule: str
    ceilings: tuple[Ceiling, ...] = ()


def _count_by(field: str) -> list[Document]:
    return [{"$unwind": f"${field}"}, {"$group": {"_id": f"${field}", "size": {"$sum": 1}}}]


_BUCKETS = {"$size": {"$objectToArray": "$buckets"}}
_NOT_COMPACTED = {"$match": {"compacted": None}}
_BYTES = {"$bsonSize": "$$ROOT"}

BOUNDS = {
    "control": Bound("A fixed set of documents"),
    "tenants": Bound("One document a tenant"),
    "revisions": Bound("One document a tenant"),
    "rows": Bound(
        "One document for each scope and partition that has counts; emptied rows are deleted",
        (
            Ceiling("max_row_bytes", [{"$project": {"size": _BYTES}}]),
            Ceiling(
                "max_row_buckets",
                [{"$match": {"buckets": {"$type": "object"}}}, {"$project": {"size": _BUCKETS}}],
            ),
        ),
    ),
    "ledger": Bound(
        "Receipts by age and by number a tenant",
        (
            Ceiling("max_receipts", _count_by("tenants")),
            Ceiling(
                "max_pending_entries",
                [{"$match": {"pending": {"$gte": ""}}}, *_count_by("pending")],
            ),
        ),
    ),
    "jobs": Bound("Equal requests share one job; finished jobs expire"),
    "operations": Bound("Finished operations expire"),
    "mismatches": Bound("Evidence expires"),
    "checkpoints": Bound(
        "Thinned by age, and limited in number a tenant",
        (
            Ceiling("max_checkpoints", [_NOT_COMPACTED, *_count_by("tenant")]),
            Ceiling("max_checkpoint_bytes", [_NOT_COMPACTED, {"$project": {"size": "$bytes"}}]),
        ),
    ),
    "checkpoint_pages": Bound("Deleted with the last checkpoint that uses them"),
}


def retention_seconds(name: str, config: Config) -> float | None:
    """None for a collection whose documents do not all go at one age."""
    if name == "ledger":
        return config.receipt_days * _DAY
    expiries = (it["expireAfterSeconds"] for it in INDEXES[name] if "expireAfterSeconds" in it)
    return next(expiries, None)


def most_used(store: Store, name: str, ceiling: Ceiling) -> int:
    """The most that any tenant or row of the collection uses of the ceiling."""
    largest = {"$group": {"_id": None, "size": {"$max": "$size"}}}
    return int(next(store.own(name).aggregate([*ceiling.sizes, largest]), {}).get("size") or 0)
