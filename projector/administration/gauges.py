"""The gauges that need the database. Only the leader measures, and a scrape never waits for it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pymongo
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from truetally.mongo.driver import run_sync
from truetally.projector.administration import status
from truetally.projector.administration.fleet import count_lifecycles, tenant_statuses
from truetally.projector.administration.position import read_time
from truetally.projector.administration.server import read_oplog, storage_stats
from truetally.projector.health import Health
from truetally.store import ledger, schema, tenants
from truetally.store.bounds import BOUNDS, most_used, retention_seconds
from truetally.store.rollups import rows as rollup_rows
from truetally.store.rollups.records import State, read_rollups
from truetally.store.store import DatabaseStore, Store
from truetally.store.switches import read_switches

log = logging.getLogger("truetally.projector")

# name: (meaning, labels)
GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "oplog_headroom_seconds": ("Time until the oplog would lose a position that stood still", ()),
    "pending_entries": ("Ledger entries that the rows do not reflect yet", ()),
    "mode_epoch": ("Rises with each change of a switch, whichever process made it", ()),
    "projects": ("Enabled tenants", ("lifecycle",)),
    "open_operations": ("Unfinished operations, abandoned ones included", ()),
    "abandoned_operations": ("Unfinished operations whose worker or fence has expired", ()),
    "open_fences": ("Fences that stand", ()),
    "storage_bytes": ("Size on disk, with indexes", ("collection",)),
    "storage_documents": ("Documents stored", ("collection",)),
    "storage_retention_seconds": ("Age at which documents are removed", ("collection",)),
    "ceiling_limit": ("The configured ceiling", ("collection", "ceiling")),
    "ceiling_used": ("The most that any tenant or row uses of it", ("collection", "ceiling")),
}
# These concern no catalogue, and have no label for one.
ROLLUP_GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "rollups": ("Rollups", ("state",)),
    "rollup_rows": ("Rows that a rollup stores", ("rollup",)),
    "rollup_bytes": ("Size of a rollup's rows before compression", ("rollup",)),
    "rollup_differing_rows": ("Rows that a rollup's last audit found wrong", ("rollup",)),
}

_PAUSE_SECONDS = 15.0
# Sizes change slowly and take a command each, which hosted servers ration.
_SIZES_PAUSE_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 600.0
# A slow measurement waits this many times its duration, which bounds its share of the server.
_REST_FACTOR = 50
_TIMEOUT_SECONDS = 60.0


class Sample(NamedTuple):
    name: str
    value: float
    labels: tuple[str, ...] = ()


Measure = Callable[[Any], Iterable[Sample]]


def _oplog(store: DatabaseStore) -> Iterator[Sample]:
    position, oplog = read_time(store), read_oplog(store)
    if position and oplog:
        yield Sample("oplog_headroom_seconds", oplog.headroom(position))


def _pending(store: Store) -> Iterator[Sample]:
    yield Sample("pending_entries", run_sync(ledger.count_pending(store)))


def _switches(store: Store) -> Iterator[Sample]:
    yield Sample("mode_epoch", run_sync(read_switches(store)).mode_epoch)


def _tenants(store: Store) -> Iterator[Sample]:
    for lifecycle, count in count_lifecycles(tenant_statuses(store)).items():
        yield Sample("projects", count, (lifecycle,))


def _operations(store: Store) -> Iterator[Sample]:
    unfinished = status.unfinished_operations(store)
    yield Sample("open_operations", len(unfinished))
    yield Sample("abandoned_operations", sum(it["abandoned"] for it in unfinished))
    yield Sample("open_fences", run_sync(tenants.count_fences(store)))


def _storage(store: Store) -> Iterator[Sample]:
    for name in schema.INDEXES:
        if stats := storage_stats(store, store.prefix + name):
            yield Sample("storage_bytes", stats["disk"], (name,))
            yield Sample("storage_documents", stats["count"], (name,))
        if seconds := retention_seconds(name, store.config):
            yield Sample("storage_retention_seconds", seconds, (name,))


def _ceilings(store: Store) -> Iterator[Sample]:
    for name, bound in BOUNDS.items():
        for ceiling in bound.ceilings:
            labels = name, ceiling.setting
            yield Sample("ceiling_used", most_used(store, name, ceiling), labels)
            yield Sample("ceiling_limit", getattr(store.config, ceiling.setting), labels)


def _rollups(store: DatabaseStore) -> Iterator[Sample]:
    rollups = run_sync(read_rollups(store))
    for state in State:
        yield Sample("rollups", sum(it.state is state for it in rollups), (state.value,))
    for rollup in rollups:
        if rollup.audit:
            yield Sample("rollup_differing_rows", rollup.audit["differing_rows"], (rollup.name,))


def _rollup_sizes(store: DatabaseStore) -> Iterator[Sample]:
    for rollup in run_sync(read_rollups(store)):
        size = run_sync(rollup_rows.size(store, rollup))
        yield Sample("rollup_rows", size.documents, (rollup.name,))
        yield Sample("rollup_bytes", size.bytes, (rollup.name,))


_SIZES = (_storage, _ceilings, _rollup_sizes)
_OF_ROLLUPS = (_rollups, _rollup_sizes)
_MEASURES = (_oplog, _pending, _switches, _operations, _tenants, _rollups, *_SIZES)


class DatabaseGauges(Collector):
    """A gauge is absent on a standby, and while its last measurement failed."""

    def __init__(self, database: DatabaseStore, stores: Sequence[Store], health: Health) -> None:
        self._database = database
        self._stores = stores
        self._health = health
        self._samples: dict[Measure, list[Sample]] = {}
        self._due: dict[Measure, float] = {}

    def collect(self) -> Iterable[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        for samples in list(self._samples.values()) if self._health.is_leader else ():
            for name, value, labels in samples:
                meaning, label_names = GAUGES.get(name) or ROLLUP_GAUGES[name]
                label_names = ("catalogue", *label_names) if name in GAUGES else label_names
                family = GaugeMetricFamily(f"truetally_{name}", meaning, labels=label_names)
                families.setdefault(name, family).add_metric(labels, value)
        return families.values()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        stopping = threading.Event()

        def repeat() -> None:
            while not stopping.wait(0.5):
                self.measure_what_is_due()

        threading.Thread(target=repeat, name="truetally-gauges", daemon=True).start()
        try:
            yield
        finally:
            stopping.set()

    def measure_what_is_due(self) -> None:
        for measure in _MEASURES:
            started = time.monotonic()
            if not self._health.is_leader:
                self._samples, self._due = {}, {}
            elif started >= self._due.get(measure, 0):
                self._samples[measure] = self._take(measure)
                rest = min(_REST_FACTOR * (time.monotonic() - started), _LONGEST_PAUSE_SECONDS)
                pause = _SIZES_PAUSE_SECONDS if measure in _SIZES else _PAUSE_SECONDS
                self._due[measure] = time.monotonic() + max(pause, rest)

    def _take(self, measure: Measure) -> list[Sample]:
        try:
            with pymongo.timeout(_TIMEOUT_SECONDS):
                return list(self._samples_of(measure))
        except Exception as error:  # one failed gauge must not end the others
            details = {"gauge": measure.__name__.strip("_"), "error": str(error)[:300]}
            log.warning("cannot measure", extra=details)
            return []

    def _samples_of(self, measure: Measure) -> Iterator[Sample]:
        if measure in _OF_ROLLUPS:
            yield from measure(self._database)
            return
        subjects: dict[str, DatabaseStore] = {it.catalogue.name: it for it in self._stores}
        if measure is _oplog and not subjects:
            subjects[""] = self._database
        for name, store in subjects.items():
            yield from (it._replace(labels=(name, *it.labels)) for it in measure(store))
