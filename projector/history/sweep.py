"""The scheduled part of history. Idle tenants cost one scan of their small revisions documents."""

import time
from datetime import UTC, datetime, timedelta

from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.containment import contained
from truetally.projector.history import checkpoints
from truetally.projector.leader import Leader
from truetally.store.controls import current_controls
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import OVER_CAPACITY

_CHANGES = {"$map": {"input": {"$objectToArray": {"$ifNull": ["$changed", {}]}}, "in": "$$this.v"}}
_LAST_CHANGE = {"$max": ["$controls_changed", {"$max": _CHANGES}]}


class Sweep:
    """Takes what is owed, then the day's checkpoints, then applies retention."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._store = leader.store
        self._recounted_on = ""

    def __call__(self, now: datetime | None = None) -> None:
        """`now` stands in for the clock. Without it, each checkpoint gets its own true time."""
        leader, store = self._leader, self._store
        started = now or datetime.now(UTC)
        day = started.date().isoformat()
        for tenant in checkpoints.tenants_owed(store):
            checkpoints.settle(leader, tenant, now=now)
        for tenant in self._changed(day):
            leader.check()
            checkpoints.settle(leader, tenant, daily=True, now=now)
            time.sleep(1 / store.config.backfills_per_second)
        self._recounted_on = day
        for tenant in _tenants(store, {"history.compact_at": {"$lte": started}}):
            with contained("compaction", tenant):
                self._compact(tenant, started)

    def _changed(self, day: str) -> list[str]:
        store = self._store
        switches = run_sync(read_switches(store))
        if not switches.is_on("write"):
            return []
        signs: list[Document] = [
            {"$expr": {"$gt": [_LAST_CHANGE, "$history.seen"]}},
            {"history.flags": {"$ne": sorted(switches.flags(store.catalogue))}},
            {"history.catalogue": {"$ne": store.catalogue.version}},
        ]
        if day != self._recounted_on:
            signs.append({"_id": {"$in": self._unfolded()}})
        enabled_once = {"audited_at": {"$exists": True}}
        return _tenants(store, {**enabled_once, "history.day": {"$ne": day}, "$or": signs})

    def _unfolded(self) -> list[str]:
        """A family over capacity keeps no revision, so only a recount shows if it changed."""
        names = self._store.catalogue.definitions
        over = {"$or": [{f"families.{name}.cause": OVER_CAPACITY} for name in names]}
        return [document["_id"] for document in self._store.tenants.find(over, ["_id"])]

    def _compact(self, tenant: str, now: datetime) -> None:
        store = self._store
        if run_sync(current_controls(store, tenant)).is_current:
            checkpoints.compact_history(self._leader, tenant, now)
            return
        # A deleted project keeps all that it has, for as long as it can be restored.
        later = {"$set": {"history.compact_at": now + timedelta(days=1)}}
        self._leader.transact(
            lambda session: store.revisions.update_one({"_id": tenant}, later, session=session)
        )


def _tenants(store: Store, selector: Document) -> list[str]:
    return [document["_id"] for document in store.revisions.find(selector, ["_id"])]
