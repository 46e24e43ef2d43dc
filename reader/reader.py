"""The read library. `AsyncReader` holds the logic, and `Reader` runs it on a blocking client."""

import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, Literal, Self

from truetally.core.access import Caller
from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidConfiguration, StatisticsUnavailable
from truetally.core.tenant import TenantId
from truetally.core.times import format_time
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document
from truetally.reader import legacy
from truetally.reader.bundle import Bundle
from truetally.reader.export import Export, Format
from truetally.reader.export_forms import ScopeNames
from truetally.reader.history import Archive, HistoryPage, Place, check_limit
from truetally.reader.notifications import Hub, Notification, Notifications, Subscription
from truetally.reader.permissions import Permissions
from truetally.reader.query import Query
from truetally.reader.rollups import Answer, DocumentCount, Rollup
from truetally.reader.rollups.reader import RollupReader
from truetally.reader.selections import Selections, resolve
from truetally.reader.snapshots import SnapshotReader
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.reader.tenants import TenantReader
from truetally.store import jobs, metrics
from truetally.store.config import Config
from truetally.store.history import labels_of
from truetally.store.store import DatabaseStore, Store


class AsyncReader:
    """Keep one per process: it holds one change cursor and reuses what that proves unchanged.

    `caller` is a Principal, a principal's subject, or SYSTEM.
    """

    _blocking = False

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue | None = None,
        config: Config | None = None,
    ) -> None:
        self._tenant_reader: TenantReader | None = None
        self._hub: Hub | None = None
        if catalogue is None:
            self._snapshots = SnapshotReader(
                DatabaseStore(database, config, blocking=self._blocking)
            )
        else:
            store = Store(database, catalogue, config, blocking=self._blocking)
            self._snapshots = SnapshotReader(store)
            self._tenant_reader = TenantReader(store, self._snapshots)
            self._hub = Hub(self._tenant_reader)
        self._rollups = RollupReader(self._snapshots)

    @property
    def store(self) -> Store:
        return self._tenants.store

    @property
    def _tenants(self) -> TenantReader:
        if self._tenant_reader is None:
            raise InvalidConfiguration("This needs a catalogue. Pass one to the reader.")
        return self._tenant_reader

    async def aggregate(
        self, collection: str, pipeline: Sequence[Mapping[str, Any]], *, live: bool = False
    ) -> Answer:
        """MongoDB's own result, at a snapshot with every write acknowledged before the call."""
        return await self._rollups.aggregate(collection, pipeline, live)

    async def count_documents(
        self, collection: str, filter: Mapping[str, Any], *, live: bool = False
    ) -> DocumentCount:
        pipeline: list[Document] = [{"$match": filter}, {"$group": {"_id": 1, "n": {"$sum": 1}}}]
        return DocumentCount.of(await self.aggregate(collection, pipeline, live=live))

    async def explain(self, collection: str, pipeline: Sequence[Mapping[str, Any]]) -> Document:
        """Which rollup serves the pipeline, and the first thing that keeps each from doing so."""
        return await self._rollups.explain(collection, pipeline)

    async def rollups(self) -> list[Rollup]:
        """The database's rollups, by name."""
        return await self._rollups.rollups()

    async def query(
        self,
        tenant: TenantId,
        selections: Selections = None,
        *,
        caller: Caller,
        consumer: str | None = None,
        live: bool = False,
    ) -> Bundle:
        """Includes every write acknowledged before the call. With no selection, the overview."""
        started, store = time.perf_counter(), self.store
        targets = resolve(store.catalogue, store.config, selections)
        name = store.catalogue.tenant.text(tenant)
        query = Query(self._tenants, name, targets, caller, consumer, live)
        bundle = await self._snapshots.retrying(query.answer)
        count, observe = metrics.read_meters(bundle.read_source, bundle.fallback_reason)
        count()
        observe(time.perf_counter() - started)
        return bundle

    async def describe(self, tenant: TenantId, *, caller: Caller) -> Document:
        """The selections that the caller may ask for, with the names of their scopes."""
        catalogue = self.store.catalogue

        async def read() -> Document:
            snapshot, permissions = await self.enter(tenant, caller)
            targets = map(catalogue.resolve, await snapshot.selections())
            allowed = [it.selection for it in targets if permissions.may_read(it)]
            labels = labels_of(catalogue, snapshot.controls)
            return {
                "selections": [selection._asdict() for selection in allowed],
                "labels": ScopeNames(catalogue).needed(allowed, labels),
                "is_admin": permissions.is_admin,
                "may_export": permissions.may_administer("export"),
                "as_of": format_time(snapshot.at),
            }

        return await self._snapshots.retrying(read)

    async def history(
        self,
        tenant: TenantId,
        selections: Selections = None,
        *,
        caller: Caller,
        limit: int = 20,
        cursor: str | None = None,
    ) -> HistoryPage:
        """Checkpoints, newest first, under today's permissions. With no selection, the overview."""
        store = self.store
        targets = resolve(store.catalogue, store.config, selections)
        check_limit(store.config, limit, len(targets))
        place = Place.of(cursor)

        async def read() -> HistoryPage:
            archive = Archive(store, *await self.enter(tenant, caller), targets)
            return await archive.page(limit, place)

        return await self._snapshots.retrying(read)

    async def checkpoint(
        self, tenant: TenantId, checkpoint_id: str, selections: Selections = None, *, caller: Caller
    ) -> Bundle:
        """One checkpoint. Raises HistoryCheckpointUnavailable if it can no longer be read."""
        store = self.store
        targets = resolve(store.catalogue, store.config, selections)

        async def read() -> Bundle:
            archive = Archive(store, *await self.enter(tenant, caller), targets)
            return await archive.bundle(await archive.manifest(checkpoint_id), whole=True)

        return await self._snapshots.retrying(read)

    async def export(
        self,
        tenant: TenantId,
        *,
        caller: Caller,
        format: Format = "csv",
        selections: Selections = None,
        checkpoint_id: str | None = None,
        history: bool = False,
    ) -> bytes:
        """For an admin: every scope, or those named, now, at one checkpoint or at all of them."""
        name = self.store.catalogue.tenant.text(tenant)
        export = Export(self._tenants, name, caller, format, selections, checkpoint_id, history)
        return await self._snapshots.retrying(export.write)

    async def compare(
        self, tenant: TenantId, numbers: legacy.Numbers, *, caller: Caller, since: str | None = None
    ) -> legacy.LegacyComparison:
        """For an admin: the differences between a platform's own numbers and ours.

        `since` is the `as_of` of an answer from before the platform calculated them.
        """
        name = await self.require_admin(tenant, caller)
        given, start = legacy.checked(numbers, self.store.config), legacy.checked_time(since)
        bundle = await self.query(name, list(given), caller=caller)
        # A live answer does not know when the tenant last changed.
        later = await self._snapshots.retrying(partial(self._tenants.current, name))
        has_changed = start is not None and later.source_revision > start
        with explained():
            return await legacy.compare(self.store, name, given, bundle, has_changed)

    async def subscribe(
        self, tenant: TenantId, *, caller: Caller, after: str | None = None
    ) -> Subscription:
        """Authorises, then hears of every later change, and of those after the revision `after`."""
        name = self.store.catalogue.tenant.text(tenant)
        # A forked child has neither its parent's subscribers nor the thread that serves them.
        if self._hub is None or self._hub.pid != os.getpid():
            self._hub = Hub(self._tenants)
        return await self._snapshots.retrying(partial(self._hub.subscribe, name, caller, after))

    async def notifications(
        self, tenant: TenantId, *, caller: Caller, after: str | None = None
    ) -> AsyncGenerator[Notification]:
        """`subscribe` as a plain async iterator, which starts when it is first awaited."""
        async with await self.subscribe(tenant, caller=caller, after=after) as subscription:
            async for notification in subscription:
                yield notification

    async def request_job(
        self, tenant: TenantId, kind: Literal["audit", "rebuild", "checkpoint"], *, caller: Caller
    ) -> Document:
        """Asks the lease holder for work, as an admin. Poll the result with `job`."""

        name = await self.require_admin(tenant, caller, kind)
        job = await self._snapshots.retrying(lambda: jobs.submit(self.store, kind, name))
        return job.public()

    async def job(self, tenant: TenantId, job_id: str, *, caller: Caller) -> Document:
        snapshot, permissions = await self._snapshots.retrying(lambda: self.enter(tenant, caller))
        job = await self._snapshots.retrying(lambda: jobs.find_job(self.store, job_id))
        if job is None or job.tenant != snapshot.controls.tenant:
            raise StatisticsUnavailable()
        permissions.require_admin(job.kind)
        return job.public()

    async def require_admin(self, tenant: TenantId, caller: Caller, task: str = "") -> str:
        """The tenant's spelling, for a caller who administers it."""
        snapshot, permissions = await self._snapshots.retrying(lambda: self.enter(tenant, caller))
        permissions.require_admin(task)
        return snapshot.controls.tenant

    async def enter(self, tenant: TenantId, caller: Caller) -> tuple[TenantSnapshot, Permissions]:
        """The tenant as it is now, for a caller who may know of it."""
        catalogue = self.store.catalogue
        snapshot = await self._tenants.current(catalogue.tenant.text(tenant))
        return snapshot, Permissions(catalogue, snapshot.controls, caller)

    async def close(self) -> None:
        """Ends all subscriptions and closes the change cursor. The client stays open."""
        if self._hub and self._hub.pid == os.getpid():
            await self._hub.close()
        if self._tenant_reader:
            await self._tenant_reader.close()
        await self._snapshots.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


class _OnBlockingClient(AsyncReader):
    _blocking = True


def _blocking[**P, T](
    method: Callable[Concatenate[AsyncReader, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Reader, P], T]:
    @wraps(method)
    def run(reader: Reader, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(method(reader._inner, *args, **kwargs))

    return run


class Reader:
    """`AsyncReader` for a blocking client. Threads may share one."""

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue | None = None,
        config: Config | None = None,
    ) -> None:
        self._inner = _OnBlockingClient(database, catalogue, config)

    @property
    def store(self) -> Store:
        return self._inner.store

    aggregate = _blocking(AsyncReader.aggregate)
    count_documents = _blocking(AsyncReader.count_documents)
    explain = _blocking(AsyncReader.explain)
    rollups = _blocking(AsyncReader.rollups)
    query = _blocking(AsyncReader.query)
    describe = _blocking(AsyncReader.describe)
    history = _blocking(AsyncReader.history)
    checkpoint = _blocking(AsyncReader.checkpoint)
    export = _blocking(AsyncReader.export)
    compare = _blocking(AsyncReader.compare)
    request_job = _blocking(AsyncReader.request_job)
    job = _blocking(AsyncReader.job)
    close = _blocking(AsyncReader.close)

    def notifications(
        self,
        tenant: TenantId,
        *,
        caller: Caller,
        after: str | None = None,
        timeout: float | None = None,
    ) -> Notifications:
        """Subscribes at once. Iteration ends after `timeout` seconds without a notification."""
        subscription = run_sync(self._inner.subscribe(tenant, caller=caller, after=after))
        return Notifications(subscription, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
