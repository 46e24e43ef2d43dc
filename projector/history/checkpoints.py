"""Takes checkpoints, one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial

from pymongo.errors import PyMongoError

from truetally.core.errors import (
    CheckpointCapacityExceeded,
    StatisticsInclusionRecalculationInProgress,
    StatisticsUnavailable,
)
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_too_large
from truetally.mongo.queries import Document, Session
from truetally.projector.containment import contained
from truetally.projector.history.compaction import compact
from truetally.projector.history.drafts import Draft, draft
from truetally.projector.leader import Leader
from truetally.store import history, metrics, revisions
from truetally.store.controls import Controls, current_controls
from truetally.store.revisions import CheckpointRequest, HistoryState
from truetally.store.store import Store

CHECKPOINTS = metrics.counter("checkpoints", "Checkpoint builds", "trigger", "result")
CHECKPOINT_SECONDS = metrics.seconds("checkpoint", "Time to build one checkpoint")
COMPACTED = metrics.counter("compacted_checkpoints", "Checkpoints that retention removed")

_FOLD_WAIT_SECONDS = 10.0


def request_checkpoint(leader: Leader, tenant: str, trigger: str) -> None:
    """Returns at once, so that the next tenant's repair does not wait. Requests coalesce."""
    leader.transact(
        lambda it: run_sync(revisions.request_checkpoint(leader.store, it, tenant, trigger))
    )
    leader.needs_checkpoints.set()


def take_all_owed(leader: Leader, now: datetime | None = None) -> None:
    for tenant in run_sync(revisions.owed_checkpoint(leader.store)):
        leader.check()
        take_owed(leader, tenant, now=now)


def run_requests(leader: Leader) -> None:
    if leader.needs_checkpoints.is_set():
        leader.needs_checkpoints.clear()
        take_all_owed(leader)


def take_owed(
    leader: Leader, tenant: str, *, daily: bool = False, now: datetime | None = None
) -> None:
    """Takes the checkpoint that the tenant is owed, if any. One that fails stays owed."""
    with (
        leader.checkpointing,
        contained("checkpoint", tenant),
        suppress(StatisticsInclusionRecalculationInProgress, StatisticsUnavailable),
    ):
        controls = run_sync(current_controls(leader.store, tenant))
        state = HistoryState.parse(controls.revisions)
        request, trigger = state.request, state.trigger or ("daily" if daily else None)
        if trigger is None:
            return
        if not (controls.is_current and controls.switches.allows(controls.state.allowed)):
            leader.transact(partial(_pass_over, leader.store, controls, request))
            return
        now = now or datetime.now(UTC)
        try:
            _take(leader, tenant, trigger, now, request)
        except CheckpointCapacityExceeded:
            # Building it again every minute would only cost the same for nothing.
            store, day = leader.store, now.date()
            leader.transact(
                lambda it: run_sync(revisions.give_up_checkpoint(store, it, tenant, day))
            )
            raise


def take_requested(leader: Leader, tenant: str, now: datetime | None = None) -> Document:
    """Describes the new checkpoint, or the newest one if nothing has changed since that."""
    # The projection revision is part of its identity, so a repeat needs it to have settled.
    leader.fold_to_now(_FOLD_WAIT_SECONDS)
    with leader.checkpointing:
        taken = _take(leader, tenant, "request", now or datetime.now(UTC), None)
    header = {field: taken.manifest[field] for field in history.HEADER}
    return {"checkpoint_id": taken.manifest["_id"], "created": taken.is_new, **header}


def compact_history(leader: Leader, tenant: str, now: datetime) -> None:
    with leader.checkpointing:
        COMPACTED.inc(leader.transact(partial(compact, leader.store, tenant, now)))


def _take(
    leader: Leader, tenant: str, trigger: str, now: datetime, request: CheckpointRequest | None
) -> Draft:
    store = leader.store
    with _measured(trigger):
        built = draft(store, tenant, trigger, now)
        # A tenant that was deleted and purged during the build must stay purged.
        if not run_sync(current_controls(store, tenant)).is_current:
            raise StatisticsUnavailable()

        def commit(session: Session) -> int:
            built.write(store, session)
            run_sync(
                revisions.note_seen(store, session, tenant, built.at, built.flags, upsert=True)
            )
            if trigger == "daily" and built.is_new:
                run_sync(revisions.note_daily(store, session, tenant, now.date()))
            run_sync(revisions.close_request(store, session, tenant, request))
            return compact(store, tenant, now, session)

        COMPACTED.inc(leader.transact(commit))
    CHECKPOINTS.labels(trigger, "created" if built.is_new else "unchanged").inc()
    return built


@contextmanager
def _measured(trigger: str) -> Iterator[None]:
    try:
        with CHECKPOINT_SECONDS.time():
            yield
    except Exception as error:
        CHECKPOINTS.labels(trigger, "failed").inc()
        if isinstance(error, PyMongoError) and is_too_large(error):
            raise history.too_large("is more than this server can commit at once") from error
        raise


def _pass_over(
    store: Store, controls: Controls, request: CheckpointRequest | None, session: Session
) -> None:
    """A deleted or disabled tenant costs nothing more until it changes again."""
    tenant, at, flags = controls.tenant, controls.position or 0, sorted(controls.flags)
    run_sync(revisions.note_seen(store, session, tenant, at, flags, upsert=False))
    run_sync(revisions.close_request(store, session, tenant, request))
