"""The values that a rollup's dimension has, to offer as choices. They need not be current."""

from typing import Any

from truetally.mongo.queries import Document, listed
from truetally.rollup.conditions import joined, rewritten, tests_in
from truetally.rollup.pipelines import Pipeline
from truetally.rollup.times import EARLIEST, UNBUCKETED_SLOT
from truetally.store.rollups.records import Rollup
from truetally.store.store import DatabaseStore

_MAX_ROWS = 200_000
_RECENT_DOCUMENTS = 1_000


async def read_values(
    store: DatabaseStore, rollup: Rollup, field: str, conditions: list[Document], most: int
) -> list[Any] | None:
    """Among the documents that meet the conditions. None if there are more than `most`."""
    # The rows lack what has not been folded yet, which is mostly the latest documents.
    recent: Pipeline = [
        {"$sort": {"_id": -1}},
        {"$limit": _RECENT_DOCUMENTS},
        {"$match": joined(conditions)},
        *_values_at(field),
    ]
    collection, pipeline = rollup.collection, recent
    if rollup.rows:
        union = {"$unionWith": {"coll": rollup.collection, "pipeline": recent}}
        collection, pipeline = rollup.rows, [*_in_rows(rollup, field, conditions), union]
    distinct: Pipeline = [{"$group": {"_id": "$value", "n": {"$sum": 1}}}, {"$limit": most + 1}]
    found = await listed(store.database[collection].aggregate([*pipeline, *distinct]))
    is_whole = len(found) <= most and sum(it["n"] for it in found) < _MAX_ROWS
    return [it["_id"] for it in found] if is_whole else None


def _in_rows(rollup: Rollup, field: str, conditions: list[Document]) -> Pipeline:
    layout = rollup.layout
    # Rows hold only documents that meet the fixed conditions, and cannot be tested for them.
    varying = [
        it
        for it in conditions
        if all(layout.definition.dimension_of(test.path) is not None for test in tests_in(it))
    ]
    slots: list[Document] = [{"slot": {"$lte": UNBUCKETED_SLOT}}]
    slots += [{"slot": {"$gte": it.slot(EARLIEST)}} for it in sorted(layout.grains)[-1:]]
    return [
        {"$match": joined([{"$or": slots}, rewritten(joined(varying), layout.row_path)])},
        {"$match": {"of": {"$exists": True}}},
        {"$limit": _MAX_ROWS},
        *_values_at(layout.row_path(field)),
    ]


def _values_at(path: str) -> Pipeline:
    unwind = {"path": "$value", "preserveNullAndEmptyArrays": True}
    return [{"$project": {"value": f"${path}"}}, {"$unwind": unwind}]
