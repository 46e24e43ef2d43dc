"""Reads tenants' settings documents through the catalogue's stages."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from truetally.core.catalogue import Catalogue, Settings
from truetally.core.errors import InvalidSettings
from truetally.core.interruptions import fails_again
from truetally.mongo.queries import SIMPLE, Document, Session, listed
from truetally.source.failures import complaint_about_stages
from truetally.source.stages import settings_stages

# The one field, beside `_id`, of a document on which the stages failed.
_COMPLAINT = "truetally_stages_failed"


async def through_stages[T](
    catalogue: Catalogue, read: Callable[[list[Document]], Awaitable[T]]
) -> T:
    """`read(stages)`. If they fail, it runs again with stages whose result `parsed` refuses."""
    stages = settings_stages(catalogue)
    try:
        return await read(stages)
    except OperationFailure as error:
        if not (stages and (complaint := complaint_about_stages(error))):
            raise
    return await read([{"$project": {_COMPLAINT: {"$literal": complaint}}}])


async def find_settings(
    collection: Collection[Document],
    catalogue: Catalogue,
    tenants: Sequence[str],
    session: Session = None,
) -> list[Document]:
    match = {"$match": {"_id": {"$in": list(map(catalogue.tenant.value, tenants))}}}
    found = await through_stages(
        catalogue,
        lambda stages: listed(collection.aggregate([match, *stages], session, collation=SIMPLE)),
    )
    if len(tenants) > 1 and any(_COMPLAINT in document for document in found):
        alone = [await find_settings(collection, catalogue, [it], session) for it in tenants]
        return [document for documents in alone for document in documents]
    return found


def parsed(declared: Settings[Any], tenant: str, document: Document) -> Any:
    try:
        if _COMPLAINT in document:
            raise ValueError(document[_COMPLAINT])
        return declared.parse(document)
    except Exception as error:  # the catalogue's own code, on another program's document
        if _COMPLAINT not in document and not fails_again(partial(declared.parse, document), error):
            raise
        raise InvalidSettings(
            f"The document {tenant!r} in {declared.collection} cannot be read ({error}). "
            "Correct it."
        ) from error
