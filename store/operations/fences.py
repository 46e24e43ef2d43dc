"""Cross-system fences: reads are live while another program writes as it likes."""

from collections.abc import Sequence

from truetally.core.errors import InvalidCommand, LeaseLost, OperationConflict
from truetally.mongo.queries import Document, Session
from truetally.store.operations.claims import FAILED_RELEASES, OPERATIONS, Claim, claim, drop_fence
from truetally.store.operations.leases import take_step
from truetally.store.operations.records import (
    is_finished,
    public_operation,
    require_record,
    require_tenant,
)
from truetally.store.store import Store
from truetally.store.tenants import invalidate
from truetally.store.transactions import transact

FENCE = "fence"
RELEASED = "studies-bulk-changed"

_MAX_SECONDS = 366 * 24 * 3600


async def open_fence(
    store: Store,
    tenant: str,
    operation_id: str | None = None,
    families: Sequence[str] | None = None,
    seconds: float | None = None,
) -> Document:
    """Opening the same id again extends the fence."""
    seconds = store.config.fence_seconds if seconds is None else seconds
    if not 0 < seconds <= _MAX_SECONDS:
        raise InvalidCommand(f"A fence lasts more than 0 and at most {_MAX_SECONDS:,} seconds.")
    await require_tenant(store, tenant)
    wanted = Claim(FENCE, tenant, operation_id, families=families, effect="live", sealed=True)
    record = await claim(store, wanted, seconds)
    if is_finished(record):
        raise OperationConflict(
            f"The fence {operation_id!r} has ended, and protects no more writes. "
            "Open one with a new id."
        )
    return public_operation(record)


async def release_fence(store: Store, tenant: str, operation_id: str) -> Document:
    """Safe to repeat. The families are Stale afterwards, until the projector has recounted them."""
    record = await require_record(store, operation_id, tenant=tenant, kind=FENCE)
    if is_finished(record):
        return public_operation(record)

    async def work(session: Session) -> Document:
        stepped = await take_step(store, session, record, "complete")
        await ask_for_recount(store, session, stepped)
        return await drop_fence(store, session, stepped, RELEASED)

    try:
        released = await transact(store, work)
    except LeaseLost:
        # Two releases at once both succeed.
        if is_finished(now := await require_record(store, operation_id)):
            return public_operation(now)
        raise
    except Exception:
        FAILED_RELEASES.inc()
        raise
    OPERATIONS.labels(FENCE, released["state"]).inc()
    return public_operation(released)


async def ask_for_recount(store: Store, session: Session, record: Document) -> None:
    built = {"_id": record["tenant"], "families": {"$exists": True}}
    if stored := [name for name in record["families"] if name in store.catalogue.definitions]:
        await invalidate(store, session, built, f"{record['kind']}-ended", stored)
