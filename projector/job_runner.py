"""Runs stored jobs. One left running by a dead leader is simply run again."""

import logging
from collections.abc import Callable
from functools import partial

from pymongo.errors import PyMongoError

from truetally.core.errors import (
    InvalidCommand,
    LeaseLost,
    NotInitialised,
    TruetallyError,
    UnsupportedFormat,
)
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain, is_lasting, is_outage
from truetally.mongo.queries import Document
from truetally.projector.fleet_job import SLICE_SECONDS, reconcile_despite_races, run_slice
from truetally.projector.history import checkpoints
from truetally.projector.leader import Leader
from truetally.projector.reconcile import Mode
from truetally.store import jobs
from truetally.store.jobs import Job
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")

# A handler returns the job's result, or None after a slice of a job that has more to do.
Handler = Callable[[Leader, Job], Document | None]

_SERVER_ERRORS_PER_JOB = 5


def run_jobs(leader: Leader, only: str | None = None) -> None:
    store = leader.store
    for job in run_sync(jobs.unfinished_jobs(store, only)):
        leader.check()
        if not run_sync(jobs.start(store, job)):
            continue
        try:
            result = HANDLERS.get(job.kind, _unknown)(leader, job)
        except LeaseLost, NotInitialised, UnsupportedFormat:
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


def _reconcile(mode: Mode, leader: Leader, job: Job) -> Document | None:
    if job.tenant is None:
        return run_slice(leader, job, mode)
    reports = reconcile_despite_races(leader, job.tenant, mode)
    # Whoever sees the job done then finds the rows folded up to now, and the checkpoint.
    leader.fold_to_now(SLICE_SECONDS)
    checkpoints.take_owed(leader, job.tenant)
    return {"families": reports}


HANDLERS: dict[str, Handler] = {
    "backfill": partial(_reconcile, "backfill"),
    "rebuild": partial(_reconcile, "rebuild"),
    "audit": partial(_reconcile, "audit"),
    "checkpoint": _checkpoint,
}
