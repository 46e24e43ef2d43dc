"""When each tenant's families last changed, were folded, were audited and had a checkpoint."""

from collections.abc import Collection, Mapping
from datetime import UTC, date, datetime
from typing import NamedTuple

from bson import ObjectId
from pymongo import UpdateOne

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store.store import Store

_CHANGES = {"$map": {"input": {"$objectToArray": {"$ifNull": ["$changed", {}]}}, "in": "$$this.v"}}
_LAST_CHANGE = {"$max": ["$controls_changed", {"$max": _CHANGES}]}


class Revisions(NamedTuple):
    """A time is 0 where there is none."""

    changed_at: Mapping[str, ClusterTime]
    controls_changed_at: ClusterTime
    folded_at: ClusterTime

    @classmethod
    def parse(cls, document: Document) -> Revisions:
        changed = {name: from_timestamp(it) for name, it in document.get("changed", {}).items()}
        controls, folded = document.get("controls_changed"), document.get("projection")
        return cls(changed, from_timestamp(controls), from_timestamp(folded))

    def fields(self) -> Document:
        times = {f"changed.{name}": it for name, it in self.changed_at.items()}
        times.update(controls_changed=self.controls_changed_at, projection=self.folded_at)
        return {name: to_timestamp(time) for name, time in times.items() if time}


class CheckpointRequest(NamedTuple):
    trigger: str
    id: ObjectId


class HistoryState(NamedTuple):
    """What a tenant's history is owed. It is stored, so that it outlives a crash."""

    request: CheckpointRequest | None
    lacks_first: bool

    @classmethod
    def parse(cls, document: Document) -> HistoryState:
        state = document.get("history", {})
        wanted = state.get("wanted")
        request = CheckpointRequest(wanted["trigger"], wanted["request"]) if wanted else None
        # Nobody asks if the leader died just after the backfill, or if no family fitted its rows.
        return cls(request, "audited_at" in document and not state)

    @property
    def trigger(self) -> str | None:
        """That of the checkpoint that is owed."""
        if self.request:
            return self.request.trigger
        return "backfill" if self.lacks_first else None


async def raise_revisions(store: Store, session: Session, later: Mapping[str, Revisions]) -> None:
    """A tenant that was never reconciled has no document, and gets none."""
    writes = [
        UpdateOne({"_id": tenant}, {"$max": fields})
        for tenant, revisions in later.items()
        if (fields := revisions.fields())
    ]
    if writes:
        await maybe_await(store.revisions.bulk_write(writes, ordered=False, session=session))


async def note_reconciled(
    store: Store, session: Session, tenant: str, mended_at: ClusterTime | None
) -> None:
    update: Document = {"$set": {"audited_at": datetime.now(UTC)}}
    if mended_at:
        update["$max"] = {"projection": to_timestamp(mended_at)}
    await maybe_await(store.revisions.update_one({"_id": tenant}, update, True, session=session))


async def note_backfilled(
    store: Store, session: Session, tenants: Collection[str], at: ClusterTime
) -> None:
    """As `note_reconciled` and `request_checkpoint` together, with one write for each tenant."""
    folded = {"_id": {"$in": list(tenants)}, "projection": {"$exists": True}}
    repaired = {
        it["_id"] for it in await listed(store.revisions.find(folded, ["_id"], session=session))
    }
    now, writes = datetime.now(UTC), []
    for tenant in tenants:
        wanted = _wanted("repair" if tenant in repaired else "backfill")
        update = {"$set": {"audited_at": now, **wanted}, "$max": {"projection": to_timestamp(at)}}
        writes.append(UpdateOne({"_id": tenant}, update, upsert=True))
    await maybe_await(store.revisions.bulk_write(writes, session=session))


async def audited_before(store: Store, time: datetime, limit: int) -> list[str]:
    return await _tenants(store, {"audited_at": {"$lt": time}}, limit)


async def note_audit_begun(store: Store, tenant: str) -> None:
    update = {"$set": {"audited_at": datetime.now(UTC)}}
    await maybe_await(store.revisions.update_one({"_id": tenant}, update))


async def forget_after(store: Store, now: ClusterTime) -> None:
    """Revisions only rise, so those restored from a cluster with a later clock would stick."""
    future = [{name: {"$gt": to_timestamp(now)}} for name in ("projection", "controls_changed")]
    unset = {"$unset": {"projection": "", "controls_changed": "", "changed": ""}}
    await maybe_await(store.revisions.update_many({"$or": future}, unset))


async def request_checkpoint(store: Store, session: Session, tenant: str, trigger: str) -> None:
    update = {"$set": _wanted(trigger)}
    await maybe_await(store.revisions.update_one({"_id": tenant}, update, session=session))


async def close_request(
    store: Store, session: Session, tenant: str, request: CheckpointRequest | None
) -> None:
    """A request made during the build has another id, and so stays."""
    if request:
        met = {"_id": tenant, "history.wanted.request": request.id}
        update = {"$set": {"history.wanted": None}}
        await maybe_await(store.revisions.update_one(met, update, session=session))


async def note_seen(
    store: Store, session: Session, tenant: str, at: ClusterTime, flags: list[str], *, upsert: bool
) -> None:
    """No daily checkpoint is due until something differs from this."""
    seen = {"seen": to_timestamp(at), "flags": flags, "catalogue": store.catalogue.version}
    await _set_history(store, session, tenant, seen, upsert)


async def note_daily(store: Store, session: Session, tenant: str, day: date) -> None:
    await _set_history(store, session, tenant, {"day": day.isoformat()})


async def give_up_checkpoint(store: Store, session: Session, tenant: str, day: date) -> None:
    await _set_history(store, session, tenant, {"wanted": None, "day": day.isoformat()})


async def schedule_compaction(
    store: Store, session: Session, tenant: str, time: datetime | None
) -> None:
    await _set_history(store, session, tenant, {"compact_at": time})


async def owed_checkpoint(store: Store) -> list[str]:
    return sorted(await _tenants(store, {"history.wanted": {"$ne": None}}))


async def due_for_daily(
    store: Store, day: date, flags: list[str], unseen: Collection[str]
) -> list[str]:
    """Those with no daily yet that have changed, or are among the `unseen` and so may have."""
    today = day.isoformat()
    signs: list[Document] = [
        {"$expr": {"$gt": [_LAST_CHANGE, "$history.seen"]}},
        {"history.flags": {"$ne": flags}},
        {"history.catalogue": {"$ne": store.catalogue.version}},
    ]
    due = {*await _tenants(store, {"history.day": {"$ne": today}, "$or": signs}), *unseen}
    if unseen:
        due.difference_update(await _tenants(store, {"history.day": today}))
    return sorted(due)


async def due_for_compaction(store: Store, now: datetime) -> list[str]:
    return await _tenants(store, {"history.compact_at": {"$lte": now}})


def _wanted(trigger: str) -> Document:
    return {"history.wanted": {"trigger": trigger, "request": ObjectId()}}


async def _set_history(
    store: Store, session: Session, tenant: str, fields: Document, upsert: bool = False
) -> None:
    update = {"$set": {f"history.{name}": value for name, value in fields.items()}}
    await maybe_await(store.revisions.update_one({"_id": tenant}, update, upsert, session=session))


async def _tenants(store: Store, selector: Document, limit: int = 0) -> list[str]:
    return [it["_id"] for it in await listed(store.revisions.find(selector, ["_id"], limit=limit))]
