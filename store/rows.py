"""Stored rows: one document per (tenant, family, row, partition), holding its buckets."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import orjson
from pymongo import DeleteOne, InsertOne, ReplaceOne, UpdateOne

from truetally.core.deltas import RowId
from truetally.core.keys import Buckets, add_buckets, decode_key
from truetally.core.times import ClusterTime
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.store.config import Config
from truetally.store.position import Position, with_position
from truetally.store.samples import MARKS
from truetally.store.store import Store

_INT64 = 1 << 63
_BYTES_PER_BUCKET = 10
# An id can take 10 kB, and a command 16 MB.
_IDS_PER_FIND = 1_000
# No family's name can start with it.
_STAGED = "~"

# Each row's buckets, and whether all of it could be read.
StoredRows = dict[RowId, tuple[Buckets, bool]]


class Applied(NamedTuple):
    """The (tenant, family) pairs whose rows can no longer be trusted."""

    damaged: set[tuple[str, str]]
    oversized: set[tuple[str, str]]


def document_id(row: RowId) -> str:
    """A JSON array, so that ids never collide and one tenant's rows are one index range."""
    return orjson.dumps(tuple(row)).decode()


def row_id(document: Document) -> RowId:
    return RowId(*orjson.loads(document["_id"]))


def rows_of(*prefix: str) -> Document:
    """The filter for the rows of a tenant, or of one family of it."""
    start = orjson.dumps(prefix).decode()[:-1]
    return {"_id": {"$gt": start + ",", "$lt": start + "-"}}


def staged(family: str) -> str:
    """The name under which a recount in ranges keeps the family's rows so far."""
    return _STAGED + family


def unstaged(family: str) -> str:
    return family.removeprefix(_STAGED)


def buckets_of(document: Document | None) -> tuple[Buckets, bool]:
    """The row's buckets, and whether all of it could be read."""
    stored = {} if document is None else document.get("buckets")
    if not isinstance(stored, dict):
        return {}, False
    buckets = {
        bucket: int(amount)
        for bucket, amount in stored.items()
        if isinstance(amount, int) and amount and bucket[:1] == "[" and bucket[-1:] == "]"
    }
    return buckets, len(buckets) == len(stored)


def fits(buckets: Buckets, config: Config) -> bool:
    size = len("".join(buckets).encode()) + _BYTES_PER_BUCKET * len(buckets)
    return not buckets or (
        len(buckets) <= config.max_row_buckets
        and size <= config.max_row_bytes
        and min(buckets.values()) >= -_INT64
        and max(buckets.values()) < _INT64
    )


def describe(row: str, partition: str | None, bucket: str) -> Document:
    """A bucket's place, for people."""
    return {
        "row": _parts(row),
        "partition": next(iter(_parts(partition)), None) if partition else None,
        "bucket": _parts(bucket),
    }


def _parts(key: str) -> list[Any]:
    try:
        return list(decode_key(key)) if key.startswith("[") else [key]
    except ValueError:  # written by hand
        return [key]


def _parsed(documents: Iterable[Document]) -> StoredRows:
    return {row_id(document): buckets_of(document) for document in documents}


async def read_rows(
    store: Store, rows: Sequence[RowId], at: ClusterTime
) -> tuple[StoredRows, ClusterTime | None, Document | None]:
    """Those of the rows that exist, the position that they stand for, and the samples' marks."""
    marks = {"$unionWith": {"coll": store.control.name, "pipeline": [{"$match": {"_id": MARKS}}]}}
    found: dict[str, Document] = {}
    for start in range(0, len(rows), _IDS_PER_FIND):
        ids = list(map(document_id, rows[start : start + _IDS_PER_FIND]))
        pipeline = [{"$match": {"_id": {"$in": ids}}}, with_position({"times": 1}), marks]
        found.update({it["_id"]: it for it in await read_at(store.rows, pipeline, at)})
    position = Position.parse(found.pop("position", None)).times.get(store.prefix)
    samples = found.pop(MARKS, None)
    return _parsed(found.values()), position, samples


async def find_rows(store: Store, rows: Iterable[RowId]) -> StoredRows:
    """Those that exist now, in no snapshot."""
    ids, found = list(map(document_id, rows)), []
    for start in range(0, len(ids), _IDS_PER_FIND):
        found += await listed(store.rows.find({"_id": {"$in": ids[start : start + _IDS_PER_FIND]}}))
    return _parsed(found)


async def read_families(
    store: Store, tenant: str, families: Iterable[str], at: ClusterTime
) -> StoredRows:
    selector = {"$or": [rows_of(tenant, name) for name in families]}
    return _parsed(await read_at(store.rows, [{"$match": selector}], at))


async def read_tenants(
    store: Store, tenants: Iterable[str], at: ClusterTime
) -> tuple[StoredRows, ClusterTime | None]:
    """All their rows, and the position that those stand for."""
    pipeline = [{"$match": {"$or": list(map(rows_of, tenants))}}, with_position({"times": 1})]
    found = {it["_id"]: it for it in await read_at(store.rows, pipeline, at)}
    position = Position.parse(found.pop("position", None)).times.get(store.prefix)
    return _parsed(found.values()), position


async def read_page(
    store: Store, tenant: str, family: str, after: RowId | None, size: int, at: ClusterTime
) -> StoredRows:
    """The family's next rows in the order of `document_id`. `after` may be of another family."""
    selector = rows_of(tenant, family)
    if after:
        selector["_id"]["$gt"] = document_id(after._replace(family=family))
    pipeline: list[Document] = [{"$match": selector}, {"$sort": {"_id": 1}}, {"$limit": size}]
    return _parsed(await read_at(store.rows, pipeline, at))


async def delete_staged(store: Store, session: Session, tenant: str) -> bool:
    """Deletes as many of the tenant's staged rows as fit a transaction. False if none was left."""
    start = orjson.dumps([tenant, _STAGED]).decode()[:-2]
    selector = {"_id": {"$gt": start, "$lt": start[:-1] + chr(ord(_STAGED) + 1)}}
    found = await listed(store.rows.find(selector, ["_id"], limit=_IDS_PER_FIND, session=session))
    ids = {"_id": {"$in": [it["_id"] for it in found]}}
    await maybe_await(store.rows.delete_many(ids, session=session))
    return bool(found)


async def add_to_rows(store: Store, session: Session, deltas: Mapping[RowId, Buckets]) -> Applied:
    """Only the lease holder calls this. Reading first keeps the ceilings exact."""
    applied, rows = Applied(set(), set()), sorted(deltas)
    for start in range(0, len(rows), _IDS_PER_FIND):
        ids = {document_id(row): row for row in rows[start : start + _IDS_PER_FIND]}
        await _add_to_some(store, session, ids, deltas, applied)
    return applied


async def _add_to_some(
    store: Store,
    session: Session,
    ids: Mapping[str, RowId],
    deltas: Mapping[RowId, Buckets],
    applied: Applied,
) -> None:
    found = store.rows.find({"_id": {"$in": list(ids)}}, batch_size=1 << 20, session=session)
    stored = {it["_id"]: it for it in await listed(found)}
    writes: list[Any] = []
    for key, row in ids.items():
        buckets, whole = buckets_of(stored.get(key))
        add_buckets(buckets, deltas[row])
        selector = {"_id": key}
        if not whole:
            applied.damaged.add(row[:2])
        if not fits(buckets, store.config):
            applied.oversized.add(row[:2])
        elif not buckets:
            writes.append(DeleteOne(selector))
        elif key not in stored:
            writes.append(InsertOne({**selector, "buckets": buckets}))
        elif not whole or len(buckets) <= 4 * len(deltas[row]):
            writes.append(ReplaceOne(selector, {"buckets": buckets}))
        elif deltas[row]:
            writes.append(UpdateOne(selector, _patch(buckets, deltas[row])))
    if writes:
        await maybe_await(store.rows.bulk_write(writes, ordered=False, session=session))


def _patch(buckets: Buckets, moved: Iterable[str]) -> Document:
    """Writes only the moved buckets, which keeps a large row out of the oplog."""
    patch: Document = {}
    for bucket in moved:
        operator = "$set" if bucket in buckets else "$unset"
        patch.setdefault(operator, {})[f"buckets.{bucket}"] = buckets.get(bucket, "")
    return patch
