"""Runs stored jobs. One left running by a dead leader is simply run again."""

import time
from collections import Counter
from collections.abc import Callable

from truetally.core.errors import LeaseLost, TruetallyError
from truetally.projector.leader import Leader
from truetally.projector.reconcile import reconcile
from truetally.store import jobs
from truetally.store.driver import wait
from truetally.store.store import SIMPLE, Document, Store

# A handler returns the job's result, or None after a slice of a job that has more to do.
Handler = Callable[[Leader, Document], Document | None]

_TRIES = 3
_SLICE_SECONDS = 2.0


def run_jobs(leader: Leader, only: str | None = None) -> None:
    selector = {**jobs.UNFINISHED, **({"_id": only} if only else {})}
    for job in leader.store.jobs.find(selector, sort=[("created_at", 1)]).to_list():
        if not wait(jobs.update_job(leader.store, job["_id"], state="running")):
            continue
        try:
            result = HANDLERS[job["kind"]](leader, job)
        except LeaseLost:
            raise
        except TruetallyError as error:
            wait(jobs.update_job(leader.store, job["_id"], state="failed", error=error.to_dict()))
            continue
        if result is not None:
            # Whoever sees the job done then finds the rows at or past their floors.
            leader.fold_to_now(_SLICE_SECONDS)
            wait(jobs.update_job(leader.store, job["_id"], state="done", result=result))


def _reconcile(leader: Leader, job: Document) -> Document | None:
    if job["tenant"] is None:
        return _backfill_fleet(leader, job)
    return {"families": _settled(leader, job["tenant"], job["kind"])}


def _settled(leader: Leader, tenant: str, kind: str) -> dict[str, Document]:
    leader.await_stream()
    for _ in range(_TRIES):
        reports = reconcile(leader, tenant, kind)  # type: ignore[arg-type]
        found = [(report["result"], report.get("reason")) for report in reports.values()]
        if ("Inconclusive", "Superseded") not in found or ("Mismatch", None) in found:
            break
        leader.fold_to_now()
    return reports


def _backfill_fleet(leader: Leader, job: Document) -> Document | None:
    store = leader.store
    progress = job.get("progress") or {"done": 0, "after": None, "results": {}}
    if job["_id"] not in leader.fleets:
        leader.fleets = {job["_id"]: all_tenants(store)}
    everyone = leader.fleets[job["_id"]]
    remaining = [it for it in everyone if progress["after"] is None or it > progress["after"]]
    results, deadline = Counter(progress["results"]), time.monotonic() + _SLICE_SECONDS
    for tenant in remaining:
        started = time.monotonic()
        if started > deadline:
            return None
        outcomes = {report["result"] for report in _settled(leader, tenant, job["kind"]).values()}
        outcome = next(
            it for it in ("Mismatch", "Inconclusive", "Rebuilt", *outcomes) if it in outcomes
        )
        results[outcome] += 1
        progress = {
            "done": results.total(),
            "total": len(everyone),
            "after": tenant,
            "results": results,
        }
        if not wait(jobs.update_job(store, job["_id"], progress=progress)):
            return None
        if outcome != "AlreadyCurrent":
            time.sleep(max(0.0, started + 1 / store.config.backfills_per_second - time.monotonic()))
    return {"projects": dict(results)}


def all_tenants(store: Store) -> list[str]:
    tenant = store.catalogue.tenant
    collection, path = (
        (store.source, tenant.path) if store.settings is None else (store.settings, "_id")
    )
    groups = collection.aggregate([{"$group": {"_id": f"${path}"}}], collation=SIMPLE)
    return sorted({name for group in groups if (name := tenant.of(group["_id"])) is not None})


HANDLERS: dict[str, Handler] = {"backfill": _reconcile, "rebuild": _reconcile, "audit": _reconcile}
