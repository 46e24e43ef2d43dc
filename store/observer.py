"""Takes current observations, and reuses a tenant's snapshot while the cursor proves it true."""

import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache
from pymongo.errors import PyMongoError, ServerSelectionTimeoutError

from truetally.core.classifier import Classifier
from truetally.core.deltas import Change
from truetally.core.errors import (
    InvalidSettings,
    StatisticsBundleSnapshotUnavailable,
    StatisticsUnavailable,
)
from truetally.core.lifecycle import FallbackReason
from truetally.core.times import ClusterTime
from truetally.mongo.failures import explain, is_lasting
from truetally.store import clock
from truetally.store.controls import read_controls
from truetally.store.cursor import transaction_of
from truetally.store.feed import Feed, Moment, Unprovable
from truetally.store.observation import Observation
from truetally.store.rounds import Rounds
from truetally.store.schema import require_format
from truetally.store.snapshot import LedgerTail, Snapshot, StreamTail, Tail, new_snapshot
from truetally.store.store import Store
from truetally.store.stream_order import corrections

T = TypeVar("T")

# Parsed settings take several times the room of their BSON.
_SETTINGS_FACTOR = 8
_SNAPSHOT_BYTES = 6_000


class Observer:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.feed = Feed(store)
        self._classifier = Classifier(store.catalogue)
        self._snapshots: LRUCache[str, Snapshot] = LRUCache(store.config.max_cache_bytes, _size)
        self._cache_lock = threading.Lock()
        self._live_places = store.driver.gate(store.config.max_live_calculations)
        self._live: WeakValueDictionary[Hashable, Rounds[Observation]] = WeakValueDictionary()
        self._is_checked = self._has_read = False

    async def close(self) -> None:
        await self.feed.close()

    async def observe(self, tenant: str) -> Observation:
        """The tenant at a time that includes every write acknowledged before this call."""
        if self.store.config.writers == "declared":
            return await self._read_now(tenant, None)
        try:
            moment = await self.feed.catch_up()
        except Unprovable as unprovable:
            return await self._read_now(tenant, unprovable.reason)
        return await self.observe_at(tenant, moment)

    async def observe_at(self, tenant: str, moment: Moment) -> Observation:
        if moment.horizon and (amended := await self._amended(tenant, moment)):
            return amended
        snapshot = self._reuse(tenant, moment)
        if snapshot is None:
            controls = await read_controls(self.store, tenant, moment.at)
            snapshot = new_snapshot(controls, moment.at, moment, self._classifier)
            self.keep(snapshot)
        return Observation(self.store, snapshot, moment.at, StreamTail(moment, self._classifier))

    async def observe_live(self, tenant: str, closures: frozenset[frozenset[str]]) -> Observation:
        """A new observation with its counting done, shared by the requests that wait for it."""

        async def count() -> Observation:
            async with self._live_places:
                observation = await self._read_now(tenant, FallbackReason.REQUESTED)
                await observation.count(closures)
                return observation

        rounds = self._live.setdefault((tenant, closures), Rounds(self.store.driver))
        return await rounds.join(count)

    def keep(self, snapshot: Snapshot) -> None:
        """Caches the snapshot, or weighs it again after it has grown."""
        tenant = snapshot.controls.tenant
        if snapshot.stream is None:
            return
        with self._cache_lock:
            kept = self._snapshots.get(tenant)
            if _size(snapshot) > self._snapshots.maxsize:
                self._snapshots.pop(tenant, None)
            elif kept is None or kept.since <= snapshot.since or kept.stream is not snapshot.stream:
                self._snapshots[tenant] = snapshot

    async def retrying(self, read: Callable[[], Awaitable[T]]) -> T:
        """An election or an index build can end a snapshot. The whole read then starts again."""
        deadline, pause = None, 0.005
        while True:
            try:
                result = await read()
                self._has_read = True
                return result
            except PyMongoError as error:
                if is_lasting(error):
                    raise explain(error) from error
                deadline = deadline or time.monotonic() + self.store.config.read_retry_seconds
                # The driver has waited already, and a server that never answered is misnamed.
                is_hopeless = isinstance(error, ServerSelectionTimeoutError) and not self._has_read
                if is_hopeless or time.monotonic() > deadline:
                    raise StatisticsBundleSnapshotUnavailable(
                        f"No snapshot could be read. {explain(error)}"
                    ) from error
            await self.store.driver.sleep(pause)
            pause = min(2 * pause, 0.5)

    async def _read_now(self, tenant: str, reason: FallbackReason | None) -> Observation:
        if not self._is_checked:
            await require_format(self.store)
            self._is_checked = True
        at = await clock.now(self.store)
        return await self._read(tenant, at, reason or LedgerTail(self.store, at))

    async def _read(self, tenant: str, at: ClusterTime, tail: Tail | FallbackReason) -> Observation:
        """An observation that is not kept for reuse."""
        controls = await read_controls(self.store, tenant, at)
        return Observation(self.store, new_snapshot(controls, at, None, self._classifier), at, tail)

    async def _amended(self, tenant: str, moment: Moment) -> Observation | None:
        """None unless the snapshot holds a transaction that reaches the stream only later."""
        try:
            late = moment.late_events(tenant)
        except Unprovable as unprovable:
            return await self._read(tenant, moment.at, unprovable.reason)
        changes = [event for event in late if isinstance(event, Change)]
        if any(change.after is None and transaction_of(change) for change in changes):
            return await self._read(tenant, moment.at, FallbackReason.PENDING_WRITES)
        lacking = await corrections(self.store, tenant, moment.at, changes)
        if lacking or any(not isinstance(it, Change) and it.kind == "tenant" for it in late):
            tail = StreamTail(moment, self._classifier, lacking)
            return await self._read(tenant, moment.at, tail)
        return None

    def _reuse(self, tenant: str, moment: Moment) -> Snapshot | None:
        with self._cache_lock:
            kept = self._snapshots.get(tenant)
        if kept is None or kept.since > moment.at or kept.stream is not moment.identity:
            return None
        checked = kept.checked
        if checked < moment.start or moment.controls_changed > kept.since:
            return None
        snapshot: Snapshot | None = kept
        if events := moment.events(tenant, checked):
            try:
                snapshot = kept.advanced(events, self._classifier)
            except (InvalidSettings, StatisticsUnavailable):
                return None
        if snapshot is not None:
            snapshot.checked = max(snapshot.checked, moment.at)
            if snapshot is not kept:
                self.keep(snapshot)
        return snapshot


def _size(snapshot: Snapshot) -> int:
    settings = _SETTINGS_FACTOR * snapshot.controls.settings_bytes
    return _SNAPSHOT_BYTES + settings + snapshot.row_bytes + snapshot.answer_bytes
