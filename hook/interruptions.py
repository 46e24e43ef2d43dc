"""Ends the transaction of a write that was cut short.

A signal handler's exception or a task's cancellation can come between any two steps, the driver's
included. The driver may then take a transaction for ended while the server still holds its locks.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

import pymongo
from pymongo.errors import ConnectionFailure, OperationFailure, PyMongoError

from truetally.core.errors import TruetallyError
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import Code, code_of
from truetally.mongo.queries import Session
from truetally.store.store import Store

log = logging.getLogger("truetally.hook")

# The caller is being stopped, so it must not wait long for a server that is away.
_PATIENCE_SECONDS = 5


def is_interruption(error: BaseException) -> bool:
    return not isinstance(error, TruetallyError | OperationFailure | ConnectionFailure)


async def end_own_transaction(store: Store, session: Session) -> None:
    async def end() -> None:
        await maybe_await(store.client.admin.command("killSessions", [session.session_id]))
        if session.in_transaction:
            await maybe_await(session.abort_transaction())

    await _to_the_end(store, end())


async def spoil_callers_transaction(store: Store, session: Session) -> None:
    """Aborts on the server alone, so that the caller's further writes and its commit all fail.

    After the driver's own abort, they would succeed outside any transaction.
    """

    async def spoil() -> None:
        command = {"abortTransaction": 1, "writeConcern": {"w": 1}}
        await maybe_await(store.client.admin.command(command, session=session))

    await _to_the_end(store, spoil())


async def _to_the_end(store: Store, cleanup: Coroutine[Any, Any, None]) -> None:
    async def attempt() -> None:
        try:
            with pymongo.timeout(_PATIENCE_SECONDS):
                await cleanup
        except PyMongoError as error:
            if code_of(error) != Code.NO_SUCH_TRANSACTION:
                log.warning("cannot end an interrupted transaction", extra={"error": str(error)})

    # A cancel scope cancels every wait inside it again.
    await (attempt() if store.driver.blocking else asyncio.shield(attempt()))
