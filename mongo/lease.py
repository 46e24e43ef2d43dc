"""A lease held in a document's `generation` and `expires_at`.

Expiry is by the server's clock, and only decides when another may take over. Safety rests on the
generation, a fencing token that every write of the holder must match.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pymongo import ReturnDocument
from pymongo.collection import Collection
from pymongo.errors import ExecutionTimeout, OperationFailure, WTimeoutError

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document

log = logging.getLogger("truetally.lease")


HAS_EXPIRED: Document = {"$lte": ["$expires_at", "$$NOW"]}

# Each also covers the wait for a majority, which may be far away.
_PATIENCE_MS = (250, 500, 1_000, 2_000)


def expiry(seconds: float) -> Document:
    return {"$add": ["$$NOW", int(seconds * 1000)]}


def taking(seconds: float, above: object = 0) -> Document:
    """The `$set` stage that starts a generation later than the stored one and than `above`."""
    return {
        "generation": {"$add": [{"$max": ["$generation", above]}, 1]},
        "expires_at": expiry(seconds),
    }


async def update(
    collection: Collection[Document], selector: Document, fields: Document, **options: Any
) -> Document | None:
    """The document after a `$set` stage, or None if the selector no longer matches it."""
    found: Document | None = await maybe_await(
        collection.find_one_and_update(
            selector, [{"$set": fields}], return_document=ReturnDocument.AFTER, **options
        )
    )
    return found


async def renew(
    collection: Collection[Document], held: Document, seconds: float
) -> Document | None:
    """`held` selects the document in the holder's own generation."""
    return await update(collection, held, {"expires_at": expiry(seconds)})


async def release(collection: Collection[Document], held: Document, **fields: object) -> None:
    await update(collection, held, {"expires_at": "$$NOW", **fields})


async def despite_transactions[T](
    collection: Collection[Document],
    sessions: Sequence[Document],
    write: Callable[[int], Awaitable[T]],
) -> T:
    """Runs `write(max_time_ms)`, and ends the earlier holders' sessions if they block it.

    A holder that died in a transaction would keep its locks for a minute. Raises ExecutionTimeout
    if the write stays blocked. `write` must bear repeating after it has taken effect.
    """
    for patience_ms in _PATIENCE_MS:
        try:
            return await write(patience_ms)
        except ExecutionTimeout:
            await _end(collection, sessions)
        except WTimeoutError:
            continue  # It got through, and only the majority was slow.
    return await write(2 * _PATIENCE_MS[-1])


async def _end(collection: Collection[Document], sessions: Sequence[Document]) -> None:
    # With an empty list, the command would end every session of this user.
    if sessions:
        try:
            await maybe_await(collection.database.client.admin.command("killSessions", sessions))
        except OperationFailure as error:
            # Some hosted servers refuse the command. The transaction then ends at its lifetime.
            log.warning("cannot end an earlier holder's transaction", extra={"error": str(error)})
