"""Whether a rollup's collections can be kept current, and the indexes that its reads need."""

import json

from pymongo.database import Database

from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.rollup.conditions import Kind, tests_in
from truetally.rollup.definition import Definition
from truetally.rollup.dependencies import joins, key_fields
from truetally.rollup.extremes import EXTREMES
from truetally.source.rollups.description import describe, index_paths

_OBSTACLES = {
    "view": "is a view, which has no change stream. Make the rollup on the collection behind it, "
    "with the view's stages in front",
    "timeseries": "is a time-series collection, which has no change stream. Let the pipeline run "
    "live, or keep the data in an ordinary collection",
    "capped": "is a capped collection, which cannot be read at a snapshot. Let the pipeline run "
    "live, or use an ordinary collection with a TTL index",
}


def obstacle(database: Database[Document], definition: Definition) -> str | None:
    """A missing collection is none: it counts as empty until it is made."""
    for name in (definition.collection, *definition.joined_collections):
        if text := _OBSTACLES.get(run_sync(describe(database[name])).kind):
            return f"{name!r} {text}."
    return None


def index_advice(database: Database[Document], definition: Definition) -> list[str]:
    source = definition.collection
    tests = [test for condition in definition.shape.conditions for test in tests_in(condition)]
    pinned = {test.path for test in tests if test.kind is Kind.EQUALITY}
    # By collection and the paths of which any will do, what happens without an index.
    needs: dict[tuple[str, tuple[str, ...]], str] = {}
    for path in definition.times[:1]:
        needs[source, (path,)] = f"an answer scans {source!r} for the ends of its time range"
    for join in joins(definition):
        needs[join.collection, (join.foreign_field,)] = f"each $lookup scans {join.collection!r}"
        if not join.earlier:
            needs[source, (join.local_field,)] = f"a change in {join.collection!r} scans {source!r}"
    for grouping in () if definition.times else definition.groupings:
        paths = (*key_fields(grouping).values(), *definition.dimensions)
        if paths and any(it.operator in EXTREMES for it in grouping.accumulators):
            needs[source, paths] = f"deleting a group's best values scans {source!r} for the next"

    def is_indexed(collection: str, paths: tuple[str, ...]) -> bool:
        may_lead = pinned if paths == definition.times[:1] else set()
        return any(
            path in paths and may_lead.issuperset(index[:place])
            for index in run_sync(index_paths(database[collection]))
            for place, path in enumerate(index)
        )

    return [
        f"Without an index on {paths[0]}, {consequence}. Create it with "
        f"db.getCollection({json.dumps(collection)}).createIndex({json.dumps({paths[0]: 1})})."
        for (collection, paths), consequence in needs.items()
        if not is_indexed(collection, paths)
    ]
