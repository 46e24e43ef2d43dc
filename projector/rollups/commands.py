"""Create, list, audit and drop. Each borrows the lease if no daemon holds it."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from truetally.core.errors import (
    MissingPrivilege,
    RollupNotFound,
    TruetallyError,
    UnsupportedServer,
)
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_outage
from truetally.mongo.queries import Document
from truetally.projector.daemon import Projector
from truetally.projector.rollups.audits import start_audit
from truetally.projector.rollups.creation import Request, can_keep_rows, design
from truetally.projector.rollups.sources import index_advice
from truetally.projector.rollups.trial import try_example
from truetally.source.rollups.description import size_of
from truetally.store.rollups import records, rows
from truetally.store.rollups.records import Rollup, State
from truetally.store.store import DatabaseStore

log = logging.getLogger("truetally.projector")

OnProgress = Callable[[Document], None]
OnWarning = Callable[[str], None]

# A build that reports a problem for this long will not get past it.
_PROBLEM_SECONDS = 10.0


def create(
    store: DatabaseStore,
    request: Request,
    on_progress: OnProgress | None,
    on_warning: OnWarning | None,
) -> Document:
    warnings: list[str] = []

    def warn(warning: str) -> None:
        warnings.append(warning)
        (on_warning or log.warning)(warning)

    builds = [it for it in run_sync(records.read_builds(store, name=request.name)) if not it.audits]
    if builds and can_keep_rows(request, builds[-1]):
        rollup, outcome = _keep(store, request, builds[-1], warn, on_progress)
    else:
        rollup, outcome = _build_new(store, request, warn, on_progress), None
    if outcome is None:
        outcome = "Replaced" if any(it.built_at for it in builds) else "Created"
    trial = try_example(store, rollup)
    if trial.is_behind and outcome in ("Unchanged", "Updated"):
        rollup, outcome = _await_build(store, start_audit(store, rollup), on_progress), "Rebuilt"
        trial = try_example(store, rollup)
    if trial.warning:
        warn(trial.warning)
    return {
        **summary(store, rollup),
        "outcome": outcome,
        "live_seconds": trial.live_seconds,
        "stored_seconds": trial.stored_seconds,
        "matches_live": trial.matches_live,
        "warnings": warnings,
    }


def _build_new(
    store: DatabaseStore, request: Request, warn: OnWarning, on_progress: OnProgress | None
) -> Rollup:
    rollup, warnings = design(store, request)
    for warning in warnings:
        warn(warning)
    run_sync(records.insert(store, rollup))
    try:
        return _await_build(store, rollup.id, on_progress)
    except TruetallyError as error:
        if not is_outage(error):
            _remove(store, _id=rollup.id)
        raise


def _keep(
    store: DatabaseStore,
    request: Request,
    kept: Rollup,
    warn: OnWarning,
    on_progress: OnProgress | None,
) -> tuple[Rollup, str | None]:
    """The outcome is None if this finishes a first build that was interrupted."""
    wanted: Document = {
        "encoded_example": request.example,
        "by": request.by,
        "claims": request.claims,
    }
    is_same = all(getattr(kept, name) == value for name, value in wanted.items())
    if not is_same:
        run_sync(records.redefine(store, replace(kept, **wanted)))
    for warning in index_advice(store.database, kept.definition):
        warn(warning)
    outcome = "Unchanged" if is_same else "Updated"
    return _await_build(store, kept.id, on_progress), outcome if kept.built_at else None


def audit(store: DatabaseStore, name: str, on_progress: OnProgress | None) -> Document:
    rollup = _named(store, name)
    if rollup.built_at is None or rollup.state is not State.FRESH:
        rollup, found = _await_build(store, rollup.id, on_progress), None
    else:
        rollup = _await_build(store, start_audit(store, rollup), on_progress)
        found = rollup.audit
    return {
        "name": name,
        "outcome": found["outcome"] if found else "Rebuilt",
        "rows": run_sync(rows.size(store, rollup)).documents,
        "differing_rows": found["differing_rows"] if found else None,
    }


def drop(store: DatabaseStore, name: str) -> None:
    if not isinstance(name, str) or not _remove(store, name=name):
        raise _not_found(name)


def summaries(store: DatabaseStore) -> list[Document]:
    return [summary(store, it) for it in run_sync(records.read_rollups(store))]


def summary(store: DatabaseStore, rollup: Rollup) -> Document:
    size = run_sync(rows.size(store, rollup))
    source = run_sync(size_of(store.database[rollup.collection]))
    return {
        "name": rollup.name,
        "collection": rollup.collection,
        "state": str(rollup.state),
        "problem": rollup.problem,
        "dimensions": list(rollup.definition.dimensions),
        "times": list(rollup.definition.times),
        "by": list(rollup.by),
        "claims": dict(rollup.claims),
        "rows": size.documents,
        "bytes": size.bytes,
        "source_documents": source.documents,
        "source_bytes": source.bytes,
        "reads": run_sync(rows.reads(store, rollup)),
        "built_at": rollup.built_at,
        "audited_at": rollup.audit["at"] if rollup.audit else None,
        "audit_outcome": rollup.audit["outcome"] if rollup.audit else None,
    }


def _await_build(store: DatabaseStore, build_id: str, on_progress: OnProgress | None) -> Rollup:
    """If the wait is interrupted, a daemon or the same command takes the build up again."""
    rollup = _build(store, build_id)
    if _is_done(rollup):
        return rollup
    total = run_sync(size_of(store.database[rollup.collection])).documents
    healthy_at = time.monotonic()
    with Projector(store.database, None, store.config, only_job=build_id).running() as standby:
        while not _is_done(rollup := _build(store, build_id)):
            if standby.failure:
                raise standby.failure
            is_lasting = isinstance(standby.trouble, MissingPrivilege | UnsupportedServer)
            if standby.trouble and (is_lasting or not standby.health.is_alive):
                raise standby.trouble
            if not rollup.problem:
                healthy_at = time.monotonic()
            elif time.monotonic() - healthy_at > _PROBLEM_SECONDS:
                raise TruetallyError(f"The rollup cannot be built: {rollup.problem}")
            if on_progress:
                on_progress({"done": min(rollup.counted, total), "total": total})
            time.sleep(0.02)
    if on_progress:
        on_progress({"done": total, "total": total})
    run_sync(rows.remove_orphans(store))
    return rollup


def _is_done(rollup: Rollup) -> bool:
    return rollup.state is State.FRESH and rollup.built_at is not None


def _build(store: DatabaseStore, build_id: str) -> Rollup:
    rollup = run_sync(records.read_build(store, build_id))
    if rollup is None:
        raise RollupNotFound("The rollup was dropped or replaced before this build was complete.")
    return rollup


def _named(store: DatabaseStore, name: str) -> Rollup:
    for rollup in run_sync(records.read_rollups(store)):
        if rollup.name == name:
            return rollup
    raise _not_found(name)


def _remove(store: DatabaseStore, **selector: str) -> bool:
    deleted = run_sync(records.delete(store, None, **selector))
    run_sync(rows.remove_orphans(store))
    return bool(deleted)


def _not_found(name: object) -> RollupNotFound:
    return RollupNotFound(f"There is no rollup {str(name)[:80]!r}. See `truetally rollup list`.")
