"""Finds the documents that no tenant's counts include, and says why."""

from collections import Counter
from collections.abc import Container, Iterator
from enum import StrEnum
from typing import Any, NamedTuple

from bson import Binary
from pymongo.collection import Collection

from truetally.core.tenant import NoTenant, Tenant
from truetally.mongo.queries import SIMPLE, Document

# Up to this many faulty values are counted through the index. More cost a scan.
_MAX_LOOKUPS = 1_000


class Reason(StrEnum):
    MISSING = "missing"
    WRONG_TYPE = "wrong-type"
    UNKNOWN_TENANT = "unknown-tenant"


class Group(NamedTuple):
    """`stored_type` is MongoDB's name for the type of the value."""

    reason: Reason
    stored_type: str
    documents: int


class Ownership(NamedTuple):
    has_owned: bool
    ownerless: list[Group]


def find_ownerless(
    source: Collection[Document], tenant: Tenant, known: Container[str] | None
) -> Ownership:
    """`known` are the tenants that have settings. A sound collection costs one pass of an index."""
    if isinstance(tenant, NoTenant):
        return Ownership(True, [])
    has_owned, faulty = False, list[Any]()
    for group in _aggregate(source, [{"$group": {"_id": tenant.expression}}]):
        if _reason(tenant, known, group["_id"]) is None:
            has_owned = True
        elif len(faulty) <= _MAX_LOOKUPS:
            faulty.append(group["_id"])
    if not faulty:
        return Ownership(has_owned, [])
    # A filter does not match a list of the values found along a path through an array.
    can_look_up = len(faulty) <= _MAX_LOOKUPS and not any(isinstance(it, list) for it in faulty)
    lookup = {"$or": [{tenant.path: {"$eq": it}} for it in faulty]} if can_look_up else {}
    typed = {"value": tenant.expression, "type": {"$type": tenant.expression}}
    pipeline: list[Document] = [
        {"$match": lookup},
        {"$group": {"_id": typed, "count": {"$sum": 1}}},
    ]
    counts = Counter[tuple[Reason, str]]()
    for group in _aggregate(source, pipeline):
        value, stored_type = group["_id"].get("value"), group["_id"]["type"]
        if stored_type == "binData":
            stored_type += f" of subtype {value.subtype if isinstance(value, Binary) else 0}"
        if reason := _reason(tenant, known, value):
            counts[reason, stored_type] += group["count"]
    return Ownership(has_owned, [Group(*key, count) for key, count in counts.most_common()])


def has_documents(source: Collection[Document], selector: Document) -> bool:
    return source.find_one(selector, ["_id"], collation=SIMPLE) is not None


def _reason(tenant: Tenant, known: Container[str] | None, value: object) -> Reason | None:
    if isinstance(value, dict) and tenant.holding_key in value:
        return None
    if (name := tenant.of(value)) is None:
        return Reason.MISSING if value is None else Reason.WRONG_TYPE
    return None if known is None or name in known else Reason.UNKNOWN_TENANT


def _aggregate(source: Collection[Document], pipeline: list[Document]) -> Iterator[Document]:
    with source.aggregate(pipeline, collation=SIMPLE, allowDiskUse=True) as cursor:
        yield from cursor
