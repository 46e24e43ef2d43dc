"""Finds the tenants whose counts are not Fresh and reconciles them, with backoff."""

import logging
import time
from datetime import UTC, datetime, timedelta

from pymongo.errors import OperationFailure

from truetally.core.lifecycle import Lifecycle
from truetally.projector.leader import Leader
from truetally.projector.reconcile import reconcile
from truetally.store.driver import wait
from truetally.store.store import Document, Store
from truetally.store.switches import read_switches
from truetally.store.tenants import read_build

log = logging.getLogger("truetally.projector")

_SWEEP_SECONDS = 5.0
_MAX_BACKOFF_SECONDS = 600.0
_AUDITS_PER_ROUND = 10


def unfresh_tenants(store: Store) -> list[str]:
    """Those that are enabled and have a family to reconcile."""
    switches, build = wait(read_switches(store)), wait(read_build(store))
    signs: list[Document] = []
    for name in filter(switches.writes, store.catalogue.definitions):
        signs.append({f"families.{name}.lifecycle": {"$ne": Lifecycle.FRESH.value}})
        signs.append({f"families.{name}.era": {"$ne": build.eras.get(name)}})
    if not signs:
        return []
    allowed = [True, None] if switches.is_on("all-projects") else [True]
    found = store.tenants.find({"allowed": {"$in": allowed}, "$or": signs}, {"_id": 1})
    return [document["_id"] for document in found]


class Repairs:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._swept_at = 0.0
        # tenant: (failures in a row, when to try again)
        self._backoff: dict[str, tuple[int, float]] = {}

    def __call__(self) -> None:
        leader = self._leader
        if not leader.needs_repairs.is_set() and time.monotonic() < self._swept_at + _SWEEP_SECONDS:
            return
        leader.needs_repairs.clear()
        self._swept_at = time.monotonic()
        tenants = unfresh_tenants(leader.store)
        self._backoff = {it: self._backoff[it] for it in tenants if it in self._backoff}
        for tenant in tenants:
            failures, due = self._backoff.get(tenant, (0, 0.0))
            if time.monotonic() >= due and not self._repair(tenant):
                pause = min(0.25 * 2.0 ** min(failures, 20), _MAX_BACKOFF_SECONDS)
                self._backoff[tenant] = failures + 1, time.monotonic() + pause

    def _repair(self, tenant: str) -> bool:
        self._leader.await_stream()
        try:
            reports = reconcile(self._leader, tenant, "backfill")
        except OperationFailure as error:
            log.warning("a repair failed", extra={"tenant": tenant, "error": str(error)})
            return False
        # The stream says when a switch or an invalidation makes another try worthwhile.
        reasons = {report.get("reason") for report in reports.values()}
        return reasons <= {None, "Superseded", "SwitchedOff"}


def run_scheduled_audits(leader: Leader) -> None:
    store, now = leader.store, datetime.now(UTC)
    overdue = {"audited_at": {"$lt": now - timedelta(hours=store.config.audit_hours)}}
    for due in store.revisions.find(overdue, {"_id": 1}, limit=_AUDITS_PER_ROUND).to_list():
        store.revisions.update_one({"_id": due["_id"]}, {"$set": {"audited_at": now}})
        reconcile(leader, due["_id"], "audit")
