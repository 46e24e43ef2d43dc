"""The projector's lease. Expiry is by the server's clock; safety rests on the generation alone."""

from contextlib import suppress

from pymongo import ReturnDocument
from pymongo.errors import DuplicateKeyError, OperationFailure

from truetally.store.driver import done
from truetally.store.failures import Code, is_denied
from truetally.store.store import Document, Session, Store

_LEASE = {"_id": "projector"}
_FENCE_MS = 500
# Killed leaders' sessions are remembered through this many takeovers.
_SESSIONS_KEPT = 4


def _expiry(store: Store) -> Document:
    return {"$add": ["$$NOW", int(store.config.lease_seconds * 1000)]}


async def acquire(store: Store, holder: str, session: Session) -> int | None:
    """Takes the lease if it is free, and returns the new generation.

    `session` is the one that the holder runs its transactions in. It is recorded here, where no
    transaction writes, so that a successor can end a transaction that the holder died in.
    """
    position = await done(store.control.find_one({"_id": "position"})) or {}
    with suppress(DuplicateKeyError):
        await done(store.leases.update_one(_LEASE, {"$setOnInsert": {"generation": 0}}, True))
    sessions = {"$concatArrays": [{"$ifNull": ["$sessions", []]}, [session.session_id]]}
    taken = {
        "holder": {"$literal": holder},
        "generation": {"$add": [{"$max": ["$generation", position.get("generation", 0)]}, 1]},
        "expires_at": _expiry(store),
        "sessions": {"$slice": [sessions, -_SESSIONS_KEPT]},
    }
    free = {**_LEASE, "$expr": {"$lte": ["$expires_at", "$$NOW"]}}
    lease = await done(
        store.leases.find_one_and_update(
            free, [{"$set": taken}], return_document=ReturnDocument.AFTER
        )
    )
    if lease is None:
        return None
    generation: int = lease["generation"]
    earlier = [it for it in lease["sessions"] if it != session.session_id]
    while not await _fence(store, generation):
        if not await renew(store, holder, generation):
            return None
        await _kill(store, earlier)
    return generation


async def _fence(store: Store, generation: int) -> bool:
    """From this write on, every earlier holder's commit fails."""
    position = {"_id": "position"}
    update = {"$max": {"generation": generation}}
    try:
        await done(store.control.find_one_and_update(position, update, maxTimeMS=_FENCE_MS))
    except OperationFailure as error:
        if error.code != Code.MAX_TIME_EXPIRED:
            raise
        return False
    return True


async def _kill(store: Store, sessions: list[Document]) -> None:
    # With an empty list, the command would end every session of this user.
    if sessions:
        try:
            await done(store.client.admin.command("killSessions", sessions))
        except OperationFailure as error:
            if not is_denied(error):
                raise


async def renew(store: Store, holder: str, generation: int) -> bool:
    held = {**_LEASE, "holder": holder, "generation": generation}
    result = await done(store.leases.update_one(held, [{"$set": {"expires_at": _expiry(store)}}]))
    return bool(result.matched_count)


async def release(store: Store, holder: str, generation: int) -> None:
    held = {**_LEASE, "holder": holder, "generation": generation}
    await done(store.leases.update_one(held, {"$unset": {"expires_at": "", "sessions": ""}}))


async def current_holder(store: Store) -> str | None:
    held = {**_LEASE, "$expr": {"$gt": ["$expires_at", "$$NOW"]}}
    lease = await done(store.leases.find_one(held))
    return lease and str(lease["holder"])
