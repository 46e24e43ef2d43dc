"""The gauges that need the database. Only the leader measures, and a scrape never waits for it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pymongo
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from truetally.mongo.driver import run_sync
from truetally.projector.administration import status
from truetally.projector.administration.bounds import BOUNDS, retention_seconds
from truetally.projector.administration.fleet import count_lifecycles, tenant_states
from truetally.projector.administration.position import read_time
from truetally.projector.administration.server import read_oplog, storage_stats
from truetally.projector.health import Health
from truetally.store import schema
from truetally.store.store import Store
from truetally.store.switches import read_switches

log = logging.getLogger("truetally.projector")

# name: (meaning, labels)
GAUGES = {
    "oplog_headroom_seconds": ("Time until the oplog would lose a position that stood still", ()),
    "pending_entries": ("Ledger entries that the rows do not reflect yet", ()),
    "mode_epoch": ("Rises with each change of a switch, whichever process made it", ()),
    "projects": ("Enabled projects", ("lifecycle",)),
    "open_operations": ("Unfinished operations, abandoned ones included", ()),
    "abandoned_operations": ("Unfinished operations whose worker or fence has expired", ()),
    "open_fences": ("Fences that stand", ()),
    "storage_bytes": ("Size on disk, with indexes", ("collection",)),
    "storage_documents": ("Documents stored", ("collection",)),
    "storage_retention_seconds": ("Age at which documents are removed", ("collection",)),
    "ceiling_limit": ("The configured ceiling", ("collection", "ceiling")),
    "ceiling_used": ("The most that any project or row uses of it", ("collection", "ceiling")),
}

_PAUSE_SECONDS = 15.0
_LONGEST_PAUSE_SECONDS = 600.0
# A slow measurement waits this many times its duration, which bounds its share of the server.
_REST_FACTOR = 50
_TIMEOUT_SECONDS = 60.0


class Sample(NamedTuple):
    name: str
    value: float
    labels: tuple[str, ...] = ()


Measure = Callable[[Store], Iterable[Sample]]


def _oplog(store: Store) -> Iterator[Sample]:
    position, oplog = read_time(store), read_oplog(store)
    if position and oplog:
        yield Sample("oplog_headroom_seconds", oplog.headroom(position))


def _pending(store: Store) -> Iterator[Sample]:
    yield Sample("pending_entries", store.ledger.count_documents(status.PENDING))


def _switches(store: Store) -> Iterator[Sample]:
    yield Sample("mode_epoch", run_sync(read_switches(store)).mode_epoch)


def _projects(store: Store) -> Iterator[Sample]:
    for lifecycle, count in count_lifecycles(tenant_states(store)).items():
        yield Sample("projects", count, (lifecycle,))


def _operations(store: Store) -> Iterator[Sample]:
    unfinished = status.unfinished_operations(store)
    yield Sample("open_operations", len(unfinished))
    yield Sample("abandoned_operations", sum(it["abandoned"] for it in unfinished))
    fenced = store.tenants.find({"fences.0": {"$exists": True}}, {"fences": 1})
    yield Sample("open_fences", sum(len(it["fences"]) for it in fenced))


def _storage(store: Store) -> Iterator[Sample]:
    for name in schema.INDEXES:
        if stats := storage_stats(store, store.prefix + name):
            yield Sample("storage_bytes", stats["disk"], (name,))
            yield Sample("storage_documents", stats["count"], (name,))
        if seconds := retention_seconds(name, store.config):
            yield Sample("storage_retention_seconds", seconds, (name,))


def _ceilings(store: Store) -> Iterator[Sample]:
    largest = {"$group": {"_id": None, "size": {"$max": "$size"}}}
    for name, bound in BOUNDS.items():
        for setting, sizes in bound.ceilings:
            used = next(store.own(name).aggregate([*sizes, largest]), {"size": 0})
            yield Sample("ceiling_used", used["size"], (name, setting))
            yield Sample("ceiling_limit", getattr(store.config, setting), (name, setting))


def _labelled(store: Store, measure: Measure) -> Iterator[Sample]:
    return (it._replace(labels=(store.catalogue.name, *it.labels)) for it in measure(store))


_MEASURES = (_oplog, _pending, _switches, _operations, _storage, _projects, _ceilings)


class DatabaseGauges(Collector):
    """A gauge is absent on a standby, and while its last measurement failed."""

    def __init__(self, stores: Sequence[Store], health: Health) -> None:
        self._stores = stores
        self._health = health
        self._samples: dict[Measure, list[Sample]] = {}
        self._due: dict[Measure, float] = {}

    def collect(self) -> Iterable[Metric]:
        families: dict[str, GaugeMetricFamily] = {}
        for samples in list(self._samples.values()) if self._health.is_leader else ():
            for name, value, labels in samples:
                meaning, label_names = GAUGES[name]
                family = GaugeMetricFamily(
                    f"truetally_{name}", meaning, labels=("catalogue", *label_names)
                )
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
                self._due[measure] = time.monotonic() + max(_PAUSE_SECONDS, rest)

    def _take(self, measure: Measure) -> list[Sample]:
        try:
            with pymongo.timeout(_TIMEOUT_SECONDS):
                return [sample for store in self._stores for sample in _labelled(store, measure)]
        except Exception as error:  # one failed gauge must not end the others
            details = {"gauge": measure.__name__.strip("_"), "error": str(error)[:300]}
            log.warning("cannot measure", extra=details)
            return []
