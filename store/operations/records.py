"""The operations collection: one record per operation, beside plan pages and guards."""

from datetime import UTC, datetime

from bson import MaxKey, MinKey
from pymongo.collection import Collection

from truetally.core.errors import DocumentNotFound, StatisticsUnavailable
from truetally.core.keys import spell
from truetally.core.operation_states import UNFINISHED, State
from truetally.mongo.queries import Document, listed
from truetally.store.controls import read_controls
from truetally.store.schema import require_format
from truetally.store.store import Store

IS_UNFINISHED: Document = {"state": {"$in": list(UNFINISHED)}}
HAS_EXPIRED: Document = {"$lte": ["$expires_at", "$$NOW"]}

_FINISHED_SHOWN = 200


def records(store: Store) -> Collection[Document]:
    return store.own("operations")


def numbered(operation_id: str, name: str) -> Document:
    """The filter for the ids {"operation": operation_id, name: any number}."""
    first, last = ({"operation": operation_id, name: end} for end in (MinKey(), MaxKey()))
    return {"_id": {"$gt": first, "$lt": last}}


def is_finished(record: Document) -> bool:
    return record["state"] not in UNFINISHED


async def find_records(store: Store, selector: Document, *stages: Document) -> list[Document]:
    """Each with `abandoned`, judged by the server's clock."""
    abandoned = {"$and": [{"$in": ["$state", list(UNFINISHED)]}, HAS_EXPIRED]}
    pipeline = [{"$match": selector}, *stages, {"$set": {"abandoned": abandoned}}]
    return await listed(records(store).aggregate(pipeline))


async def require_record(store: Store, operation_id: str, **fields: str) -> Document:
    is_id = isinstance(operation_id, str) and operation_id.isprintable()
    found = await find_records(store, {"_id": operation_id, **fields}) if is_id else []
    if not found:
        raise DocumentNotFound(
            f"There is no such {fields.get('kind', 'operation')} as {operation_id!r:.80}. "
            "`truetally operations list` shows the ids."
        )
    return found[0]


def has_unfinished(store: Store, tenant: str) -> bool:
    return records(store).find_one({**IS_UNFINISHED, "tenant": tenant}, ["_id"]) is not None


def last_completed_kind(store: Store, tenant: str, partition: object) -> str | None:
    """Of the operations on one partition whose records are still kept."""
    selector = {"tenant": tenant, "partition": {"$eq": partition}, "state": State.COMPLETED}
    last = records(store).find_one(selector, ["kind"], sort=[("created_at", -1)])
    return None if last is None else str(last["kind"])


async def require_tenant(store: Store, tenant: str) -> None:
    await require_format(store)
    store.catalogue.tenant.value(tenant)
    if not (await read_controls(store, tenant, await store.now())).is_current:
        raise StatisticsUnavailable()


async def list_operations(
    store: Store, tenant: str | None = None, unfinished_only: bool = False
) -> list[Document]:
    """Every unfinished operation, then the latest finished ones. Each group is newest first."""
    owned = {} if tenant is None else {"tenant": {"$eq": tenant}}
    found = await find_records(store, {**owned, **IS_UNFINISHED}, {"$sort": {"created_at": -1}})
    if not unfinished_only:
        seen = [record["_id"] for record in found]
        finished = {**owned, "finished_at": {"$type": "date"}, "_id": {"$nin": seen}}
        latest: list[Document] = [{"$sort": {"finished_at": -1}}, {"$limit": _FINISHED_SHOWN}]
        found += await find_records(store, finished, *latest)
    return [public_operation(record) for record in found]


def public_operation(record: Document) -> Document:
    partition = record.get("partition")
    return {
        "id": record["_id"],
        "kind": record["kind"],
        "project": record["tenant"],
        "state": record["state"],
        "abandoned": record.get("abandoned", False),
        "families": record["families"],
        "partition": None if partition is None else spell(partition),
        "batches": record["batches"],
        "documents": record["documents"],
        "planned": record.get("planned"),
        "error": record.get("error"),
        **{name: _iso(record.get(name)) for name in ("created_at", "expires_at", "finished_at")},
    }


def _iso(time: datetime | None) -> str | None:
    return None if time is None else time.replace(tzinfo=UTC).isoformat()
