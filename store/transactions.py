"""Runs a transaction under a store's limits."""

from collections.abc import Awaitable, Callable

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Session
from truetally.store.store import DatabaseStore


async def transact[T](
    store: DatabaseStore,
    work: Callable[[Session], Awaitable[T]],
    session: Session | None = None,
    *,
    can_shrink: bool = False,
) -> T:
    """In `session`, or in one of its own. See `Transactions.run`."""
    if session is not None:
        return await store.transactions.run(work, session, can_shrink)
    session = store.client.start_session()
    try:
        return await store.transactions.run(work, session, can_shrink)
    finally:
        await maybe_await(session.end_session())
