"""The ids of a tenant's unclassified documents, which save a reader the scan that finds them.

They are only leads. The rows say how many there are, and a reader classifies each again.
"""

from collections.abc import Collection, Hashable, Iterable
from typing import Any

import bson

from truetally.core.deltas import MAX_UNCLASSIFIED_IDS, TOTAL, RowId
from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.ids import key_of
from truetally.mongo.queries import Document, Session, read_at
from truetally.store.position import Position, with_position
from truetally.store.rows import document_id
from truetally.store.store import Store

_MAX_ID_BYTES = 1_024


def _selector(tenant: str) -> Document:
    """It lies among the tenant's rows, and goes with them. No family can have this name."""
    return {"_id": document_id(RowId(tenant, "!unclassified", "", TOTAL))}


async def read_leads(
    store: Store, tenant: str, at: ClusterTime
) -> tuple[list[Any], ClusterTime | None]:
    """The ids, and the position that they stand for."""
    pipeline = [{"$match": _selector(tenant)}, with_position({"times": 1})]
    found = {it["_id"]: it for it in await read_at(store.rows, pipeline, at)}
    position = Position.parse(found.pop("position", None)).times.get(store.prefix)
    return [it for document in found.values() for it in _ids(document)], position


async def note_leads(
    store: Store,
    session: Session,
    tenant: str,
    unclassified: Iterable[Any],
    corrected: Collection[Hashable] = (),
) -> None:
    """Only the lease holder calls this. New ids push out the oldest. `corrected` are keys."""
    selector = _selector(tenant)
    old = _ids(await maybe_await(store.rows.find_one(selector, session=session)))
    added = [it for it in unclassified if len(bson.encode({"": it}, False, CODEC)) <= _MAX_ID_BYTES]
    kept = [it for it in old if key_of(it) not in corrected]
    ids = list({key_of(it): it for it in (*added, *kept)}.values())[:MAX_UNCLASSIFIED_IDS]
    if ids:
        await maybe_await(store.rows.replace_one(selector, {"ids": ids}, True, session=session))
    elif old:
        await maybe_await(store.rows.delete_one(selector, session=session))


def _ids(document: Document | None) -> list[Any]:
    ids = (document or {}).get("ids")
    return ids if isinstance(ids, list) else []
