"""Commits a source write and its ledger entry together, once per operation id."""

import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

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
from truetally.hook.operation import Operation, Receipt, content_digest, revision_of
from truetally.hook.writes import Write, Written
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import code_of, explain
from truetally.mongo.queries import Document, Session, find_one
from truetally.store import metrics
from truetally.store.ledger import new_entry
from truetally.store.receipts import is_past_horizon
from truetally.store.schema import require_format
from truetally.store.store import Store
from truetally.store.transactions import transact

# BadValue, FailedToParse, TypeMismatch, Overflow, PathNotViable, ConflictingUpdateOperators,
# DollarPrefixedFieldName, EmptyFieldName, ImmutableField, DocumentValidationFailure, too large.
_BAD_CHANGE = {2, 9, 14, 15, 28, 40, 52, 56, 66, 121, 10334, 17419}


class Recorder:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._classifier = Classifier(store.catalogue)
        self._is_checked = False

    async def record(
        self, write: Write, given: Operation | str | None, session: Session | None
    ) -> Receipt:
        started = time.perf_counter()
        is_joined = session is not None and session.in_transaction
        try:
            if not self._is_checked:
                await require_format(self._store)
                self._is_checked = True
            receipt = await self._once(write, given, session, is_joined)
        except (PyMongoError, DocumentTooLarge) as error:
            if refusal := _refusal(error):
                raise refusal from error
            # The caller's retry loop needs the driver's own error, with its labels.
            if is_joined or not isinstance(error, PyMongoError):
                raise
            raise explain(error) from error
        metrics.HOOK_SECONDS.observe(time.perf_counter() - started)
        return receipt

    async def _once(
        self, write: Write, given: Operation | str | None, session: Session, is_joined: bool
    ) -> Receipt:
        operation = Operation() if given is None else given
        if not isinstance(operation, Operation):
            operation = Operation(operation)
        digest = content_digest({"kind": write.kind, **write.content}, self._store.caller_codec)

        identity: Document = {"digest": digest, **({"anonymous": True} if given is None else {})}

        async def write_now(session: Session) -> Receipt:
            return await self._write(write, operation, identity, session)

        async def replay_or_write(session: Session) -> Receipt:
            return await self._replay(operation, digest, session) or await write_now(session)

        if is_joined:
            # A duplicate key would abort the caller's transaction, so look first.
            return await (write_now if given is None else replay_or_write)(session)
        try:
            return await transact(self._store, write_now, session)
        except (OperationFailure, TruetallyError) as error:
            # Repeats are rare, so the receipt is looked up only once the write has failed.
            if given is None or isinstance(error, CommitUnknown):
                raise
            return await transact(self._store, replay_or_write, session)

    async def _write(
        self, write: Write, operation: Operation, identity: Document, session: Session
    ) -> Receipt:
        selector = {"_id": {"$eq": write.document_id}}
        before = await find_one(write.collection, selector, None, session)
        revision = None if before is None else revision_of(before, CODEC)
        if operation.expected_revision not in (None, revision):
            metrics.CONFLICTS.labels("revision").inc()
            raise RevisionConflict(
                f"The document {write.document_id!r:.200} has changed since it was read. "
                "Read it again and repeat the change as a new operation."
            )
        written = await write.change(session, before)
        entry = self._entry(write, operation, before, written)
        entry.update(identity, revision_before=revision)
        await self._refuse_if_too_old(operation, entry["tenants"], session)
        await maybe_await(self._store.ledger.insert_one(entry, session=session))
        return self._receipt(entry, replayed=False)

    def _entry(
        self, write: Write, operation: Operation, before: Document | None, written: Written
    ) -> Document:
        catalogue, after = self._store.catalogue, written.after
        moves = Deltas(self._classifier)
        if write.collection is self._store.source:
            old, new = image_of(catalogue, before), image_of(catalogue, after)
            tenants = [image.tenant for image in (old, new) if image]
            moves.record([Change(0, old, new)])
        else:
            tenants = [catalogue.tenant.text(write.document_id)]
        return new_entry(
            self._store,
            operation.id,
            operation.reason or written.reason,
            tenants,
            moves,
            kind=write.kind,
            created_at=operation.created_at,
            actor=operation.actor or write.actor,
            document_id=write.document_id,
            revision_after=None if after is None else revision_of(after, CODEC),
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

    async def _replay(self, operation: Operation, digest: str, session: Session) -> Receipt | None:
        ledger = self._store.ledger
        first = await maybe_await(ledger.find_one({"_id": operation.id}, session=session))
        if first is None:
            return None
        if first.get("digest") == digest:
            metrics.DUPLICATES.inc()
            return self._receipt(first, replayed=True)
        metrics.CONFLICTS.labels("operation").inc()
        key = {"operation": operation.id, "conflict": digest}
        nothing = Deltas(self._classifier)
        tenants = first.get("tenants") or first.get("owners", [])
        record = new_entry(self._store, key, "operation-conflict", tenants, nothing)
        # Outside the transaction, which is about to end. The id makes a retry harmless.
        with suppress(DuplicateKeyError):
            await maybe_await(ledger.insert_one(record))
        raise OperationConflict(
            f"The operation {operation.id!r} was already used for a different change. "
            "Nothing was written. Give this change its own id."
        )

    def _receipt(self, entry: Document, replayed: bool) -> Receipt:
        encoded = bson.encode({"id": entry["document_id"]}, codec_options=CODEC)
        return Receipt(
            entry["_id"],
            entry["reason"],
            bson.decode(encoded, self._store.caller_codec)["id"],
            entry["revision_before"],
            entry["revision_after"],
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
