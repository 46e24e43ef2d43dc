"""What a tenant's stored rows lack: the changes between their position and a read's time."""

from typing import Any, NamedTuple, Protocol

from truetally.core.classifier import UNCLASSIFIED_ROW, Classifier
from truetally.core.deltas import Rows
from truetally.core.keys import add_buckets, encode_partition
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.reader.update_log import LoggedRange
from truetally.store.activity import Activity, break_in, read_activity
from truetally.store.controls import Controls
from truetally.store.identity import same_identity
from truetally.store.ledger import pending_entries
from truetally.store.store import Store


class Tail(Protocol):
    async def rows(self, controls: Controls, position: ClusterTime) -> Rows:
        """What the visible rows lack. Raises Unprovable if that cannot be known."""

    async def unclassified_ids(self, controls: Controls, position: ClusterTime) -> list[Any]:
        """Of the documents that have become unclassified since the position, as far as known."""


class StreamTail:
    """From the reader's own cursor, which sees every writer. It serves one request."""

    __slots__ = ("_classifier", "_known", "_logged", "_store")

    def __init__(self, store: Store, classifier: Classifier, logged: LoggedRange) -> None:
        self._store = store
        self._classifier = classifier
        self._logged = logged
        self._known: Activity | Unprovable | None = None

    @property
    def cursor_id(self) -> object:
        return self._logged.buffered.cursor_id

    async def rows(self, controls: Controls, position: ClusterTime) -> Rows:
        update = (await self.activity(controls, position)).updates.get(controls.tenant)
        return update.rows(controls.hidden) if update else {}

    async def unclassified_ids(self, controls: Controls, position: ClusterTime) -> list[Any]:
        update = (await self.activity(controls, position)).updates.get(controls.tenant)
        return (update and update.unclassified_ids) or []

    async def activity(self, controls: Controls, position: ClusterTime) -> Activity:
        """A request's snapshot has one position, so the first result stands."""
        if self._known is None:
            try:
                self._known = await self._read(controls, position)
            except Unprovable as unprovable:
                self._known = unprovable
        if isinstance(self._known, Unprovable):
            raise self._known
        return self._known

    async def _read(self, controls: Controls, position: ClusterTime) -> Activity:
        buffered = self._logged.buffered
        if not same_identity(controls.build.identity, self._logged.identity):
            raise Unprovable(FallbackReason.SOURCE_CHANGED)
        span = buffered.span(position)
        if break_in(self._store, span):
            raise Unprovable(FallbackReason.SOURCE_CHANGED)
        with buffered.in_time():
            activity = await read_activity(self._store, self._classifier, span, controls.tenant)
        if activity.deltas.uncounted:
            raise Unprovable(FallbackReason.INCOMPATIBLE)
        return activity


class LedgerTail(NamedTuple):
    """From the pending ledger entries, for operators who declare that every writer leaves them."""

    store: Store
    at: ClusterTime

    async def rows(self, controls: Controls, position: ClusterTime) -> Rows:
        entries = await pending_entries(self.store, controls.tenant, self.at)
        if len(entries) > self.store.config.max_pending_entries:
            raise Unprovable(FallbackReason.PENDING_WRITES)
        rows: Rows = {}
        for entry in entries:
            if "partition" in entry and encode_partition(entry["partition"]) in controls.hidden:
                continue
            if entry["moves"] is None or entry["catalogue_version"] != self.store.catalogue.version:
                raise Unprovable(FallbackReason.PENDING_WRITES)
            for tenant, partition, family, row, buckets in entry["moves"]:
                if tenant == controls.tenant and partition not in controls.hidden:
                    add_buckets(rows.setdefault((family, row), {}), buckets)
        return rows

    async def unclassified_ids(self, controls: Controls, position: ClusterTime) -> list[Any]:
        entries = await pending_entries(self.store, controls.tenant, self.at)
        return [
            entry["document_id"]
            for entry in entries
            if "document_id" in entry
            and any(row == UNCLASSIFIED_ROW for *_, row, _ in entry["moves"] or ())
        ]
