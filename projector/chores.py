"""What the lease holder does besides folding. Each chore repeats in a thread of its own."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from truetally.projector.history.checkpoints import run_requests
from truetally.projector.history.sweep import Sweep
from truetally.projector.job_runner import run_jobs
from truetally.projector.leader import Leader
from truetally.projector.recovery import recover_operations
from truetally.projector.repairs import Repairs, run_scheduled_audits
from truetally.projector.retention import reclaim_receipts


class Chore(NamedTuple):
    name: str
    pause_seconds: float
    run: Callable[[], None]


def chores(leader: Leader, only_job: str | None) -> list[Chore]:
    """A command that borrows the lease does its own job and nothing else."""
    jobs = Chore("jobs", 0.1, partial(run_jobs, leader, only_job))
    if only_job:
        return [jobs]
    config = leader.store.config
    return [
        jobs,
        Chore("repairs", 0.05, Repairs(leader)),
        Chore("audits", min(30, config.audit_hours * 3600), partial(run_scheduled_audits, leader)),
        Chore(
            "operations", config.operation_lease_seconds / 4, partial(recover_operations, leader)
        ),
        Chore("checkpoints", 0.1, partial(run_requests, leader)),
        Chore("history", config.checkpoint_sweep_seconds, Sweep(leader)),
        Chore("receipts", config.retention_seconds, partial(reclaim_receipts, leader)),
    ]
