"""Folds one span into a catalogue's rows. It counts first, so that the transaction only writes."""

from collections.abc import Collection, Mapping

from truetally.core.classifier import Classifier
from truetally.core.deltas import RowId
from truetally.core.keys import Buckets
from truetally.core.lifecycle import FOLDED, Lifecycle
from truetally.mongo.changes import Span
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Session
from truetally.projector.projection import StartOver, TooManyRows, max_rows_for
from truetally.source.changes import count_changes
from truetally.store import control, ledger, tenants
from truetally.store.activity import read_activity
from truetally.store.recounts import read_recount
from truetally.store.revisions import Revisions, raise_revisions
from truetally.store.rows import add_to_rows, staged, unstaged
from truetally.store.samples import add_samples
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import OVER_CAPACITY, TenantState
from truetally.store.unclassified import note_leads

_TOO_LARGE = "transaction-too-large"
_BACKLOG_FACTOR = 10


class Fold:
    def __init__(self, store: Store, classifier: Classifier, span: Span) -> None:
        self._store = store
        self._span = span
        self._entries = self._folded_entries()
        self._activity = run_sync(read_activity(store, classifier, span))
        self._tenants = self._activity.updates.keys()
        self._rows = self._activity.deltas.stored()
        if self._tenants:
            self._rows |= self._staged_rows(classifier)

    def write(self, session: Session) -> None:
        store = self._store
        if self._is_unwieldy():
            raise TooManyRows
        self._write_common(session)
        if not self._tenants:
            return
        states = self._states(session)
        rows = {row: it for row, it in self._rows.items() if _is_folded(states, *row[:2])}
        if len(rows) > max_rows_for(self._span, store.config.max_fold_rows, _BACKLOG_FACTOR):
            raise TooManyRows
        applied = run_sync(add_to_rows(store, session, rows))
        for tenant, family in applied.damaged:
            # A reconcile under way mends damaged rows itself.
            if states[tenant].families[unstaged(family)].lifecycle is Lifecycle.FRESH:
                self._invalidate(session, [tenant], "damaged", [unstaged(family)])
        if uncounted := self._activity.deltas.uncounted:
            self._invalidate(session, uncounted, "stages-failed", None)
        for tenant, family in applied.oversized:
            self._invalidate(session, [tenant], OVER_CAPACITY, [unstaged(family)])
        self._write_examples(session, {row.tenant for row in rows}, states)
        self._write_revisions(session, {row.tenant for row in rows})

    def give_up(self, session: Session) -> None:
        """Makes the span's tenants Stale, to be recounted."""
        if self._is_unwieldy():
            raise StartOver(_TOO_LARGE)
        self._write_common(session)
        self._states(session)
        self._invalidate(session, self._tenants, _TOO_LARGE, None)

    def _is_unwieldy(self) -> bool:
        return max(len(self._entries), len(self._tenants)) > self._store.config.max_fold_rows

    def _folded_entries(self) -> list[object]:
        """Those whose writes the later snapshot holds. On shards their events cannot tell."""
        span, store = self._span, self._store
        ids = span.ids(store.ledger.name)
        return (
            run_sync(ledger.visible_at(store, ids, span.through)) if span.has_late_events else ids
        )

    def _staged_rows(self, classifier: Classifier) -> dict[RowId, Buckets]:
        """A recount in ranges needs the changes to the documents that it has counted."""
        store, recount = self._store, run_sync(read_recount(self._store))
        if recount is None or recount.counted is None or recount.tenant not in self._tenants:
            return {}
        source, catalogue, tenant = store.source, store.catalogue, recount.tenant
        deltas = run_sync(
            count_changes(source, catalogue, classifier, self._span, tenant, recount.counted)
        )
        return {
            row._replace(family=staged(row.family)): buckets
            for row, buckets in deltas.stored().items()
            if row.tenant == tenant and row.family in recount.versions
        }

    def _write_common(self, session: Session) -> None:
        run_sync(ledger.settle(self._store, session, self._entries, self._span.through))
        if changed_at := self._activity.fleet_changed_at:
            run_sync(control.note_fleet_change(self._store, session, changed_at))

    def _states(self, session: Session) -> dict[str, TenantState]:
        store = self._store
        states = run_sync(tenants.read_states(store, self._tenants, session))
        # Under the wildcard, a tenant's first write puts it in line for a backfill.
        unknown = self._tenants - states.keys()
        if unknown and run_sync(read_switches(store, session)).is_on("all-projects"):
            run_sync(tenants.register(store, session, unknown))
        # One whose control document is damaged misses this fold, so it starts from Missing.
        if damaged := [name for name, state in states.items() if state is None]:
            run_sync(tenants.forget_families(store, session, damaged))
        return {name: state for name, state in states.items() if state}

    def _invalidate(
        self, session: Session, names: Collection[str], cause: str, families: list[str] | None
    ) -> None:
        run_sync(tenants.invalidate_tenants(self._store, session, names, cause, families))

    def _write_examples(
        self, session: Session, with_rows: set[str], states: Mapping[str, TenantState]
    ) -> None:
        store, deltas = self._store, self._activity.deltas
        run_sync(
            add_samples(store, session, [it for it in deltas.examples if it.tenant in with_rows])
        )
        for tenant, changes in deltas.unclassified.items():
            if any(_is_folded(states, tenant, name) for name in store.catalogue.definitions):
                run_sync(note_leads(store, session, tenant, changes.ids, changes.corrected))

    def _write_revisions(self, session: Session, with_rows: set[str]) -> None:
        later = {
            tenant: Revisions(
                update.changed_at(),
                update.controls_changed_at,
                self._span.through if tenant in with_rows else 0,
            )
            for tenant, update in self._activity.updates.items()
        }
        run_sync(raise_revisions(self._store, session, later))


def _is_folded(states: Mapping[str, TenantState], tenant: str, family: str) -> bool:
    return tenant in states and states[tenant].families[unstaged(family)].lifecycle in FOLDED
