"""Operations whose writes are another program's: behind a fence reads are live, and during a
rewrite they are refused."""

import secrets
from collections.abc import Awaitable, Callable, Sequence

from truetally.core.errors import InvalidCommand, LeaseLost, OperationConflict
from truetally.core.operation_states import State
from truetally.mongo.queries import Document, Session
from truetally.store.operations.claims import FAILED_RELEASES, OPERATIONS, Claim, claim, drop_fence
from truetally.store.operations.leases import superseded, take_step
from truetally.store.operations.records import (
    Record,
    public_operation,
    require_record,
    require_tenant,
)
from truetally.store.store import Store
from truetally.store.tenants import invalidate
from truetally.store.transactions import transact

FENCE = "fence"
RELEASED = "studies-bulk-changed"
REWRITE = "rewrite"
REWRITTEN = "definition-rewrite-completed"

_MAX_SECONDS = 366 * 24 * 3600


async def open_fence(
    store: Store,
    tenant: str,
    operation_id: str | None = None,
    families: Sequence[str] | None = None,
    seconds: float | None = None,
) -> Document:
    """Opening the same id again extends the fence."""
    wanted = Claim(FENCE, tenant, operation_id, families=families, effect="live", sealed=True)
    return public_operation(await _open(store, wanted, seconds))


async def open_rewrite(
    store: Store,
    tenant: str,
    operation_id: str | None = None,
    families: Sequence[str] | None = None,
    seconds: float | None = None,
) -> Document:
    """The result has the `token` that finishes it. Opening the same id again replaces that."""
    wanted = Claim(REWRITE, tenant, operation_id, families=families, effect="unavailable")
    record = await _open(store, wanted, seconds)
    return {**public_operation(record), "token": record["token"]}


async def _open(store: Store, wanted: Claim, seconds: float | None) -> Record:
    seconds = store.config.fence_seconds if seconds is None else seconds
    if not 0 < seconds <= _MAX_SECONDS:
        raise InvalidCommand(
            f"A {wanted.kind} lasts more than 0 and at most {_MAX_SECONDS:,} seconds."
        )
    await require_tenant(store, wanted.tenant)
    record = await claim(store, wanted, seconds)
    if record.is_finished:
        raise OperationConflict(
            f"The {wanted.kind} {wanted.operation_id!r} has ended, and protects no more writes. "
            "Open one with a new id."
        )
    return record


async def release_fence(store: Store, tenant: str, operation_id: str) -> Document:
    """Safe to repeat. The families are Stale afterwards, until the projector has recounted them."""
    record = await require_record(store, operation_id, tenant=tenant, kind=FENCE)

    async def work(session: Session) -> Record:
        stepped = await take_step(store, session, record, "complete")
        await ask_for_recount(store, session, stepped)
        return await drop_fence(store, session, stepped, RELEASED)

    return public_operation(await _end(store, record, work))


async def finish_rewrite(store: Store, tenant: str, operation_id: str, token: str) -> Document:
    """Safe to repeat."""
    record = await require_record(store, operation_id, tenant=tenant, kind=REWRITE)
    require_token(record, token)

    async def work(session: Session) -> Record:
        if record.state == State.RUNNING:
            await take_step(store, session, record, "seal")
        stepped = await take_step(store, session, record, "complete")
        return await drop_fence(store, session, stepped, REWRITTEN)

    ended = await _end(store, record, work)
    if ended.state != State.COMPLETED:
        raise superseded(ended)
    return public_operation(ended)


def require_token(record: Record, token: str) -> None:
    if not (token.isascii() and secrets.compare_digest(record["token"], token)):
        raise LeaseLost("That is not the rewrite's token. Use the one from its latest start.")


async def _end(
    store: Store, record: Record, work: Callable[[Session], Awaitable[Record]]
) -> Record:
    if record.is_finished:
        return record
    try:
        ended = await transact(store, work)
    except LeaseLost:
        # Two requests at once both succeed.
        if (now := await require_record(store, record.id)).is_finished:
            return now
        raise
    except Exception:
        FAILED_RELEASES.inc()
        raise
    OPERATIONS.labels(record.kind, ended.state).inc()
    return ended


async def ask_for_recount(store: Store, session: Session, record: Record) -> None:
    built = {"_id": record.tenant, "families": {"$exists": True}}
    if stored := [name for name in record["families"] if name in store.catalogue.definitions]:
        await invalidate(store, session, built, f"{record.kind}-ended", stored)
