"""What a sample of a collection says of a rollup that has yet to be built."""

from collections import Counter
from collections.abc import Collection as Several
from typing import Any, NamedTuple

from pymongo.collection import Collection

from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document, listed
from truetally.rollup.conditions import joined
from truetally.rollup.definition import Sampled
from truetally.rollup.deltas import Delta
from truetally.rollup.expressions import has_type
from truetally.rollup.labels import has_several
from truetally.rollup.shape import Branch, Shape
from truetally.rollup.times import UNBUCKETED_SLOT, Grain
from truetally.source.rollups.counts import Counts
from truetally.source.rollups.reads import chunks_of, id_of, read_raw

_DOCUMENTS = 5_000
# A field with no more distinct values than this never makes a rollup much larger.
_HANDFUL = 50


class Estimate(NamedTuple):
    """Rows by grain, where None stands for those with no bucket. A set's member is half a row."""

    rows: dict[Grain | None, int]
    usual_types: tuple[Any, ...] | None


async def sample_fields(collection: Collection[Document], paths: Several[str]) -> Sampled:
    if not paths:
        return Sampled()
    is_present = {"$gt": ["$_id", None]}
    summary = {
        "_id": None,
        "distinct": {"$sum": 1},
        "present": {"$sum": {"$cond": [is_present, "$n", 0]}},
        "dates": {"$sum": {"$cond": [has_type("$_id", "date"), "$n", 0]}},
    }
    facets = {
        f"f{place}": [{"$group": {"_id": f"${path}", "n": {"$sum": 1}}}, {"$group": summary}]
        for place, path in enumerate(paths)
    }
    [found] = await listed(
        collection.aggregate([{"$sample": {"size": _DOCUMENTS}}, {"$facet": facets}])
    )
    seen = {path: it[0] for path, it in zip(paths, found.values(), strict=True) if it}
    return Sampled(
        dates=tuple(path for path, it in seen.items() if 2 * it["dates"] > it["present"]),
        few_valued=tuple(path for path, it in seen.items() if 10 * it["distinct"] <= it["present"]),
        many_valued=tuple(
            path for path, it in seen.items() if it["distinct"] > max(_HANDFUL, it["present"] / 4)
        ),
    )


async def is_absent(collection: Collection[Document], path: str) -> bool:
    stages: list[Document] = [
        {"$sample": {"size": _DOCUMENTS}},
        {"$match": {path: {"$exists": True}}},
    ]
    return not await listed(collection.aggregate([*stages, {"$count": "documents"}]))


async def has_varying_label(
    collection: Collection[Document], shape: Shape, branch: Branch, label: str
) -> bool:
    grouping = branch.grouping
    values = grouping.accumulators[branch.outputs.index(label)].argument
    stages: list[Document] = [
        {"$sample": {"size": _DOCUMENTS}},
        {"$match": joined([*shape.conditions, *branch.ranges])},
        *grouping.stages,
        {"$group": {"_id": grouping.key, "values": {"$addToSet": values}}},
        {"$match": {"$expr": has_several("values")}},
        {"$count": "groups"},
    ]
    return bool(await listed(collection.aggregate(stages)))


async def estimate(counts: Counts, documents: int, at: ClusterTime) -> Estimate:
    stages: list[Document] = [{"$sample": {"size": _DOCUMENTS}}, {"$project": {"_id": 1}}]
    sample = {bytes(it.raw): id_of(it) for it in await read_raw(counts.source, stages, at)}
    delta = Delta(counts.layout)
    for ids in chunks_of(list(sample.values())):
        delta.add(await counts.of_ids(ids, counts.stored_at(at)))
    rows: dict[Grain | None, list[int]] = {}
    members: dict[Grain | None, list[int]] = {}
    types: Counter[tuple[Any, ...]] = Counter()
    for key, change in delta.changes():
        grain = Grain(key.slot >> 50) if key.slot > UNBUCKETED_SLOT else None
        rows.setdefault(grain, []).append(change.count)
        types[change.types] += 1
        accumulators = counts.layout.definition.groupings[key.grouping].accumulators
        for accumulator, values in zip(accumulators, change.values, strict=False):
            if accumulator.operator == "$addToSet":
                members.setdefault(grain, []).extend(values.values())
    scale = max(documents / max(len(sample), 1), 1)
    totals = {
        grain: _distinct(seen, scale) + _distinct(members.get(grain, []), scale) // 2
        for grain, seen in rows.items()
    }
    return Estimate(totals, types.most_common(1)[0][0] if types else None)


def _distinct(occurrences: list[int], scale: float) -> int:
    """Chao's estimate of how many there are in all, from those that were seen once and twice."""
    once, twice = occurrences.count(1), occurrences.count(2)
    unseen = min(once * (once - 1) / (2 * (twice + 1)), once * (scale - 1))
    return len(occurrences) + int(unseen)
