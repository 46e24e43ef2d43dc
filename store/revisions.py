"""When each tenant's families last changed, were folded and were audited."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo import UpdateOne

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store.store import Store


class Revisions(NamedTuple):
    """A time is 0 where there is none."""

    changed_at: Mapping[str, ClusterTime]
    controls_changed_at: ClusterTime
    folded_at: ClusterTime

    @classmethod
    def parse(cls, document: Document) -> "Revisions":
        changed = {name: from_timestamp(it) for name, it in document.get("changed", {}).items()}
        controls, folded = document.get("controls_changed"), document.get("projection")
        return cls(changed, from_timestamp(controls), from_timestamp(folded))

    def fields(self) -> Document:
        times = {f"changed.{name}": it for name, it in self.changed_at.items()}
        times.update(controls_changed=self.controls_changed_at, projection=self.folded_at)
        return {name: to_timestamp(time) for name, time in times.items() if time}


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


async def audited_before(store: Store, time: datetime, limit: int) -> list[str]:
    overdue = store.revisions.find({"audited_at": {"$lt": time}}, {"_id": 1}, limit=limit)
    return [it["_id"] for it in await listed(overdue)]


async def note_audit_begun(store: Store, tenant: str) -> None:
    update = {"$set": {"audited_at": datetime.now(UTC)}}
    await maybe_await(store.revisions.update_one({"_id": tenant}, update))


async def forget_after(store: Store, now: ClusterTime) -> None:
    """Revisions only rise, so those restored from a cluster with a later clock would stick."""
    future = [{name: {"$gt": to_timestamp(now)}} for name in ("projection", "controls_changed")]
    unset = {"$unset": {"projection": "", "controls_changed": "", "changed": ""}}
    await maybe_await(store.revisions.update_many({"$or": future}, unset))
