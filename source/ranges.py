"""Ranges of `_id`, in the server's order over all BSON types."""

from typing import Any, NamedTuple

import bson
from pymongo.collection import Collection

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.ids import RAW, RawId, exact_id
from truetally.mongo.queries import SIMPLE, Document, listed, snapshot_at

# One id, or none for an open end. Any value can be an id, so None cannot mark that.
Bound = list[Any]

# A range ends at the first of this many ids that can be stored and sent back unchanged.
_CANDIDATES = 20


class IdRange(NamedTuple):
    """The ids above `after`, up to and including `through`, under the reading's collation."""

    after: Bound
    through: Bound

    def stages(self) -> list[Document]:
        # A plain `$gt` would match only ids of the bound's own type.
        tests = [{"$gt": ["$_id", {"$literal": it}]} for it in self.after]
        tests += [{"$lte": ["$_id", {"$literal": it}]} for it in self.through]
        return [{"$match": {"$expr": {"$and": tests}}}] if tests else []


EVERYTHING = IdRange([], [])


class IdList(NamedTuple):
    ids: list[Any]

    def stages(self) -> list[Document]:
        return [{"$match": {"_id": {"$in": self.ids}}}]


async def next_range(
    collection: Collection[Document],
    selector: Document,
    after: Bound,
    size: int,
    at: ClusterTime,
    collation: Document | None = SIMPLE,
) -> IdRange:
    """The range of the next `size` matching documents. The last range has an open end.

    Read it under the same collation. With None, that is the collection's own.
    """
    pipeline: list[Document] = [
        {"$match": selector},
        *IdRange(after, []).stages(),
        {"$sort": {"_id": 1}},
        {"$project": {"_id": 1}},
        {"$skip": size - 1},
        {"$limit": _CANDIDATES},
    ]
    options = {**snapshot_at(at), "collation": collation}
    found: list[Any] = await listed(
        collection.with_options(codec_options=RAW).aggregate(pipeline, **options)
    )
    ends = (exact_id(bytes(it.raw), bson.decode(it.raw, CODEC)["_id"]) for it in found)
    return IdRange(after, [it for it in ends if not isinstance(it, RawId)][:1])
