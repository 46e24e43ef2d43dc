"""The projector's lease: one for the database, whatever catalogues and rollups it has."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from pymongo.errors import DuplicateKeyError, ExecutionTimeout

from truetally.mongo import lease
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store import position
from truetally.store.store import DatabaseStore

_LEASE = {"_id": "lease"}
# The rest of a lease period is the successor's, to notice the expiry and take over.
_HELD_SHARE = 0.8
# A dead leader's session is remembered until a successor is past it. In a crash loop, many
# successors die before that.
_SESSIONS_KEPT = 1_000


class Holder(NamedTuple):
    """`catalogues` are the prefixes of those that it folds. A command holds the lease briefly."""

    name: str
    catalogues: Sequence[str] = ()
    is_daemon: bool = False

    def may_take_from(self, other: Holder) -> bool:
        """A command does not wait for a daemon that could never do its job."""
        is_unserved = other.is_daemon and not set(self.catalogues) <= set(other.catalogues)
        return other.name == self.name or (is_unserved and not self.is_daemon)


async def read_holder(store: DatabaseStore) -> Holder | None:
    held = {**_LEASE, "$expr": {"$not": lease.HAS_EXPIRED}}
    found = await maybe_await(store.projector.find_one(held))
    return Holder(found["holder"], found["catalogues"], found["is_daemon"]) if found else None


async def current_holder(store: DatabaseStore) -> str | None:
    holder = await read_holder(store)
    return holder.name if holder else None


async def acquire(store: DatabaseStore, holder: Holder, session: Session) -> int | None:
    """Takes the lease if it can be had, and returns the new fencing token.

    `session` is the one that the holder runs its transactions in. It is recorded here, where no
    transaction writes, so that a successor can end a transaction that the holder died in.
    """
    current = await read_holder(store)
    if current and not holder.may_take_from(current):
        return None
    with suppress(DuplicateKeyError):
        vacant = {"$setOnInsert": {"holder": None}}
        await maybe_await(store.projector.update_one(_LEASE, vacant, upsert=True))
    # Counting from 1 again after a drop would repeat the token of a leader that still runs.
    above = {"$max": [(await position.read_position(store)).fencing_token, {"$toLong": "$$NOW"}]}
    sessions = {"$concatArrays": [{"$ifNull": ["$sessions", []]}, [session.session_id]]}
    fields = {
        **lease.taking(_held_seconds(store), above),
        "holder": {"$literal": holder.name},
        "catalogues": {"$literal": list(holder.catalogues)},
        "is_daemon": holder.is_daemon,
        "sessions": {"$slice": [sessions, -_SESSIONS_KEPT]},
    }
    free: Document = {"holder": current.name} if current else {"$expr": lease.HAS_EXPIRED}
    taken = await lease.update(store.projector, {**_LEASE, **free}, fields)
    return taken["generation"] if taken and await _take_over(store, taken, session) else None


async def _take_over(store: DatabaseStore, taken: Document, session: Session) -> bool:
    earlier = [it for it in taken["sessions"] if it != session.session_id]
    fence = partial(position.fence, store, taken["generation"])
    try:
        await lease.despite_transactions(store.projector, earlier, fence)
    except ExecutionTimeout:
        return False  # The holder's next election takes it up again.
    # A driver reuses session ids, so a later kill could hit unrelated work.
    fields = {"sessions": [session.session_id], "expires_at": lease.expiry(_held_seconds(store))}
    return await lease.update(store.projector, _held(taken["generation"]), fields) is not None


async def renew(store: DatabaseStore, fencing_token: int) -> bool:
    renewed = await lease.renew(store.projector, _held(fencing_token), _held_seconds(store))
    return renewed is not None


async def release(store: DatabaseStore, fencing_token: int) -> None:
    await lease.release(store.projector, _held(fencing_token), sessions=[])


def _held(fencing_token: int) -> Document:
    return {**_LEASE, "generation": fencing_token}


def _held_seconds(store: DatabaseStore) -> float:
    return store.config.lease_seconds * _HELD_SHARE
