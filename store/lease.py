"""The projector's lease. Expiry is by the server's clock; safety rests on the generation alone."""

import logging
from contextlib import suppress

from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError, OperationFailure

from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import Code
from truetally.mongo.queries import Document, Session
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")

_LEASE = {"_id": "projector"}
# Each also covers the wait for a majority, which may be far away.
_FENCE_PATIENCE_MS = (250, 500, 1_000, 2_000, 4_000)
# The rest of a lease period is the successor's, to notice the expiry and take over.
_HELD_SHARE = 0.8
# Killed leaders' sessions are remembered through this many takeovers.
_SESSIONS_KEPT = 4


def _expiry(store: Store) -> Document:
    return {"$add": ["$$NOW", int(store.config.lease_seconds * _HELD_SHARE * 1000)]}


async def acquire(store: Store, holder: str, session: Session) -> int | None:
    """Takes the lease if it is free, and returns the new generation.

    `session` is the one that the holder runs its transactions in. It is recorded here, where no
    transaction writes, so that a successor can end a transaction that the holder died in.
    """
    if await current_holder(store) not in (None, holder):
        return None
    position = await maybe_await(store.control.find_one({"_id": "position"})) or {}
    with suppress(DuplicateKeyError):
        await maybe_await(store.leases.update_one(_LEASE, {"$setOnInsert": {"holder": None}}, True))
    sessions = {"$concatArrays": [{"$ifNull": ["$sessions", []]}, [session.session_id]]}
    # Counting from 1 again after a drop would repeat the generation of a leader that still runs.
    last = {"$ifNull": ["$generation", {"$toLong": "$$NOW"}]}
    taken = {
        "holder": {"$literal": holder},
        "generation": {"$add": [{"$max": [last, position.get("generation", 0)]}, 1]},
        "expires_at": _expiry(store),
        "sessions": {"$slice": [sessions, -_SESSIONS_KEPT]},
    }
    free = {**_LEASE, "$or": [{"holder": holder}, {"$expr": {"$lte": ["$expires_at", "$$NOW"]}}]}
    lease = await maybe_await(
        store.leases.find_one_and_update(
            free, [{"$set": taken}], return_document=ReturnDocument.AFTER
        )
    )
    return lease["generation"] if lease and await _take_over(store, lease, session) else None


async def _take_over(store: Store, lease: Document, session: Session) -> bool:
    holder, generation = lease["holder"], lease["generation"]
    earlier = [it for it in lease["sessions"] if it != session.session_id]
    for patience_ms in _FENCE_PATIENCE_MS:
        await _kill(store, earlier)
        if await _fence(store, generation, patience_ms):
            break
        if not await renew(store, holder, generation):
            return False
    else:
        return False  # The holder's next election takes it up again.
    if earlier:
        # A driver reuses session ids, so a later kill could hit unrelated work.
        held = _held(holder, generation)
        await maybe_await(
            store.leases.update_one(held, {"$set": {"sessions": [session.session_id]}})
        )
    return True


async def _fence(store: Store, generation: int, patience_ms: int) -> bool:
    """From this write on, every earlier holder's commit fails."""
    position = {"_id": "position"}
    update = {"$max": {"generation": generation}}
    try:
        await maybe_await(
            store.control.find_one_and_update(position, update, maxTimeMS=patience_ms)
        )
    except OperationFailure as error:
        if error.code != Code.MAX_TIME_EXPIRED:
            raise
        return False
    return True


async def _kill(store: Store, sessions: list[Document]) -> None:
    # With an empty list, the command would end every session of this user.
    if sessions:
        try:
            await maybe_await(store.client.admin.command("killSessions", sessions))
        except OperationFailure as error:
            # Some hosted servers refuse the command. The transaction then ends at its lifetime.
            log.warning("cannot end an earlier leader's transaction", extra={"error": str(error)})


def _held(holder: str, generation: int) -> Document:
    return {**_LEASE, "holder": holder, "generation": generation}


async def renew(store: Store, holder: str, generation: int) -> bool:
    held = _held(holder, generation)
    result = await maybe_await(
        store.leases.update_one(held, [{"$set": {"expires_at": _expiry(store)}}])
    )
    return bool(result.matched_count)


async def release(store: Store, holder: str, generation: int) -> None:
    held = _held(holder, generation)
    await maybe_await(store.leases.update_one(held, {"$unset": {"expires_at": "", "sessions": ""}}))


async def current_holder(store: Store) -> str | None:
    held = {**_LEASE, "$expr": {"$gt": ["$expires_at", "$$NOW"]}}
    lease = await maybe_await(store.leases.find_one(held))
    return lease and str(lease["holder"])
