"""Transactions with the retries that the driver specification asks for."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from pymongo import ReadPreference, WriteConcern
from pymongo.errors import OperationFailure, PyMongoError, WriteConcernError
from pymongo.read_concern import ReadConcern

from truetally.core.errors import CommitUnknown
from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.failures import Code, code_of, is_transient
from truetally.mongo.queries import Session
from truetally.mongo.retry import retrying

_SNAPSHOT = ReadConcern("snapshot")
# The server's lifetime limit can be set no lower.
_SHORTEST_LIFETIME_SECONDS = 1.0
# How a transaction fails that outlived the limit, or that the cache could not hold.
_OUTGROWN = {Code.NO_SUCH_TRANSACTION, Code.TRANSACTION_EXCEEDED_LIFETIME, Code.WRITE_CONFLICT}


@dataclass(frozen=True)
class Transactions:
    """A commit is asked for again until the write concern's `wtimeout` has passed."""

    driver: Driver
    write_concern: WriteConcern
    retry_seconds: float
    on_retry: Callable[[], None]
    on_unknown_commit: Callable[[], None]

    async def run[T](
        self, work: Callable[[Session], Awaitable[T]], session: Session, can_shrink: bool
    ) -> T:
        """`work` may run several times, so it must have no effect outside the session.

        The server calls it transient when it aborts a transaction for its age. With `can_shrink`,
        long work that is aborted twice raises an error for which `is_too_large` holds.
        """
        outgrown = 0

        async def attempt() -> T:
            nonlocal outgrown
            started = time.monotonic()
            try:
                return await self._attempt(work, session)
            except PyMongoError as error:
                was_long = time.monotonic() - started >= _SHORTEST_LIFETIME_SECONDS
                outgrown += was_long and code_of(error) in _OUTGROWN
                if can_shrink and outgrown > 1:
                    raise OperationFailure(
                        "the transaction takes too long", Code.TRANSACTION_EXCEEDED_LIFETIME
                    ) from error
                raise

        return await retrying(self.driver, attempt, self._may_run_again, self.retry_seconds)

    def _may_run_again(self, error: PyMongoError) -> bool:
        if is_transient(error):
            self.on_retry()
        return is_transient(error)

    async def _attempt[T](self, work: Callable[[Session], Awaitable[T]], session: Session) -> T:
        try:
            await maybe_await(
                session.start_transaction(_SNAPSHOT, self.write_concern, ReadPreference.PRIMARY)
            )
            result = await work(session)
            await self._commit(session)
            return result
        finally:
            if session.in_transaction:
                with suppress(PyMongoError):
                    await maybe_await(session.abort_transaction())

    async def _commit(self, session: Session) -> None:
        async def commit() -> None:
            try:
                await maybe_await(session.commit_transaction())
            except PyMongoError as error:
                if _is_unknown(error):
                    self.on_unknown_commit()
                raise

        seconds = self.write_concern.document["wtimeout"] / 1000
        try:
            await retrying(self.driver, commit, _may_ask_again, seconds)
        except PyMongoError as error:
            if not _is_unknown(error):
                raise
            raise CommitUnknown(
                "MongoDB did not confirm the commit: a majority of its members may be away. "
                "Repeat the write with the same operation id: it takes effect once."
            ) from error


def _is_unknown(error: PyMongoError) -> bool:
    # A write concern that can never be met has no label, yet the primary has committed.
    return _has_label(error) or isinstance(error, WriteConcernError)


def _may_ask_again(error: PyMongoError) -> bool:
    return _has_label(error) and code_of(error) != Code.MAX_TIME_EXPIRED


def _has_label(error: PyMongoError) -> bool:
    return error.has_error_label("UnknownTransactionCommitResult")
