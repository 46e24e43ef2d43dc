"""Commits a source write and its ledger entry together, once per operation id."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import bson
from pymongo.errors import (
    DocumentTooLarge,
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
    WriteError,
)

from truetally.core.classifier import Classifier, image_of
from truetally.core.deltas import Change, Deltas
from truetally.core.errors import (
    CommitUnknown,
    DocumentExists,
    InvalidCommand,
    OperationConflict,
    OperationTooOld,
    RevisionConflict,
    TruetallyError,
)
from truetally.core.footprint import CODEC
from truetally.hook import interruptions
from truetally.hook.operation import Operation, Receipt, content_digest, revision_of
from truetally.hook.references import check_references
from truetally.hook.writes import Write, Written
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import code_of, explain
from truetally.mongo.queries import Document, Session, find_one
from truetally.store import ledger, metrics
from truetally.store.receipts import StoredReceipt, find_receipt, is_past_horizon
from truetally.store.schema import require_format
from truetally.store.store import Store
from truetally.store.transactions import transact

# BadValue, FailedToParse, TypeMismatch, Overflow, PathNotViable, ConflictingUpdateOperators,
# DollarPrefixedFieldName, EmptyFieldName, ImmutableField, DocumentValidationFailure, too large.
_BAD_CHANGE = {2, 9, 14, 15, 28, 40, 52, 56, 66, 121, 10334, 17419}


@dataclass(slots=True)
class _Request:
    write: Write
    operation: Operation
    digest: str
    # The caller gave no operation, and so cannot repeat it.
    is_anonymous: bool
    # The source may have changed in the transaction, with no entry yet.
    is_half_done: bool = False


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._classifier = Classifier(store.catalogue)
        # None until the first write has checked the set-up.
        self._appends_together: bool | None = None

    async def record(
        self, write: Write, given: Operation | str | None, session: Session | None
    ) -> Receipt:
        started, store = time.perf_counter(), self._store
        operation = Operation() if given is None else given
        if not isinstance(operation, Operation):
            operation = Operation(operation)
        digest = content_digest({"kind": write.kind, **write.content}, store.caller_codec)
        request = _Request(write, operation, digest, is_anonymous=given is None)
        is_joined = session is not None and session.in_transaction
        try:
            if self._appends_together is None:
                await require_format(store)
                self._appends_together = await ledger.can_append_together(store)
            receipt = await (self._join if is_joined else self._transact)(request, session)
        except (PyMongoError, DocumentTooLarge) as error:
            if refusal := _refusal(error):
                raise refusal from error
            # The caller's retry loop needs the driver's own error, with its labels.
            if is_joined or not isinstance(error, PyMongoError):
                raise
            raise explain(error) from error
        metrics.HOOK_SECONDS.observe(time.perf_counter() - started)
        return receipt

    async def _join(self, request: _Request, session: Session) -> Receipt:
        try:
            # A duplicate key would abort the caller's transaction, so look first.
            return await self._replay_or_write(request, session)
        except BaseException:
            # The caller may catch this and commit.
            if request.is_half_done:
                await interruptions.spoil_callers_transaction(self._store, session)
            raise

    async def _transact(self, request: _Request, given: Session | None) -> Receipt:
        session = self._store.client.start_session() if given is None else given
        is_reusable = True
        try:
            return await self._write_or_replay(request, session)
        except BaseException as error:
            if interruptions.is_interruption(error):
                # A command of its may still be on its way, so it stays out of the driver's pool.
                is_reusable = False
                await interruptions.end_own_transaction(self._store, session)
            raise
        finally:
            if given is None and is_reusable:
                await maybe_await(session.end_session())

    async def _write_or_replay(self, request: _Request, session: Session) -> Receipt:
        store = self._store
        try:
            return await transact(store, partial(self._write, request), session)
        except (OperationFailure, TruetallyError) as error:
            # Repeats are rare, so the receipt is looked up only once the write has failed.
            if request.is_anonymous or isinstance(error, CommitUnknown):
                raise
            return await transact(store, partial(self._replay_or_write, request), session)

    async def _replay_or_write(self, request: _Request, session: Session) -> Receipt:
        store, key = self._store, request.operation.id
        first = None if request.is_anonymous else await find_receipt(store, key, session)
        if first is None:
            return await self._write(request, session)
        if first.digest == request.digest:
            metrics.DUPLICATES.inc()
            return self._receipt(first, replayed=True)
        metrics.CONFLICTS.labels("operation").inc()
        await ledger.note_conflict(store, key, request.digest, first.tenants)
        raise OperationConflict(
            f"The operation {key!r} was already used for a different change. "
            "Nothing was written. Give this change its own id."
        )

    async def _write(self, request: _Request, session: Session) -> Receipt:
        write, operation = request.write, request.operation
        selector = {"_id": {"$eq": write.document_id}}
        before = await find_one(write.collection, selector, None, session)
        revision = None if before is None else revision_of(before, CODEC)
        if operation.expected_revision not in (None, revision):
            metrics.CONFLICTS.labels("revision").inc()
            raise RevisionConflict(
                f"The document {write.document_id!r:.200} has changed since it was read. "
                "Read it again and repeat the change as a new operation."
            )
        request.is_half_done = write.is_immediate and before is not None
        written = await write.change(session, before)
        if write.collection is self._store.source:
            await check_references(self._store, before, written.after, session)
        entry = self._entry(request, before, revision, written)
        await self._refuse_if_too_old(operation, entry["tenants"], session)
        request.is_half_done = True
        together = bool(self._appends_together)
        await ledger.append(self._store, session, entry, written.statement, together)
        request.is_half_done = False
        return self._receipt(StoredReceipt.parse(entry), replayed=False)

    def _entry(
        self, request: _Request, before: Document | None, revision: str | None, written: Written
    ) -> Document:
        catalogue, after = self._store.catalogue, written.after
        write, operation = request.write, request.operation
        deltas = Deltas(self._classifier)
        if write.collection is self._store.source:
            old, new = image_of(catalogue, before), image_of(catalogue, after)
            tenants = [image.tenant for image in (old, new) if image]
            deltas.record([Change(0, old, new)])
        else:
            tenants = [catalogue.tenant.text(write.document_id)]
        return ledger.new_entry(
            self._store,
            operation.id,
            operation.reason or written.reason,
            tenants,
            deltas,
            kind=write.kind,
            created_at=operation.created_at,
            actor=operation.actor or write.actor,
            document_id=write.document_id,
            revision_before=revision,
            revision_after=None if after is None else revision_of(after, CODEC),
            digest=request.digest,
            **({"anonymous": True} if request.is_anonymous else {}),
        )

    async def _refuse_if_too_old(
        self, operation: Operation, tenants: list[str], session: Session
    ) -> None:
        # Retention spares young receipts, so a young operation needs no look-up.
        margin = timedelta(seconds=self._store.config.min_receipt_seconds / 2)
        if datetime.now(UTC) - operation.created_at < margin:
            return
        if await is_past_horizon(self._store, tenants, operation.created_at, session):
            raise OperationTooOld(
                f"The operation {operation.id!r} is older than the oldest receipt kept, so it may "
                "have been applied. Check the document, then make the change as a new operation."
            )

    def _receipt(self, stored: StoredReceipt, replayed: bool) -> Receipt:
        encoded = bson.encode({"id": stored.document_id}, codec_options=CODEC)
        return Receipt(
            stored.operation_id,
            stored.reason,
            bson.decode(encoded, self._store.caller_codec)["id"],
            stored.revision_before,
            stored.revision_after,
            replayed,
        )


def _refusal(error: Exception) -> TruetallyError | None:
    """The errors that are the fault of the change itself."""
    detail = str((getattr(error, "details", None) or {}).get("errmsg", error))[:300]
    if isinstance(error, DuplicateKeyError):
        return DocumentExists(f"The change breaks a unique index ({detail}). Use another value.")
    if isinstance(error, DocumentTooLarge | WriteError) or code_of(error) in _BAD_CHANGE:
        return InvalidCommand(f"MongoDB refused the change ({detail}). Correct it.")
    return None
