"""Folds events into rows. Rows, position and resume token commit in one transaction."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo import UpdateOne

from truetally.core.classifier import Classifier
from truetally.core.deltas import Change, Deltas, RowId
from truetally.core.keys import Buckets
from truetally.core.lifecycle import FOLDED, Lifecycle
from truetally.core.times import NEVER, ClusterTime, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, Session
from truetally.store import ledger
from truetally.store.cursor import Event, Signal
from truetally.store.rows import Applied, add_to_rows
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import OVER_CAPACITY, TenantState, invalidate, read_build


class Batch(NamedTuple):
    """Every event in (after, through]."""

    after: ClusterTime
    through: ClusterTime
    token: Document | None
    events: Sequence[Event]

    def changes(self) -> list[Change]:
        return [event for event in self.events if isinstance(event, Change)]

    def signals(self) -> list[Signal]:
        return [event for event in self.events if isinstance(event, Signal)]

    def halves(self) -> "tuple[Batch, Batch] | None":
        """None where all events share one cluster time, which a position never splits."""
        times = sorted({event.time for event in self.events})
        if len(times) < 2:
            return None
        cut = times[(len(times) - 1) // 2]
        return (
            Batch(self.after, cut, None, [it for it in self.events if it.time <= cut]),
            Batch(cut, self.through, self.token, [it for it in self.events if it.time > cut]),
        )


class PositionMoved(Exception):
    """The stored position is not where this batch starts."""


class TooManyRows(Exception):
    """The batch writes more documents than one transaction should."""


def fold(
    store: Store, session: Session, classifier: Classifier, batch: Batch, give_up: bool = False
) -> bool:
    """Returns whether some tenant now needs a repair.

    With `give_up`, the batch's tenants are made Stale instead, to be recounted. If even that
    raises TooManyRows, only a restart of the stream gets past the batch.
    """
    changes, signals = batch.changes(), batch.signals()
    entries = [signal.value for signal in signals if signal.kind == "entry"]
    touched = {image.tenant for change in changes for image in change[1:3] if image}
    touched.update(signal.tenant for signal in signals if signal.kind == "tenant")
    if max(len(entries), len(touched)) > store.config.max_fold_rows:
        raise TooManyRows
    _move_position(store, session, batch, signals)
    run_sync(ledger.settle(store, session, entries, batch.through))
    needs_repair = any(signal.kind in ("tenant", "fleet") for signal in signals)
    if not touched:
        return needs_repair
    if give_up:
        run_sync(
            invalidate(store, session, {"_id": {"$in": list(touched)}}, "transaction-too-large")
        )
        return True
    fold_rows(store, session, classifier, batch, touched)
    return needs_repair


def fold_rows(
    store: Store, session: Session, classifier: Classifier, batch: Batch, tenants: set[str]
) -> dict[str, TenantState]:
    """Adds the batch to these tenants' rows, and returns the states that it went by."""
    documents = store.tenants.find({"_id": {"$in": list(tenants)}}, session=session).to_list()
    _register(store, session, tenants - {it["_id"] for it in documents})
    states = _readable_states(store, session, documents)
    moves = _moves(classifier, batch.changes(), states)
    rows = moves.stored()
    if len(rows) > store.config.max_fold_rows:
        raise TooManyRows
    applied = run_sync(add_to_rows(store, session, rows))
    distrust(store, session, _while_fresh(applied, states))
    _note_revisions(store, session, batch, moves, rows)
    return states


def _readable_states(
    store: Store, session: Session, documents: list[Document]
) -> dict[str, TenantState]:
    """A tenant whose control document is damaged misses this fold, so it starts from Missing."""
    build, states = run_sync(read_build(store, session)), {}
    for document in documents:
        try:
            states[document["_id"]] = TenantState.parse(store, build, document)
        except (AttributeError, KeyError, TypeError, ValueError):
            forget = {"$unset": {"families": ""}}
            store.tenants.update_one({"_id": document["_id"]}, forget, session=session)
    return states


def distrust(store: Store, session: Session, applied: Applied) -> None:
    for pairs, cause in ((applied.damaged, "damaged"), (applied.oversized, OVER_CAPACITY)):
        for tenant, family in pairs:
            run_sync(invalidate(store, session, {"_id": tenant}, cause, [family]))


def _while_fresh(applied: Applied, states: dict[str, TenantState]) -> Applied:
    """A reconcile under way mends damaged rows itself."""
    damaged = {
        (tenant, family)
        for tenant, family in applied.damaged
        if states[tenant].families[family].lifecycle is Lifecycle.FRESH
    }
    return applied._replace(damaged=damaged)


def _move_position(store: Store, session: Session, batch: Batch, signals: list[Signal]) -> None:
    moved = {
        "time": to_timestamp(batch.through),
        "token": batch.token,
        "saved_at": datetime.now(UTC),
    }
    if fleet := [signal.time for signal in signals if signal.kind == "fleet"]:
        moved["controls_changed"] = to_timestamp(fleet[-1])
    start = {"_id": "position", "time": to_timestamp(batch.after)}
    if not store.control.update_one(start, {"$set": moved}, session=session).matched_count:
        raise PositionMoved


def _register(store: Store, session: Session, tenants: set[str]) -> None:
    """Under the wildcard, a tenant's first write puts it in line for a backfill."""
    if tenants and run_sync(read_switches(store, session)).is_on("all-projects"):
        writes = [
            UpdateOne({"_id": it}, {"$set": {"allowed": None}}, upsert=True) for it in tenants
        ]
        store.tenants.bulk_write(writes, session=session)


def _moves(classifier: Classifier, changes: list[Change], states: dict[str, TenantState]) -> Deltas:
    floors = {
        tenant: [
            family.floor if family.lifecycle in FOLDED else NEVER
            for family in map(state.families.__getitem__, classifier.names)
        ]
        for tenant, state in states.items()
    }
    lowest = {tenant: min(floor, default=NEVER) for tenant, floor in floors.items()}
    unfolded = [NEVER] * len(classifier.names)
    relevant = (
        change
        for change in changes
        if (change.after and change.time > lowest.get(change.after.tenant, NEVER))
        or (change.before and change.time > lowest.get(change.before.tenant, NEVER))
    )
    return Deltas(classifier).record(relevant, lambda tenant: floors.get(tenant, unfolded))


def _note_revisions(
    store: Store,
    session: Session,
    batch: Batch,
    moves: Deltas,
    rows: dict[RowId, Buckets],
) -> None:
    times: defaultdict[str, dict[str, ClusterTime]] = defaultdict(dict)
    for (tenant, family), time in moves.moved_at.items():
        times[tenant][f"changed.{family}"] = time
    for tenant in {row.tenant for row in rows}:
        times[tenant]["projection"] = batch.through
    for signal in batch.signals():
        if signal.kind == "tenant":
            times[signal.tenant]["controls_changed"] = signal.time
    writes = [
        UpdateOne(
            {"_id": tenant}, {"$max": {name: to_timestamp(it) for name, it in fields.items()}}
        )
        for tenant, fields in times.items()
    ]
    if writes:
        store.revisions.bulk_write(writes, ordered=False, session=session)
