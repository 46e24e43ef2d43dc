"""What kind of collection a name stands for, and its size and indexes."""

from typing import NamedTuple

from pymongo.collection import Collection
from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, listed


class Description(NamedTuple):
    kind: str  # collection, missing, view, timeseries or capped
    collation: Document | None = None


class Size(NamedTuple):
    documents: int
    bytes: int  # of the documents before compression


async def describe(collection: Collection[Document]) -> Description:
    found = await listed(collection.database.list_collections(filter={"name": collection.name}))
    if not found:
        return Description("missing")
    options = found[0].get("options", {})
    kind = "capped" if options.get("capped") else found[0]["type"]
    return Description(kind, options.get("collation"))


async def size_of(collection: Collection[Document]) -> Size:
    """An estimate from the collection's metadata."""
    local = collection.with_options(read_concern=ReadConcern("local"))
    try:
        shards = await listed(local.aggregate([{"$collStats": {"storageStats": {}}}]))
    except OperationFailure:  # it is missing, or this user may only read it
        return Size(await maybe_await(local.estimated_document_count()), 0)
    statistics = [it["storageStats"] for it in shards]
    return Size(*(int(sum(it.get(name, 0) for it in statistics)) for name in ("count", "size")))


async def index_paths(collection: Collection[Document]) -> list[list[str]]:
    """The paths of each index that any query can use."""
    return [
        [path for path, kind in index["key"].items() if not isinstance(kind, str)]
        for index in await listed(collection.list_indexes())
        if not (index.get("hidden") or index.get("partialFilterExpression"))
    ]
