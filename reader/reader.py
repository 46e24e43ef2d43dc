"""The read library. `AsyncReader` holds the logic, and `Reader` runs it on a blocking client."""

import time
from collections.abc import Callable, Coroutine
from functools import cache, wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

from truetally.core.access import Caller
from truetally.core.catalogue import Catalogue
from truetally.core.errors import StatisticsUnavailable
from truetally.core.tenant import TenantId
from truetally.reader.bundle import Bundle
from truetally.reader.permissions import Permissions
from truetally.reader.query import Query
from truetally.reader.selections import Selections, resolve
from truetally.store import jobs, metrics
from truetally.store.config import Config
from truetally.store.driver import wait
from truetally.store.observation import Observation
from truetally.store.observer import Observer
from truetally.store.store import AnyDatabase, Document, Store

P = ParamSpec("P")
T = TypeVar("T")


class AsyncReader:
    """Keep one per process: it holds one change cursor and reuses what that proves unchanged.

    `caller` is a Principal, a principal's subject, or SYSTEM.
    """

    _blocking = False

    def __init__(
        self, database: AnyDatabase, catalogue: Catalogue, config: Config | None = None
    ) -> None:
        self.store = Store(database, catalogue, config, blocking=self._blocking)
        self._observer = Observer(self.store)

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
        query = Query(self._observer, name, targets, caller, consumer, live)
        bundle = await self._observer.retrying(query.answer)
        count, observe = _meters(bundle.read_source, bundle.fallback_reason)
        count()
        observe(time.perf_counter() - started)
        return bundle

    async def describe(self, tenant: TenantId, *, caller: Caller) -> Document:
        """The selections that the caller may ask for, with the names of their scopes."""
        catalogue = self.store.catalogue

        async def read() -> Document:
            observation, permissions = await self.enter(tenant, caller)
            targets = map(catalogue.resolve, await observation.selections())
            allowed = [it.selection for it in targets if permissions.may_read(it)]
            declared = catalogue.settings
            labels = declared.labels(observation.controls.settings) if declared else {}
            scopes = {"", *(selection.scope for selection in allowed)}
            return {
                "selections": [selection._asdict() for selection in allowed],
                "labels": {scope: text for scope, text in labels.items() if scope in scopes},
                "is_admin": permissions.is_admin,
            }

        return await self._observer.retrying(read)

    async def request_job(
        self, tenant: TenantId, kind: Literal["audit", "rebuild", "checkpoint"], *, caller: Caller
    ) -> Document:
        """Asks the lease holder for work, as an admin. Poll the result with `job`."""

        async def request() -> Document:
            observation, permissions = await self.enter(tenant, caller)
            permissions.require_admin()
            return jobs.public_job(await jobs.submit(self.store, kind, observation.controls.tenant))

        return await self._observer.retrying(request)

    async def job(self, tenant: TenantId, job_id: str, *, caller: Caller) -> Document:
        async def read() -> Document:
            observation, permissions = await self.enter(tenant, caller)
            permissions.require_admin()
            job = await jobs.find_job(self.store, job_id)
            if job is None or job["tenant"] != observation.controls.tenant:
                raise StatisticsUnavailable()
            return jobs.public_job(job)

        return await self._observer.retrying(read)

    async def enter(self, tenant: TenantId, caller: Caller) -> tuple[Observation, Permissions]:
        """The tenant as it is now, for a caller who may know of it."""
        catalogue = self.store.catalogue
        observation = await self._observer.observe(catalogue.tenant.text(tenant))
        return observation, Permissions(catalogue, observation.controls, caller)

    async def close(self) -> None:
        """Closes the change cursor. The client stays open."""
        await self._observer.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()


@cache
def _meters(source: str, reason: str | None) -> tuple[Callable[[], None], Callable[[float], None]]:
    return metrics.READS.labels(source, reason or "").inc, metrics.READ_SECONDS.labels(
        source
    ).observe


class _OnBlockingClient(AsyncReader):
    _blocking = True


def _blocking(
    method: Callable[Concatenate[AsyncReader, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Reader", P], T]:
    @wraps(method)
    def run(reader: "Reader", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wait(method(reader._inner, *args, **kwargs))

    return run


class Reader:
    """`AsyncReader` for a blocking client. Threads may share one."""

    def __init__(
        self, database: AnyDatabase, catalogue: Catalogue, config: Config | None = None
    ) -> None:
        self._inner = _OnBlockingClient(database, catalogue, config)
        self.store = self._inner.store

    query = _blocking(AsyncReader.query)
    describe = _blocking(AsyncReader.describe)
    request_job = _blocking(AsyncReader.request_job)
    job = _blocking(AsyncReader.job)
    close = _blocking(AsyncReader.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
