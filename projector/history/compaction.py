"""Applies retention to one tenant's history. Readers in flight keep their own snapshot of it."""

from contextlib import suppress
from datetime import datetime

from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, Session
from truetally.store import checkpoint_pages, checkpoints, history, revisions
from truetally.store.history_retention import Mark, next_review, retained
from truetally.store.store import Store


def compact(store: Store, tenant: str, now: datetime, session: Session) -> int:
    """Returns how many checkpoints it replaced with tombstones."""
    manifests = {
        it["_id"]: it for it in run_sync(checkpoints.kept_manifests(store, session, tenant))
    }
    faults = {key: history.fault(manifest) for key, manifest in manifests.items()}
    marks = [
        Mark(key, history.observed_at(it), it.get("trigger") == "daily", faults[key] is None)
        for key, it in manifests.items()
        if faults[key] != "incompatible"
    ]
    kept = retained(marks, now, store.config.max_checkpoints)
    run_sync(revisions.schedule_compaction(store, session, tenant, next_review(kept, now)))
    dropped = [manifests.pop(mark.id) for mark in set(marks) - set(kept)]
    if dropped:
        run_sync(checkpoints.bury(store, session, tenant, dropped))
        # Nobody knows which pages a checkpoint of another format needs.
        if "incompatible" not in faults.values():
            _sweep_pages(store, tenant, list(manifests.values()), session)
    return len(dropped)


def _sweep_pages(store: Store, tenant: str, kept: list[Document], session: Session) -> None:
    used: set[str] = set()
    for manifest in kept:
        # A damaged manifest spares the pages that it can still name.
        with suppress(AttributeError, KeyError, TypeError):
            used.update(history.pages_in(manifest))
    run_sync(checkpoint_pages.delete_unused(store, session, tenant, used))
