"""A job over every tenant. It runs in slices, so that other jobs get their turns."""

import time
from bisect import bisect_right
from collections import Counter

from truetally.core.tenant import NoTenant
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import SIMPLE, Document
from truetally.projector.batch_backfill import backfill_together
from truetally.projector.containment import contained
from truetally.projector.history import checkpoints
from truetally.projector.leader import Leader
from truetally.projector.reconcile import Mode, outcome_of, reconcile
from truetally.store import jobs, revisions
from truetally.store.jobs import Job, Progress
from truetally.store.store import Store

SLICE_SECONDS = 2.0

_TRIES = 3
# A checkpoint takes far longer than a small tenant's backfill, so more are left to the daemon.
_AWAITED_CHECKPOINTS = 100


def run_slice(leader: Leader, job: Job, mode: Mode) -> Document | None:
    """None while there is more to do. Every tenant is repaired before any has its checkpoint."""
    deadline = time.monotonic() + SLICE_SECONDS
    results = _reconcile_all(leader, job, mode, deadline)
    if results is None:
        return None
    leader.fold_to_now(SLICE_SECONDS)
    owed = run_sync(revisions.owed_checkpoint(leader.store))
    if len(owed) > _AWAITED_CHECKPOINTS:
        leader.needs_checkpoints.set()
        return {"projects": results, "checkpoints_owed": len(owed)}
    for tenant in _after(owed, job.checkpointed):
        checkpoints.take_owed(leader, tenant)
        is_wanted = run_sync(jobs.note_checkpointed(leader.store, job, tenant))
        if not is_wanted or time.monotonic() > deadline:
            return None
    return {"projects": results, "checkpoints_owed": 0}


def reconcile_despite_races(leader: Leader, tenant: str, mode: Mode) -> dict[str, Document]:
    leader.term.await_stream()
    for _ in range(_TRIES):
        reports = reconcile(leader, tenant, mode)
        found = [(report["result"], report.get("reason")) for report in reports.values()]
        if ("Inconclusive", "Superseded") not in found or ("Mismatch", None) in found:
            break
        leader.fold_to_now()
    return reports


def _reconcile_all(leader: Leader, job: Job, mode: Mode, deadline: float) -> dict[str, int] | None:
    store = leader.store
    if job.id not in leader.fleets:
        leader.fleets, leader.batched = {job.id: _all_tenants(store)}, {}
    everyone = leader.fleets[job.id]
    results = Counter(job.progress.results if job.progress else {})
    remaining = _after(everyone, job.progress.after if job.progress else None)
    for index, tenant in enumerate(remaining):
        if tenant not in leader.batched:
            batch = remaining[index : index + store.config.backfill_tenants]
            leader.batched = _reconcile_together(leader, batch, mode)
        outcome = leader.batched.pop(tenant)
        results[outcome or _reconcile_one(leader, tenant, mode)] += 1
        if outcome is None or not leader.batched:
            progress = Progress(results.total(), len(everyone), tenant, results)
            is_wanted = run_sync(jobs.note_progress(store, job, progress))
            if not is_wanted or time.monotonic() > deadline:
                return None
    return dict(results)


def _reconcile_together(leader: Leader, batch: list[str], mode: Mode) -> dict[str, str | None]:
    """Each one's outcome, or None if it needs a turn of its own."""
    started, outcomes = time.monotonic(), dict[str, str]()
    if mode == "backfill":
        with contained(mode, None):
            outcomes = backfill_together(leader, batch)
    if "Rebuilt" in outcomes.values():
        _keep_to_the_rate(leader.store, started)
    return {tenant: outcomes.get(tenant) for tenant in batch}


def _reconcile_one(leader: Leader, tenant: str, mode: Mode) -> str:
    started, outcome = time.monotonic(), "Inconclusive"
    with contained(mode, tenant):
        outcome = outcome_of(reconcile_despite_races(leader, tenant, mode))
    if outcome != "AlreadyCurrent":
        _keep_to_the_rate(leader.store, started)
    return outcome


def _keep_to_the_rate(store: Store, started: float) -> None:
    time.sleep(max(0.0, started + 1 / store.config.backfills_per_second - time.monotonic()))


def _after(tenants: list[str], last: str | None) -> list[str]:
    return tenants if last is None else tenants[bisect_right(tenants, last) :]


def _all_tenants(store: Store) -> list[str]:
    tenant = store.catalogue.tenant
    if isinstance(tenant, NoTenant):
        return [tenant.text(None)]
    collection, path = (
        (store.source, tenant.path) if store.settings is None else (store.settings, "_id")
    )
    groups = collection.aggregate([{"$group": {"_id": f"${path}"}}], collation=SIMPLE)
    return sorted({name for group in groups if (name := tenant.of(group["_id"])) is not None})
