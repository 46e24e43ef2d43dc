"""What a span of events means for a catalogue's tenants. The fold and the reader both ask here."""

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from truetally.core.classifier import Classifier
from truetally.core.deltas import Deltas, Rows
from truetally.core.keys import Buckets, add_buckets
from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.changes import Span
from truetally.mongo.watches import Watch
from truetally.source.changes import count_changes, last_unplaced, source_watch
from truetally.store.store import Store

_FOLDED = "updateDescription.updatedFields.projection"


@dataclass(slots=True)
class TenantUpdate:
    """One tenant's part of a span that ends at `at`. A time is 0 where nothing happened."""

    at: ClusterTime
    # (partition, family, row, delta)
    cells: list[tuple[str | None, str, str, Buckets]] = field(default_factory=list)
    moved_at: dict[tuple[str | None, str], ClusterTime] = field(default_factory=dict)
    # The last change of its settings or of its control document.
    controls_changed_at: ClusterTime = 0
    folded_at: ClusterTime = 0
    # The changed documents that are unclassified now. None if none is, or was before.
    unclassified_ids: list[Any] | None = None

    def rows(self, hidden: Container[str | None]) -> Rows:
        rows: Rows = {}
        for partition, family, row, buckets in self.cells:
            if partition not in hidden:
                add_buckets(rows.setdefault((family, row), {}), buckets)
        return rows

    def changed_at(self, hidden: Container[str | None] = ()) -> dict[str, ClusterTime]:
        """The last change to each family that had one."""
        times: dict[str, ClusterTime] = {}
        for (partition, family), time in self.moved_at.items():
            if partition not in hidden:
                times[family] = max(time, times.get(family, 0))
        return times


@dataclass(slots=True)
class Activity:
    """`fleet_changed_at` is the last change that may concern any tenant, or 0."""

    deltas: Deltas
    updates: dict[str, TenantUpdate]
    fleet_changed_at: ClusterTime


def catalogue_watches(store: Store, *, folding: bool) -> list[Watch]:
    def signals(name: str, *operations: str, **condition: object) -> Watch:
        watch = Watch(name, condition=tuple(condition.items()), is_counted=False)
        return watch._replace(operations=operations) if operations else watch

    fleet: dict[str, object] = {"documentKey._id": {"$in": ["switches", "build"]}}
    watches = [
        source_watch(store.catalogue),
        *(signals(it.name) for it in (store.tenants, store.settings) if it is not None),
        signals(store.control.name, **fleet),
        # Rows are only ever inserted in transactions, so this is a restore from a backup.
        signals(store.rows.name, "insert", txnNumber={"$exists": False}),
    ]
    revisions = Watch(store.revisions.name, operations=(), is_counted=False)
    if folding:
        return [
            *watches,
            revisions,
            *(signals(it.name, "insert") for it in (store.ledger, store.jobs)),
        ]
    folds = revisions._replace(paths=frozenset(["projection"]), operations=("update",))
    return [*watches, folds._replace(carries=(_FOLDED,))]


def break_in(store: Store, span: Span) -> str | None:
    """Why no count from before the span can be carried across it."""
    guarded = (
        store.source,
        store.settings,
        store.tenants,
        store.control,
        store.rows,
        store.revisions,
    )
    if span.replaces(*(it.name for it in guarded if it is not None)):
        return "source-changed"
    return "rows-restored" if span.touches(store.rows.name) else None


async def read_activity(
    store: Store, classifier: Classifier, span: Span, tenant: str | None = None
) -> Activity:
    """With a `tenant`, only that one's update is right."""
    deltas = await count_changes(store.source, store.catalogue, classifier, span, tenant)
    updates: defaultdict[str, TenantUpdate] = defaultdict(lambda: TenantUpdate(span.through))
    for owner, partition, family, row, buckets in deltas.cells():
        updates[owner].cells.append((partition, family, row, buckets))
    for (owner, partition, family), time in deltas.moved_at.items():
        updates[owner].moved_at[partition, family] = time
    for owner, changes in deltas.unclassified.items():
        updates[owner].unclassified_ids = changes.ids
    fleet_changed_at = max(last_unplaced(store.catalogue, span), _add_signals(store, span, updates))
    for owner in deltas.uncounted:
        # So that nothing cached is carried past the span.
        updates[owner].controls_changed_at = span.through
    return Activity(deltas, dict(updates), fleet_changed_at)


def _add_signals(store: Store, span: Span, updates: defaultdict[str, TenantUpdate]) -> ClusterTime:
    """Returns the time of the last change to a switch or to the build."""
    control, tenants, revisions = store.control.name, store.tenants.name, store.revisions.name
    settings, fleet_changed_at = store.settings.name if store.settings is not None else None, 0
    for event in span.events:
        if event.collection == control:
            fleet_changed_at = span.time_of(event)
        elif (
            event.collection == revisions
            and event.carried
            and isinstance(event.id, str)
            and event.time <= span.through
        ):
            updates[event.id].folded_at = from_timestamp(event.carried.get(_FOLDED))
        elif event.collection in (tenants, settings):
            is_ours = event.collection == tenants
            if isinstance(
                name := event.id if is_ours else store.catalogue.tenant.of(event.id), str
            ):
                updates[name].controls_changed_at = span.time_of(event)
    return fleet_changed_at
