"""Transactions with the retries that the driver specification asks for."""

import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from pymongo import ReadPreference, WriteConcern
from pymongo.errors import OperationFailure, PyMongoError, WriteConcernError
from pymongo.read_concern import ReadConcern

from truetally.core.errors import CommitUnknown
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import Code, code_of, is_transient
from truetally.mongo.queries import Session
from truetally.store import metrics
from truetally.store.store import Store

T = TypeVar("T")

_SNAPSHOT = ReadConcern("snapshot")
_MAJORITY = WriteConcern("majority")
# The server's lifetime limit can be set no lower.
_SHORTEST_LIFETIME_SECONDS = 1.0
# How a transaction fails that outlived the limit, or that the cache could not hold.
_OUTGROWN = {Code.NO_SUCH_TRANSACTION, Code.TRANSACTION_EXCEEDED_LIFETIME, Code.WRITE_CONFLICT}


async def transact(
    store: Store,
    work: Callable[[Session], Awaitable[T]],
    session: Session | None = None,
    *,
    can_shrink: bool = False,
) -> T:
    """`work` may run several times, so it must have no effect outside the session.

    The server calls it transient when it aborts a transaction for its age. With `can_shrink`,
    long work that is aborted twice raises an error for which `is_too_large` holds.
    """
    if session is None:
        session = store.client.start_session()
        try:
            return await transact(store, work, session, can_shrink=can_shrink)
        finally:
            await maybe_await(session.end_session())
    deadline = time.monotonic() + store.config.transaction_retry_seconds
    attempt = outgrown = 0
    while True:
        started = time.monotonic()
        try:
            return await _attempt(store, work, session, deadline)
        except PyMongoError as error:
            if not is_transient(error):
                raise
            now = time.monotonic()
            if code_of(error) in _OUTGROWN and now - started >= _SHORTEST_LIFETIME_SECONDS:
                outgrown += 1
                if can_shrink and (outgrown > 1 or now > deadline):
                    raise OperationFailure(
                        "the transaction takes too long", Code.TRANSACTION_EXCEEDED_LIFETIME
                    ) from error
            if now > deadline:
                raise
        metrics.RETRIES.inc()
        attempt += 1
        await store.driver.sleep(random.random() * min(0.002 * 1.5 ** min(attempt, 20), 0.25))


async def _attempt(
    store: Store, work: Callable[[Session], Awaitable[T]], session: Session, deadline: float
) -> T:
    await maybe_await(session.start_transaction(_SNAPSHOT, _MAJORITY, ReadPreference.PRIMARY))
    try:
        result = await work(session)
    except BaseException:
        with suppress(PyMongoError):
            await maybe_await(session.abort_transaction())
        raise
    await _commit(store, session, deadline)
    return result


async def _commit(store: Store, session: Session, deadline: float) -> None:
    while True:
        try:
            await maybe_await(session.commit_transaction())
            return
        except PyMongoError as error:
            may_ask_again = error.has_error_label("UnknownTransactionCommitResult")
            # A write concern that can never be met has no label, yet the primary has committed.
            if not may_ask_again and not isinstance(error, WriteConcernError):
                raise
            metrics.UNKNOWN_COMMITS.inc()
            is_late = code_of(error) == Code.MAX_TIME_EXPIRED or time.monotonic() > deadline
            if is_late or not may_ask_again:
                raise CommitUnknown(
                    "MongoDB did not say whether the write committed. Repeat it with the same "
                    "operation id: it takes effect once."
                ) from error
            await store.driver.sleep(0.05)
