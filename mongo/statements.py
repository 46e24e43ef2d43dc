"""Writes to several collections in one transaction, in one round trip where the server can."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from pymongo.collection import Collection
from pymongo.errors import DocumentTooLarge, DuplicateKeyError, OperationFailure, WriteError

from truetally.core.footprint import CODEC
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import Code
from truetally.mongo.queries import Document, Session


class Statement(NamedTuple):
    """One write to one document. For an update, `document` holds the operators."""

    verb: Literal["insert", "update", "replace", "delete"]
    collection: Collection[Document]
    selector: Document
    document: Document


async def has_bulk_write(collection: Collection[Document]) -> bool:
    """Tries a write of nothing. MongoDB 8 has the command, unless it is kept compatible with 7."""
    nothing = Statement("delete", collection, {"_id": {"$in": []}}, {})
    try:
        await _bulk_write([nothing], None, writeConcern={"w": 1})
    except OperationFailure:
        return False
    return True


async def execute(statements: Sequence[Statement], session: Session, together: bool) -> None:
    """`together` needs `has_bulk_write`."""
    if together and len(statements) > 1:
        # The driver refuses an oversized command before it sends it. Each may still fit alone.
        with suppress(DocumentTooLarge):
            return await _bulk_write(statements, session)
    for statement in statements:
        await _execute_one(statement, session)
    return None


async def _execute_one(statement: Statement, session: Session) -> None:
    verb, collection, selector, document = statement
    if verb == "insert":
        await maybe_await(collection.insert_one(document, session=session))
    elif verb == "update":
        await maybe_await(collection.update_one(selector, document, session=session))
    elif verb == "replace":
        await maybe_await(collection.replace_one(selector, document, session=session))
    else:
        await maybe_await(collection.delete_one(selector, session=session))


async def _bulk_write(statements: Sequence[Statement], session: Session, **options: object) -> None:
    # The driver's own `bulk_write` would encode with the client's codec, and wrap the errors.
    command = {
        "bulkWrite": 1,
        "ops": [_operation(index, it) for index, it in enumerate(statements)],
        "nsInfo": [{"ns": it.collection.full_name} for it in statements],
        "errorsOnly": True,
        **options,
    }
    admin = statements[0].collection.database.client.admin
    reply = await maybe_await(admin.command(command, codec_options=CODEC, session=session))
    for fault in reply["cursor"]["firstBatch"]:
        kind = DuplicateKeyError if fault["code"] == Code.DUPLICATE_KEY else WriteError
        raise kind(fault["errmsg"], fault["code"], fault)


def _operation(namespace: int, statement: Statement) -> Document:
    verb, _, selector, document = statement
    if verb == "insert":
        return {"insert": namespace, "document": document}
    if verb == "delete":
        return {"delete": namespace, "filter": selector}
    return {"update": namespace, "filter": selector, "updateMods": document}
