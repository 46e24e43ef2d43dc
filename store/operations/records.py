"""The operations collection: one record per operation, beside plan pages and guards."""

from datetime import UTC, datetime
from typing import Any

from bson import MaxKey, MinKey
from pymongo.collection import Collection

from truetally.core.errors import DocumentNotFound, StatisticsUnavailable
from truetally.core.keys import spell
from truetally.core.operation_states import UNFINISHED, State
from truetally.mongo.lease import HAS_EXPIRED
from truetally.mongo.queries import Document, listed
from truetally.store.controls import read_controls
from truetally.store.schema import require_format
from truetally.store.store import Store

IS_UNFINISHED: Document = {"state": {"$in": list(UNFINISHED)}}

_FINISHED_SHOWN = 200


class Record(dict[str, Any]):
    """An operation as it is stored. A procedure adds facts of its own when it seals."""

    @property
    def id(self) -> str:
        return str(self["_id"])

    @property
    def kind(self) -> str:
        return str(self["kind"])

    @property
    def tenant(self) -> str:
        return str(self["tenant"])

    @property
    def partition(self) -> Any:
        """The one that is hidden until the operation ends, or None."""
        return self["partition"]

    @property
    def state(self) -> State:
        return State(self["state"])

    @property
    def batches(self) -> int:
        return int(self["batches"])

    @property
    def documents(self) -> int:
        return int(self["documents"])

    @property
    def is_finished(self) -> bool:
        return self.state not in UNFINISHED

    @property
    def has_worker(self) -> bool:
        """False once its worker has let go, and for one that was opened for another program."""
        return self["session"] is not None


def records(store: Store) -> Collection[Document]:
    return store.own("operations")


def numbered(operation_id: str, name: str) -> Document:
    """The filter for the ids {"operation": operation_id, name: any number}."""
    first, last = ({"operation": operation_id, name: end} for end in (MinKey(), MaxKey()))
    return {"_id": {"$gt": first, "$lt": last}}


async def _find(store: Store, selector: Document, *stages: Document) -> list[Record]:
    """Each with `abandoned`, judged by the server's clock."""
    abandoned = {"$and": [{"$in": ["$state", list(UNFINISHED)]}, HAS_EXPIRED]}
    pipeline = [{"$match": selector}, *stages, {"$set": {"abandoned": abandoned}}]
    return list(map(Record, await listed(records(store).aggregate(pipeline))))


async def find_unfinished(store: Store, tenant: str) -> list[Record]:
    return await _find(store, {**IS_UNFINISHED, "tenant": tenant})


async def find_abandoned(store: Store) -> list[Record]:
    return await _find(store, {**IS_UNFINISHED, "$expr": HAS_EXPIRED})


async def require_record(store: Store, operation_id: str, **fields: str) -> Record:
    is_id = isinstance(operation_id, str) and operation_id.isprintable()
    found = await _find(store, {"_id": operation_id, **fields}) if is_id else []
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


def claim_callback(store: Store, record: Record) -> bool:
    """True for the first caller only."""
    not_called = {"_id": record.id, "called_back": {"$exists": False}}
    return records(store).update_one(not_called, {"$set": {"called_back": True}}).modified_count > 0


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
    found = await _find(store, {**owned, **IS_UNFINISHED}, {"$sort": {"created_at": -1}})
    if not unfinished_only:
        seen = [record.id for record in found]
        finished = {**owned, "finished_at": {"$type": "date"}, "_id": {"$nin": seen}}
        latest: list[Document] = [{"$sort": {"finished_at": -1}}, {"$limit": _FINISHED_SHOWN}]
        found += await _find(store, finished, *latest)
    return [public_operation(record) for record in found]


def public_operation(record: Record) -> Document:
    partition = record.partition
    return {
        "id": record.id,
        "kind": record.kind,
        "project": record.tenant,
        "state": record.state.value,
        "abandoned": record.get("abandoned", False),
        "families": record["families"],
        "partition": None if partition is None else spell(partition),
        "batches": record.batches,
        "documents": record.documents,
        "planned": record.get("planned"),
        "error": record.get("error"),
        **{name: _iso(record.get(name)) for name in ("created_at", "expires_at", "finished_at")},
    }


def _iso(time: datetime | None) -> str | None:
    return None if time is None else time.replace(tzinfo=UTC).isoformat()
