"""Finds the tenants whose counts are not Fresh and reconciles them, with backoff."""

import time
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from truetally.mongo.driver import run_sync
from truetally.mongo.retry import Backoff
from truetally.projector.batch_backfill import backfill_together
from truetally.projector.containment import contained
from truetally.projector.leader import Leader
from truetally.projector.reconcile import reconcile
from truetally.store import revisions
from truetally.store.control import read_build
from truetally.store.recounts import read_recount
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import find_unfresh

_SWEEP_SECONDS = 30.0
_MAX_BACKOFF_SECONDS = 600.0
_AUDITS_PER_ROUND = 10
# A tenant that cannot be made Fresh waits at least this many times the length of its recount.
_REST_FACTOR = 10


def unfresh_tenants(store: Store) -> list[str]:
    """Those that are enabled and have a family to reconcile."""
    switches = run_sync(read_switches(store))
    written = list(filter(switches.writes, store.catalogue.definitions))
    return run_sync(find_unfresh(store, written, switches.is_on("all-projects")))


class _Retry(NamedTuple):
    backoff: Backoff
    is_race: bool
    due: float


class Repairs:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._next_sweep = 0.0
        self._build_ids: dict[str, object] = {}
        self._retries: dict[str, _Retry] = {}

    def __call__(self) -> None:
        leader = self._leader
        if not leader.needs_repairs.is_set() and time.monotonic() < self._next_sweep:
            return
        leader.needs_repairs.clear()
        self._next_sweep = 0.0
        tenants, build_ids = unfresh_tenants(leader.store), run_sync(read_build(leader.store)).ids
        # An interrupted recount goes first, since the next large one would discard it.
        if recount := run_sync(read_recount(leader.store)):
            tenants = list(dict.fromkeys([recount.tenant, *tenants]))
        # A new build is new work, whatever became of the last.
        kept = self._retries if build_ids == self._build_ids else {}
        self._retries, self._build_ids = {it: kept[it] for it in tenants if it in kept}, build_ids
        now, size = time.monotonic(), leader.store.config.backfill_tenants
        due = [it for it in tenants if it not in self._retries or now >= self._retries[it].due]
        for start in range(0, len(due), size):
            self._repair_all(due[start : start + size])
        dues = [retry.due for retry in self._retries.values()]
        self._next_sweep = min([time.monotonic() + _SWEEP_SECONDS, *dues])

    def _repair_all(self, tenants: list[str]) -> None:
        done: dict[str, str] = {}
        with contained("repair", None):
            done = backfill_together(
                self._leader, [it for it in tenants if it not in self._retries]
            )
        if "Rebuilt" in done.values():
            self._leader.needs_checkpoints.set()
        for tenant in tenants:
            if tenant not in done:
                self._repair(tenant)

    def _repair(self, tenant: str) -> None:
        self._leader.term.await_stream()
        started, reasons = time.monotonic(), {"Failed"}
        with contained("repair", tenant):
            reports = reconcile(self._leader, tenant, "backfill").values()
            reasons = {report["reason"] for report in reports if "reason" in report}
        last = self._retries.pop(tenant, None)
        # The stream says when a switch makes another try worthwhile.
        if reasons <= {"SwitchedOff"}:
            return
        # A fold that finds a row too large supersedes every reconcile, so that backs off too.
        now, is_race = time.monotonic(), reasons <= {"Superseded", "SwitchedOff"}
        # A pause is at least half of its backoff's step.
        first = 0.1 if is_race else 2 * max(1.0, _REST_FACTOR * (now - started))
        backoff = Backoff(first, _MAX_BACKOFF_SECONDS)
        if last and last.is_race == is_race:
            backoff = last.backoff
        self._retries[tenant] = _Retry(backoff, is_race, now + backoff.pause())


def run_scheduled_audits(leader: Leader) -> None:
    store = leader.store
    overdue = datetime.now(UTC) - timedelta(hours=store.config.audit_hours)
    for tenant in run_sync(revisions.audited_before(store, overdue, _AUDITS_PER_ROUND)):
        run_sync(revisions.note_audit_begun(store, tenant))
        with contained("audit", tenant):
            reconcile(leader, tenant, "audit")
