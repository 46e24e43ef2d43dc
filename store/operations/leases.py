"""An operation's lease, which is held in its record."""

from uuid import uuid4

from pymongo.errors import ExecutionTimeout

from truetally.core.errors import LeaseLost
from truetally.core.operation_states import STEPS, Step
from truetally.mongo import lease
from truetally.mongo.queries import Document, Session
from truetally.mongo.retry import retrying
from truetally.store.operations.records import IS_UNFINISHED, Record, records
from truetally.store.store import Store


def lease_fields(seconds: float, session: Session | None) -> Document:
    """The `$set` stage that starts a new generation. `session` is the one that its worker uses."""
    return {
        **lease.taking(seconds),
        "token": {"$literal": uuid4().hex},
        "session": {"$literal": session and session.session_id},
    }


def _held(record: Record) -> Document:
    return {"_id": record.id, "generation": record["generation"], **IS_UNFINISHED}


async def take_over(
    store: Store, seen: Record, seconds: float, session: Session | None, if_expired: bool = False
) -> Record | None:
    """Supersedes the worker of `seen`. None if it has finished, or another took over first."""
    free = {**_held(seen), **({"$expr": lease.HAS_EXPIRED} if if_expired else {})}
    fields, sessions = lease_fields(seconds, session), [seen["session"]] if seen.has_worker else []
    # An earlier try may have taken it, with no word from the majority.
    ours = {"token": fields["token"]["$literal"], **IS_UNFINISHED}
    selector = {"_id": seen.id, "$or": [free, ours]}

    async def take(max_time_ms: int) -> Document | None:
        return await lease.update(records(store), selector, fields, maxTimeMS=max_time_ms)

    # Where the worker's session cannot be ended, its transaction ends at its lifetime.
    taken = await retrying(
        store.driver,
        lambda: lease.despite_transactions(records(store), sessions, take),
        lambda error: isinstance(error, ExecutionTimeout),
    )
    return None if taken is None else Record(taken)


async def renew(store: Store, record: Record) -> Record | None:
    """The record as it is now, or None once this generation has ended."""
    renewed = await lease.renew(records(store), _held(record), store.config.operation_lease_seconds)
    return None if renewed is None else Record(renewed)


async def let_go(store: Store, record: Record) -> None:
    """Ends the lease early, so that recovery need not wait for it."""
    await lease.release(records(store), _held(record), session=None)


async def take_step(
    store: Store, session: Session, record: Record, step: Step, **fields: object
) -> Record:
    """The first write of each of an operation's transactions. Returns the new record."""
    allowed, state = STEPS[step]
    changes: Document = {name: {"$literal": value} for name, value in fields.items()}
    changes["state"] = state or "$state"
    changes["expires_at"] = lease.expiry(store.config.operation_lease_seconds)
    selector = {**_held(record), "state": {"$in": list(allowed)}}
    stepped = await lease.update(records(store), selector, changes, session=session)
    if stepped is None:
        raise superseded(record)
    return Record(stepped)


def superseded(record: Record) -> LeaseLost:
    return LeaseLost(
        f"The operation {record.id!r:.80} was taken over, aborted or finished elsewhere, so "
        "this worker stopped. `truetally operations list` shows its state."
    )
