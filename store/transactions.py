"""Transactions with the retries that the driver specification asks for."""

import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from pymongo import ReadPreference, WriteConcern
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

from truetally.core.errors import CommitUnknown
from truetally.store import metrics
from truetally.store.driver import done
from truetally.store.store import Session, Store

T = TypeVar("T")

_SNAPSHOT = ReadConcern("snapshot")
_MAJORITY = WriteConcern("majority")


async def transact(
    store: Store, work: Callable[[Session], Awaitable[T]], session: Session | None = None
) -> T:
    """`work` may run several times, so it must have no effect outside the session."""
    if session is None:
        session = store.client.start_session()
        try:
            return await transact(store, work, session)
        finally:
            await done(session.end_session())
    deadline = time.monotonic() + store.config.transaction_retry_seconds
    attempt = 0
    while True:
        try:
            return await _attempt(store, work, session, deadline)
        except PyMongoError as error:
            if not error.has_error_label("TransientTransactionError"):
                raise
            if time.monotonic() > deadline:
                raise
        metrics.RETRIES.inc()
        attempt += 1
        await store.driver.sleep(random.random() * min(0.002 * 1.5 ** min(attempt, 20), 0.25))


async def _attempt(
    store: Store, work: Callable[[Session], Awaitable[T]], session: Session, deadline: float
) -> T:
    await done(session.start_transaction(_SNAPSHOT, _MAJORITY, ReadPreference.PRIMARY))
    try:
        result = await work(session)
    except BaseException:
        with suppress(PyMongoError):
            await done(session.abort_transaction())
        raise
    while True:
        try:
            await done(session.commit_transaction())
            return result
        except PyMongoError as error:
            if not error.has_error_label("UnknownTransactionCommitResult"):
                raise
            metrics.UNKNOWN_COMMITS.inc()
            if time.monotonic() > deadline:
                raise CommitUnknown(
                    "MongoDB did not say whether the write committed. Repeat it with the same "
                    "operation id: it takes effect once."
                ) from error
            await store.driver.sleep(0.05)
