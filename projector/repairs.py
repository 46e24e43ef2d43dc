"""Finds the tenants whose counts are not Fresh and reconciles them, with backoff."""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from truetally.core.lifecycle import Lifecycle
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.isolation import isolated
from truetally.projector.leader import Leader
from truetally.projector.reconcile import reconcile
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import read_build

_SWEEP_SECONDS = 5.0
_MAX_BACKOFF_SECONDS = 600.0
_AUDITS_PER_ROUND = 10
# A tenant that cannot be made Fresh waits at least this many times the length of its recount.
_REST_FACTOR = 10


def unfresh_tenants(store: Store) -> list[str]:
    """Those that are enabled and have a family to reconcile."""
    switches, build = run_sync(read_switches(store)), run_sync(read_build(store))
    signs: list[Document] = []
    for name in filter(switches.writes, store.catalogue.definitions):
        signs.append({f"families.{name}.lifecycle": {"$ne": Lifecycle.FRESH.value}})
        signs.append({f"families.{name}.era": {"$ne": build.eras.get(name)}})
    if not signs:
        return []
    allowed = [True, None] if switches.is_on("all-projects") else [True]
    selector = {"_id": {"$type": "string"}, "allowed": {"$in": allowed}, "$or": signs}
    return [document["_id"] for document in store.tenants.find(selector, {"_id": 1})]


class _Retry(NamedTuple):
    failures: int = 0
    due: float = 0.0


class Repairs:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._next_sweep = 0.0
        self._eras: dict[str, object] = {}
        self._retries: dict[str, _Retry] = {}

    def __call__(self) -> None:
        leader = self._leader
        if not leader.needs_repairs.is_set() and time.monotonic() < self._next_sweep:
            return
        leader.needs_repairs.clear()
        self._next_sweep = 0.0
        tenants, eras = unfresh_tenants(leader.store), run_sync(read_build(leader.store)).eras
        # A new era is new work, whatever became of the last.
        kept = self._retries if eras == self._eras else {}
        self._retries, self._eras = {it: kept[it] for it in tenants if it in kept}, eras
        for tenant in tenants:
            if time.monotonic() >= self._retries.get(tenant, _Retry()).due:
                self._repair(tenant)
        dues = [retry.due for retry in self._retries.values()]
        self._next_sweep = min([time.monotonic() + _SWEEP_SECONDS, *dues])

    def _repair(self, tenant: str) -> None:
        self._leader.await_stream()
        started, reasons = time.monotonic(), {"Failed"}
        with isolated("repair", tenant):
            reports = reconcile(self._leader, tenant, "backfill").values()
            reasons = {report["reason"] for report in reports if "reason" in report}
        failures = self._retries.pop(tenant, _Retry()).failures
        # The stream says when a switch makes another try worthwhile.
        if reasons <= {"SwitchedOff"}:
            return
        # A fold that finds a row too large supersedes every reconcile, so that backs off too.
        now, is_race = time.monotonic(), reasons <= {"Superseded", "SwitchedOff"}
        first = 0.05 if is_race else max(1.0, _REST_FACTOR * (now - started))
        pause = min(first * 2.0 ** min(failures, 20), max(first, _MAX_BACKOFF_SECONDS))
        self._retries[tenant] = _Retry(failures + 1, now + pause)


def run_scheduled_audits(leader: Leader) -> None:
    store, now = leader.store, datetime.now(UTC)
    overdue = {"audited_at": {"$lt": now - timedelta(hours=store.config.audit_hours)}}
    for due in store.revisions.find(overdue, {"_id": 1}, limit=_AUDITS_PER_ROUND).to_list():
        store.revisions.update_one({"_id": due["_id"]}, {"$set": {"audited_at": now}})
        with isolated("audit", due["_id"]):
            reconcile(leader, due["_id"], "audit")
