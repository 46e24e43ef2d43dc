"""Takes a catalogue's tenant snapshots: current ones from the cache, live ones shared."""

import logging
import random
import time
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakValueDictionary

from truetally.core.classifier import Classifier
from truetally.core.errors import TruetallyError
from truetally.core.lifecycle import FallbackReason, Lifecycle, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Background, Gate, finish
from truetally.reader.cache import CachedTenant, TenantCache, load_rows
from truetally.reader.coalescer import Coalescer
from truetally.reader.damage import DamageReports
from truetally.reader.snapshots import Memory, SnapshotReader
from truetally.reader.stored_counts import Shared
from truetally.reader.tails import LedgerTail, StreamTail
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.reader.update_log import LoggedRange, UpdateLog
from truetally.store import metrics
from truetally.store.activity import catalogue_watches
from truetally.store.controls import Controls, read_controls
from truetally.store.revisions import Revisions
from truetally.store.schema import require_format
from truetally.store.store import Store

log = logging.getLogger("truetally.reader")

_ROWS_PER_CHECK = 50


class _Remembered:
    def __init__(self, store: Store, memory: Memory) -> None:
        self.classifier = Classifier(store.catalogue)
        self.log = UpdateLog(store, self.classifier, memory.gate())
        self.cache = TenantCache(store.config.max_cache_bytes)
        self.live: WeakValueDictionary[Hashable, Coalescer[TenantSnapshot]] = WeakValueDictionary()
        self.check_due = time.monotonic() + store.config.cache_check_seconds
        self.checking: Background | None = None
        self._gate = memory.gate
        self._loading: WeakValueDictionary[str, Gate] = WeakValueDictionary()

    def loading(self, tenant: str) -> Gate:
        """Requests take turns to read a tenant, since the first may fetch what all need."""
        return self._loading.setdefault(tenant, self._gate())


class TenantReader:
    def __init__(self, store: Store, snapshots: SnapshotReader, uses_stream: bool = False) -> None:
        """With `uses_stream`, it does so even where the writers are declared."""
        self.store = store
        self.snapshots = snapshots
        self._is_checked = False
        self._damage = DamageReports(store)
        self.uses_stream = uses_stream or store.config.writers != "declared"
        if self.uses_stream:
            snapshots.watch({store.prefix: catalogue_watches(store, folding=False)})

    async def current(self, tenant: str) -> TenantSnapshot:
        """The tenant at a time that includes every write acknowledged before this call."""
        if not self.uses_stream:
            return await self.uncached(tenant, None)
        try:
            logged = await self.catch_up()
        except Unprovable as unprovable:
            return await self.uncached(tenant, unprovable.reason)
        snapshot, remembered = await self.at(tenant, logged), self._remembered
        if time.monotonic() > remembered.check_due and snapshot.cached.rows:
            remembered.check_due = time.monotonic() + self.store.config.cache_check_seconds
            remembered.checking = self.store.driver.spawn(self._check(tenant), "truetally-check")
        return snapshot

    async def catch_up(self) -> LoggedRange:
        await self._require_format()
        remembered = self._remembered
        return await remembered.log.through(await self.snapshots.catch_up())

    async def at(self, tenant: str, logged: LoggedRange) -> TenantSnapshot:
        remembered, at = self._remembered, logged.buffered.at
        tail = StreamTail(self.store, remembered.classifier, logged)
        cached = remembered.cache.current(tenant, logged)
        if cached is None:
            async with remembered.loading(tenant):
                cached = remembered.cache.current(tenant, logged)
                if cached is None:
                    cached = await self._read(tenant, at)
                    with suppress(Unprovable):
                        await _date_changes(cached, tail)
                        cached.log = logged.log
                        remembered.cache.keep(cached)
        return TenantSnapshot(self.store, cached, at, tail, self._shared)

    async def uncached(self, tenant: str, reason: FallbackReason | None) -> TenantSnapshot:
        """It touches no cursor. With no `reason` for a live answer, the ledger is the tail."""
        await self._require_format()
        at = await self.store.now()
        tail = reason or LedgerTail(self.store, at)
        return TenantSnapshot(self.store, await self._read(tenant, at), at, tail, self._shared)

    async def live(
        self, tenant: str, closures: frozenset[frozenset[str]], with_ids: bool = False
    ) -> TenantSnapshot:
        """A new snapshot with its counting done, shared by the requests that wait for it."""
        memory = self.snapshots.memory

        async def count() -> TenantSnapshot:
            async with memory.live_places:
                snapshot = await self.uncached(tenant, FallbackReason.REQUESTED)
                await snapshot.live.count(closures, with_ids, has_place=True)
                return snapshot

        key = tenant, closures, with_ids
        shared = self._remembered.live.setdefault(key, Coalescer(memory.gate()))
        return await shared.join(count)

    def keep(self, cached: CachedTenant) -> None:
        self._remembered.cache.keep(cached)

    async def close(self) -> None:
        await finish(self._remembered.checking)

    @property
    def _remembered(self) -> _Remembered:
        return self.snapshots.memory.part(self._remember)

    @property
    def _shared(self) -> Shared:
        places, remembered = self.snapshots.memory.live_places, self._remembered
        return Shared(places, remembered.loading, remembered.cache.keep, self._damage.report)

    def _remember(self, memory: Memory) -> _Remembered:
        return _Remembered(self.store, memory)

    async def _require_format(self) -> None:
        """So that a standalone server or a missing set-up is named before anything else fails."""
        if not self._is_checked:
            await require_format(self.store)
            self._is_checked = True

    async def _read(self, tenant: str, at: ClusterTime) -> CachedTenant:
        controls = await read_controls(self.store, tenant, at)
        return CachedTenant(controls, at, at, Revisions.parse(controls.revisions).folded_at)

    async def _check(self, tenant: str) -> None:
        """Compares some of what is remembered with what is stored. No audit can see it."""
        with suppress(TruetallyError, Unprovable):
            is_same = await self.snapshots.retrying(lambda: self._is_as_stored(tenant))
            if is_same is not None:
                metrics.CACHE_CHECKS.labels("match" if is_same else "mismatch").inc()
            if is_same is False:
                log.error("cached counts differed from the stored rows", extra={"tenant": tenant})
                self.snapshots.forget()

    async def _is_as_stored(self, tenant: str) -> bool | None:
        """None if there is nothing to compare just now."""
        with suppress(Unprovable):
            remembered, logged = self._remembered, await self.catch_up()
            if (cached := remembered.cache.current(tenant, logged)) and cached.rows:
                at, held = logged.buffered.at, dict(cached.rows)
                keys = random.sample(list(held), min(len(held), _ROWS_PER_CHECK))
                controls = await read_controls(self.store, tenant, at)
                tail = StreamTail(self.store, remembered.classifier, logged)
                return _essence(controls) == _essence(cached.controls) and all(
                    held[key] == row
                    for key, row in (await load_rows(self.store, controls, at, tail, keys)).items()
                )
        return None


def _essence(controls: Controls) -> object:
    return controls.configuration_digest, controls.switches, controls.state


async def _date_changes(cached: CachedTenant, tail: StreamTail) -> None:
    """Finds each Fresh family's last change, in its revision or in the tail."""
    controls = cached.controls
    stored = Revisions.parse(controls.revisions)
    fresh = {
        name: max(stored.changed_at.get(name, 0), state.claimed_at)
        for name, state in controls.state.families.items()
        if state.lifecycle is Lifecycle.FRESH
    }
    if not (fresh and controls.switches.allows(controls.state.allowed)):
        return
    if controls.position is None or controls.position > cached.since:
        raise Unprovable(FallbackReason.STALE)
    activity = await tail.activity(controls, controls.position)
    everything = stored.controls_changed_at, controls.fleet_changed_at, activity.fleet_changed_at
    cached.changed_at = {**fresh, "": max(everything)}
    if update := activity.updates.get(controls.tenant):
        cached.note_changes(update)
