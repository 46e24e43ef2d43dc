"""Takes checkpoints, one at a time.

What a tenant is owed is kept under `history` in its revisions document, so it outlives a crash:
`wanted` (a backfill or repair that has no checkpoint yet), `seen`, `flags` and `catalogue` (what
the last one observed), `day` (of the last daily) and `compact_at`.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from weakref import WeakKeyDictionary

from bson import ObjectId
from pymongo.errors import PyMongoError

from truetally.core.errors import (
    CheckpointCapacityExceeded,
    StatisticsInclusionRecalculationInProgress,
    StatisticsUnavailable,
)
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_too_large
from truetally.mongo.queries import Document, Session
from truetally.projector.containment import contained
from truetally.projector.history.compaction import compact
from truetally.projector.history.drafts import Draft, draft
from truetally.projector.leader import Leader
from truetally.store import history, metrics
from truetally.store.controls import Controls, current_controls
from truetally.store.store import Store

CHECKPOINTS = metrics.counter("checkpoints", "Checkpoint builds", "trigger", "result")
CHECKPOINT_SECONDS = metrics.seconds("checkpoint", "Time to build one checkpoint")
COMPACTED = metrics.counter("compacted_checkpoints", "Checkpoints that retention removed")

_FOLD_WAIT_SECONDS = 10.0


class _Term:
    def __init__(self) -> None:
        self.building = threading.RLock()
        self.has_requests = False


_TERMS: WeakKeyDictionary[Leader, _Term] = WeakKeyDictionary()


def _term(leader: Leader) -> _Term:
    return _TERMS.setdefault(leader, _Term())


def request_checkpoint(leader: Leader, tenant: str, trigger: str) -> None:
    """Returns at once, so that the next tenant's repair does not wait. Requests coalesce."""
    wanted = {"history.wanted": {"trigger": trigger, "request": ObjectId()}}
    leader.transact(partial(_note, leader.store, tenant, wanted))
    _term(leader).has_requests = True


def run_requests(leader: Leader) -> None:
    term = _term(leader)
    if term.has_requests:
        term.has_requests = False
        for tenant in tenants_owed(leader.store):
            settle(leader, tenant)


def tenants_owed(store: Store) -> list[str]:
    owed = store.revisions.find({"history.wanted": {"$ne": None}}, ["_id"])
    return sorted(document["_id"] for document in owed)


def settle(
    leader: Leader, tenant: str, *, daily: bool = False, now: datetime | None = None
) -> None:
    """Takes the checkpoint that the tenant is owed, if any. One that fails stays owed."""
    with (
        _term(leader).building,
        contained("checkpoint", tenant),
        suppress(StatisticsInclusionRecalculationInProgress, StatisticsUnavailable),
    ):
        controls = run_sync(current_controls(leader.store, tenant))
        wanted = controls.revisions.get("history", {}).get("wanted")
        trigger = _owed(controls) or ("daily" if daily else None)
        if trigger is None:
            return
        if not (controls.is_current and controls.switches.allows(controls.state.allowed)):
            leader.transact(partial(_pass_over, leader.store, controls, wanted))
            return
        now = now or datetime.now(UTC)
        try:
            _take(leader, tenant, trigger, now, wanted)
        except CheckpointCapacityExceeded:
            # Building it again every minute would only cost the same for nothing.
            given_up = {"history.wanted": None, "history.day": now.date().isoformat()}
            leader.transact(partial(_note, leader.store, tenant, given_up))
            raise


def _owed(controls: Controls) -> str | None:
    state = controls.revisions.get("history", {})
    if wanted := state.get("wanted"):
        return str(wanted["trigger"])
    # Nobody asks if the leader died just after the backfill, or if no family fitted its rows.
    return "backfill" if "audited_at" in controls.revisions and not state else None


def take_requested(leader: Leader, tenant: str, now: datetime | None = None) -> Document:
    """Describes the new checkpoint, or the newest one if nothing has changed since that."""
    # The projection revision is part of its identity, so a repeat needs it to have settled.
    leader.fold_to_now(_FOLD_WAIT_SECONDS)
    with _term(leader).building:
        taken = _take(leader, tenant, "request", now or datetime.now(UTC), None)
    header = {field: taken.manifest[field] for field in history.HEADER}
    return {"checkpoint_id": taken.manifest["_id"], "created": taken.is_new, **header}


def compact_history(leader: Leader, tenant: str, now: datetime) -> None:
    with _term(leader).building:
        COMPACTED.inc(leader.transact(partial(compact, leader.store, tenant, now)))


def _take(
    leader: Leader, tenant: str, trigger: str, now: datetime, wanted: Document | None
) -> Draft:
    store = leader.store
    with _measured(trigger):
        built = draft(store, tenant, trigger, now)
        # A project that was deleted and purged during the build must stay purged.
        if not run_sync(current_controls(store, tenant)).is_current:
            raise StatisticsUnavailable()

        def commit(session: Session) -> int:
            built.write(store, session)
            seen = _seen(store, built.at, built.flags)
            if trigger == "daily" and built.is_new:
                seen["history.day"] = now.date().isoformat()
            _note(store, tenant, seen, session, upsert=True)
            _strike(store, tenant, wanted, session)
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


def _pass_over(store: Store, controls: Controls, wanted: Document | None, session: Session) -> None:
    """A deleted or disabled tenant costs nothing more until it changes again."""
    seen = _seen(store, controls.position or 0, sorted(controls.flags))
    _note(store, controls.tenant, seen, session)
    _strike(store, controls.tenant, wanted, session)


def _seen(store: Store, at: ClusterTime, flags: list[str]) -> Document:
    return {
        "history.seen": to_timestamp(at),
        "history.flags": flags,
        "history.catalogue": store.catalogue.version,
    }


def _note(
    store: Store, tenant: str, fields: Document, session: Session, upsert: bool = False
) -> None:
    store.revisions.update_one({"_id": tenant}, {"$set": fields}, upsert, session=session)


def _strike(store: Store, tenant: str, wanted: Document | None, session: Session) -> None:
    """A request made during the build has another id, and so stays."""
    if wanted:
        met = {"_id": tenant, "history.wanted.request": wanted["request"]}
        store.revisions.update_one(met, {"$set": {"history.wanted": None}}, session=session)
