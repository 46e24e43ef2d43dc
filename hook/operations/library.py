"""Fenced operations for applications, on a blocking client and for any catalogue."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidCommand
from truetally.core.tenant import TenantId
from truetally.hook.operations.batches import as_stored, encoded
from truetally.hook.operations.bulk import BULK_DELETE, BULK_UPDATE
from truetally.hook.operations.imports import IMPORT, stage
from truetally.hook.operations.partitions import spelled_alike
from truetally.hook.operations.purge import PURGE
from truetally.hook.operations.rewrites import Rewrite
from truetally.hook.operations.runner import POLL_SECONDS, Runner
from truetally.hook.operations.settings import read_settings
from truetally.hook.operations.worker import Work, Worker
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document, Session
from truetally.mongo.retry import Backoff
from truetally.store import operations
from truetally.store.config import Config
from truetally.store.operations.claims import Claim, hidden_partitions
from truetally.store.operations.fences import REWRITE, require_token
from truetally.store.operations.records import (
    find_unfinished,
    public_operation,
    require_record,
    require_tenant,
)
from truetally.store.schema import require_format
from truetally.store.store import Store

Fields = Mapping[str, Any]


class Operations:
    """Each method returns the operation as `list_operations` shows it.

    Giving the same `operation_id` again resumes an operation, or returns it if it has completed.
    `on_progress` is called with the operation after each of its steps.
    """

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue,
        config: Config | None = None,
        *,
        on_progress: Callable[[Document], None] | None = None,
    ) -> None:
        self.store = Store(database, catalogue, config)
        on_step = (lambda record: on_progress(public_operation(record))) if on_progress else None
        self._runner = Runner(self.store, on_step)

    @explained()
    def run(self, claim: Claim, load: Callable[[Worker], None] | None = None) -> Document:
        """Runs a kind of the catalogue's own. `load` stores its input and seals it."""
        return self._runner.run(claim, load)

    @explained()
    def import_documents(
        self,
        tenant: TenantId,
        partition: Any,
        documents: Iterable[Fields],
        *,
        operation_id: str | None = None,
        input_digest: str | None = None,
    ) -> Document:
        """Adds the documents as one new partition: all of them at once, or none.

        To resume, give the same documents in the same order. With `input_digest`, such as a file's
        hash, resuming with other input is refused.
        """

        def load(worker: Worker) -> None:
            stage(worker, documents)
            worker.seal()

        partition = as_stored(self.store, partition, "the partition")
        name, parameters = self._known(tenant), {"input_digest": input_digest}
        claim = Claim(IMPORT, name, operation_id, partition=partition, parameters=parameters)
        return self.run(claim, load)

    @explained()
    def bulk_update(
        self,
        tenant: TenantId,
        selector: Fields,
        update: Fields | Sequence[Fields],
        *,
        array_filters: Sequence[Fields] | None = None,
        operation_id: str | None = None,
    ) -> Document:
        """Updates each of the tenant's matching documents once. `update` may be a pipeline."""
        request = {"filter": selector, "update": update, "array_filters": array_filters}
        if not update or (isinstance(update, Mapping) and any(it[:1] != "$" for it in update)):
            raise InvalidCommand("An update is a document of operators like $set, or a pipeline.")
        return self._bulk(BULK_UPDATE, tenant, request, operation_id)

    @explained()
    def bulk_delete(
        self, tenant: TenantId, selector: Fields, *, operation_id: str | None = None
    ) -> Document:
        return self._bulk(BULK_DELETE, tenant, {"filter": selector}, operation_id)

    def _bulk(
        self, kind: str, tenant: TenantId, request: Document, operation_id: str | None
    ) -> Document:
        if not isinstance(request["filter"], Mapping):
            raise InvalidCommand("A selector is a query document. Give {} for every document.")
        parameters = {"request": encoded(self.store, request, "the request")}
        return self.run(Claim(kind, self._known(tenant), operation_id, parameters=parameters))

    @explained()
    def open_fence(
        self,
        tenant: TenantId,
        *,
        families: Sequence[str] | None = None,
        seconds: float | None = None,
        operation_id: str | None = None,
    ) -> Document:
        name = self._text(tenant)
        return run_sync(operations.open_fence(self.store, name, operation_id, families, seconds))

    @explained()
    def release_fence(self, tenant: TenantId, operation_id: str) -> Document:
        return run_sync(operations.release_fence(self.store, self._text(tenant), operation_id))

    @contextmanager
    def rewrite(
        self,
        tenant: TenantId,
        *,
        families: Sequence[str] | None = None,
        operation_id: str | None = None,
    ) -> Iterator[Rewrite]:
        """Leaving the block without `finish` keeps the fence, as a crash does."""
        with explained():
            name = self._known(tenant)
            wanted = Claim(REWRITE, name, operation_id, families=families, effect="unavailable")
            with self._runner.claimed(wanted) as worker:
                yield Rewrite(worker)

    @explained()
    def finish_rewrite(
        self,
        operation_id: str,
        token: str,
        save: Work | None = None,
        on_complete: Callable[[], object] | None = None,
    ) -> Document:
        """`Rewrite.finish`, for a process that has only the rewrite's id and token."""
        record = run_sync(require_record(self.store, operation_id, kind=REWRITE))
        require_token(record, token)
        with self.store.client.start_session() as session:
            return Rewrite(Worker(self.store, record, session)).finish(save, on_complete)

    @explained()
    def purge(self, tenant: TenantId) -> Document:
        """Removes a deleted tenant's statistics, ledger and history for good."""
        return self.run(Claim(PURGE, self._text(tenant), effect="live", sealed=True))

    @explained()
    def list_operations(
        self, tenant: TenantId | None = None, unfinished_only: bool = False
    ) -> list[Document]:
        run_sync(require_format(self.store))
        name = None if tenant is None else self._text(tenant)
        return run_sync(operations.list_operations(self.store, name, unfinished_only))

    @explained()
    def resume(self, operation_id: str) -> Document:
        """Finishes an operation, or rolls it back if its input was lost with its worker."""
        return self._runner.resume(operation_id)

    @explained()
    def abort(self, operation_id: str) -> Document:
        return self._runner.abort(operation_id)

    @explained()
    def await_idle(self, tenant: TenantId, seconds: float) -> bool:
        """Waits for the tenant's operations to end, and recovers those that are abandoned."""
        deadline, backoff = time.monotonic() + seconds, Backoff(*POLL_SECONDS)
        while found := run_sync(find_unfinished(self.store, self._text(tenant))):
            if not any(it["abandoned"] and self._runner.recover(it) for it in found):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(backoff.pause())
        return True

    @explained()
    def visible_filter(self, tenant: TenantId, session: Session = None) -> Document:
        """The filter for the tenant's documents that count: none if it is deleted or unknown.

        An import can start at any time: fetch and use it in one transaction or snapshot session.
        """
        store, catalogue, name = self.store, self.store.catalogue, self._text(tenant)
        if catalogue.stages:
            raise InvalidCommand(
                f"No filter can name what {catalogue.name} counts, since its stages decide that. "
                "Filter by the stored fields."
            )
        hidden = hidden_partitions(store, name, session)
        if catalogue.settings:
            settings = read_settings(store, name, session)
            if settings is None or catalogue.settings.deleted(settings):
                return {catalogue.tenant.path: {"$in": []}}
            hidden.extend(catalogue.settings.hidden(settings))
        selector = catalogue.tenant.selector(name)
        if catalogue.partition:
            selector[catalogue.partition] = {"$nin": spelled_alike(hidden)}
        return selector

    def _text(self, tenant: TenantId) -> str:
        return self.store.catalogue.tenant.text(tenant)

    def _known(self, tenant: TenantId) -> str:
        name = self._text(tenant)
        run_sync(require_tenant(self.store, name))
        return name
