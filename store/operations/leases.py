"""An operation's lease. Expiry is by the server's clock; safety rests on the generation alone."""

from contextlib import suppress
from uuid import uuid4

from pymongo import ReturnDocument
from pymongo.errors import ExecutionTimeout, OperationFailure

from truetally.core.errors import LeaseLost
from truetally.core.operation_states import STEPS, Step
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store.operations.records import HAS_EXPIRED, IS_UNFINISHED, records
from truetally.store.store import Store

_BLOCKED_MS = 1_000


def lease_fields(seconds: float, session: Session | None) -> Document:
    """The `$set` stage that starts a new generation. `session` is the one that its worker uses."""
    return {
        "generation": {"$add": [{"$ifNull": ["$generation", 0]}, 1]},
        "token": {"$literal": uuid4().hex},
        "session": {"$literal": session and session.session_id},
        "expires_at": _expiry(seconds),
    }


def _expiry(seconds: float) -> Document:
    return {"$add": ["$$NOW", int(seconds * 1000)]}


def _held(record: Document) -> Document:
    return {"_id": record["_id"], "generation": record["generation"], **IS_UNFINISHED}


async def take_over(
    store: Store, seen: Document, seconds: float, session: Session | None, if_expired: bool = False
) -> Document | None:
    """Supersedes the worker of `seen`. None if it has finished, or another took over first."""
    selector = {**_held(seen), **({"$expr": HAS_EXPIRED} if if_expired else {})}
    update = [{"$set": lease_fields(seconds, session)}]
    while True:
        try:
            taken: Document | None = await maybe_await(
                records(store).find_one_and_update(
                    selector, update, return_document=ReturnDocument.AFTER, maxTimeMS=_BLOCKED_MS
                )
            )
            return taken
        except ExecutionTimeout:
            # A worker that died inside a batch would hold the record for a minute or more.
            await _end_transaction(store, seen["session"])


async def _end_transaction(store: Store, session_id: Document | None) -> None:
    # Where the command is refused, the transaction ends at its lifetime.
    if session_id:
        with suppress(OperationFailure):
            await maybe_await(store.client.admin.command("killSessions", [session_id]))


async def renew(store: Store, record: Document) -> Document | None:
    """The record as it is now, or None once this generation has ended."""
    update = [{"$set": {"expires_at": _expiry(store.config.operation_lease_seconds)}}]
    renewed: Document | None = await maybe_await(
        records(store).find_one_and_update(
            _held(record), update, return_document=ReturnDocument.AFTER
        )
    )
    return renewed


async def let_go(store: Store, record: Document) -> None:
    """Ends the lease early, so that recovery need not wait for it."""
    update = [{"$set": {"expires_at": "$$NOW", "session": None}}]
    await maybe_await(records(store).update_one(_held(record), update))


async def take_step(
    store: Store, session: Session, record: Document, step: Step, **fields: object
) -> Document:
    """The first write of each of an operation's transactions. Returns the new record."""
    allowed, state = STEPS[step]
    changes = {name: {"$literal": value} for name, value in fields.items()}
    changes["expires_at"] = _expiry(store.config.operation_lease_seconds)
    stepped: Document | None = await maybe_await(
        records(store).find_one_and_update(
            {**_held(record), "state": {"$in": list(allowed)}},
            [{"$set": {**changes, "state": state or "$state"}}],
            return_document=ReturnDocument.AFTER,
            session=session,
        )
    )
    if stepped is None:
        raise superseded(record)
    return stepped


def superseded(record: Document) -> LeaseLost:
    return LeaseLost(
        f"The operation {record['_id']!r:.80} was taken over, aborted or finished elsewhere, so "
        "this worker stopped. `truetally operations list` shows its state."
    )
