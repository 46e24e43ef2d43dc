"""Runs stored jobs. One left running by a dead leader is simply run again."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import cast

from pymongo.errors import PyMongoError

from truetally.core.errors import (
    InvalidCommand,
    LeaseLost,
    NotInitialised,
    TruetallyError,
    UnsupportedFormat,
)
from truetally.core.tenant import NoTenant
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain, is_lasting, is_outage
from truetally.mongo.queries import SIMPLE, Document
from truetally.projector.containment import contained
from truetally.projector.history import checkpoints
from truetally.projector.leader import Leader
from truetally.projector.reconcile import Mode, reconcile
from truetally.store import jobs, revisions
from truetally.store.jobs import Job, Progress
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")

# A handler returns the job's result, or None after a slice of a job that has more to do.
Handler = Callable[[Leader, Job], Document | None]

_TRIES = 3
_SERVER_ERRORS_PER_JOB = 5
_SLICE_SECONDS = 2.0
# Of the results of a tenant's families, the first of these stands for the tenant.
_OUTCOMES = ("Mismatch", "Inconclusive", "Rebuilt", "InParity", "AlreadyCurrent")


def run_jobs(leader: Leader, only: str | None = None) -> None:
    store = leader.store
    for job in run_sync(jobs.unfinished_jobs(store, only)):
        leader.check()
        if not run_sync(jobs.start(store, job)):
            continue
        try:
            result = HANDLERS.get(job.kind, _unknown)(leader, job)
        except (LeaseLost, NotInitialised, UnsupportedFormat):
            raise
        except Exception as error:
            if is_outage(error):
                raise
            _note_failure(store, job, error)
            result = None
        if result is None:
            leader.has_jobs.set()
        else:
            run_sync(jobs.finish(store, job, result))


def _note_failure(store: Store, job: Job, error: Exception) -> None:
    """A server error may pass, so the job gets a few more turns."""
    if isinstance(error, PyMongoError):
        if job.failures + 1 < _SERVER_ERRORS_PER_JOB and not is_lasting(error):
            run_sync(jobs.note_failure(store, job))
            return
        error = explain(error)
    if not isinstance(error, TruetallyError):
        log.error("a job failed", extra={"tenant": job.tenant}, exc_info=error)
        error = TruetallyError(f"The job raised {error!r:.200}. The projector's log says where.")
    run_sync(jobs.fail(store, job, error))


def _unknown(leader: Leader, job: Job) -> Document:
    raise InvalidCommand(
        f"The projector knows no job of the kind {job.kind!r:.40}. Upgrade it, or choose "
        f"from: {', '.join(HANDLERS)}."
    )


def _checkpoint(leader: Leader, job: Job) -> Document:
    if job.tenant is None:
        raise InvalidCommand("A checkpoint is of one tenant. Name it.")
    return checkpoints.take_requested(leader, job.tenant)


def _reconcile(leader: Leader, job: Job) -> Document | None:
    if job.tenant is None:
        return _reconcile_fleet(leader, job)
    reports = _settled(leader, job.tenant, cast(Mode, job.kind))
    # Whoever sees the job done then finds the rows at or past their floors, and the checkpoint.
    leader.fold_to_now(_SLICE_SECONDS)
    checkpoints.take_owed(leader, job.tenant)
    return {"families": reports}


def _settled(leader: Leader, tenant: str, mode: Mode) -> dict[str, Document]:
    leader.term.await_stream()
    for _ in range(_TRIES):
        reports = reconcile(leader, tenant, mode)
        found = [(report["result"], report.get("reason")) for report in reports.values()]
        if ("Inconclusive", "Superseded") not in found or ("Mismatch", None) in found:
            break
        leader.fold_to_now()
    return reports


def _reconcile_fleet(leader: Leader, job: Job) -> Document | None:
    """Every tenant is repaired before any has its checkpoint taken here."""
    deadline = time.monotonic() + _SLICE_SECONDS
    results = _reconcile_each(leader, job, deadline)
    if results is None:
        return None
    leader.fold_to_now(_SLICE_SECONDS)
    return {"projects": results} if _checkpoint_each(leader, job, deadline) else None


def _reconcile_each(leader: Leader, job: Job, deadline: float) -> dict[str, int] | None:
    store = leader.store
    progress = job.progress or Progress(0, 0, "", {})
    if job.id not in leader.fleets:
        leader.fleets = {job.id: all_tenants(store)}
    everyone, results = leader.fleets[job.id], Counter(progress.results)
    for tenant in _after(everyone, progress.after if job.progress else None):
        started, outcome = time.monotonic(), "Inconclusive"
        with contained(job.kind, tenant):
            reports = _settled(leader, tenant, cast(Mode, job.kind)).values()
            outcome = min((report["result"] for report in reports), key=_OUTCOMES.index)
        results[outcome] += 1
        progress = Progress(results.total(), len(everyone), tenant, results)
        if not run_sync(jobs.note_progress(store, job, progress)):
            return None
        if outcome != "AlreadyCurrent":
            time.sleep(max(0.0, started + 1 / store.config.backfills_per_second - time.monotonic()))
        if time.monotonic() > deadline:
            return None
    return dict(results)


def _checkpoint_each(leader: Leader, job: Job, deadline: float) -> bool:
    for tenant in _after(run_sync(revisions.owed_checkpoint(leader.store)), job.checkpointed):
        checkpoints.take_owed(leader, tenant)
        is_wanted = run_sync(jobs.note_checkpointed(leader.store, job, tenant))
        if not is_wanted or time.monotonic() > deadline:
            return False
    return True


def _after(tenants: list[str], last: str | None) -> list[str]:
    return [tenant for tenant in tenants if last is None or tenant > last]


def all_tenants(store: Store) -> list[str]:
    tenant = store.catalogue.tenant
    if isinstance(tenant, NoTenant):
        return [tenant.text(None)]
    collection, path = (
        (store.source, tenant.path) if store.settings is None else (store.settings, "_id")
    )
    groups = collection.aggregate([{"$group": {"_id": f"${path}"}}], collation=SIMPLE)
    return sorted({name for group in groups if (name := tenant.of(group["_id"])) is not None})


HANDLERS: dict[str, Handler] = {
    "backfill": _reconcile,
    "rebuild": _reconcile,
    "audit": _reconcile,
    "checkpoint": _checkpoint,
}
