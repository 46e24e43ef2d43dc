"""A pipeline in its four parts: the leading $match, stages before grouping, grouping, the rest."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.rollup import conditions, labels
from truetally.rollup.expressions import is_object, is_plain_path, paths_in, volatile_part
from truetally.rollup.pipelines import Document, Pipeline, signature

_GROUPINGS = ("$group", "$count", "$sortByCount", "$bucket")
_ARGUMENT_TYPES: dict[str, type | tuple[type, ...]] = {
    "$match": dict,
    "$project": dict,
    "$set": dict,
    "$unset": (str, list),
    "$unwind": (str, dict),
    "$replaceWith": object,
    "$lookup": dict,
    "$sort": dict,
}
_LOOKUP_FIELDS = {"from", "localField", "foreignField", "as"}
_ACCUMULATOR_REMEDIES = {
    "$push": "Use $addToSet, or group by the value too and $push in a second $group",
    "$stdDevPop": "Keep the $sum of the values and of their squares, and finish in a $project",
    "$stdDevSamp": "Keep the $sum of the values and of their squares, and finish in a $project",
}

SortOrder = tuple[tuple[str, int], ...]


@dataclass(frozen=True, eq=False)
class Accumulator:
    operator: str
    argument: Any = None
    sort: SortOrder = ()  # of $top and $bottom, or of the $sort before $first and $last

    @cached_property
    def signature(self) -> bytes:
        return signature([self.operator, self.argument, self.sort])


COUNT = Accumulator("$count")


@dataclass(frozen=True, eq=False)
class Grouping:
    stages: Pipeline  # between the leading $match and the grouping
    key: Any
    accumulators: tuple[Accumulator, ...]

    @property
    def key_parts(self) -> list[Any]:
        return list(self.key.values()) if is_object(self.key) else [self.key]

    @property
    def has_constant_key(self) -> bool:
        return not any(True for _ in paths_in(self.key))


@dataclass(frozen=True, eq=False)
class Branch:
    facet: str | None  # its field in the $facet, if there is one
    grouping: Grouping
    outputs: tuple[str, ...]  # the field of each accumulator
    later: Pipeline
    labels: tuple[str, ...]  # outputs that are kept as sets: see `labels`
    ranges: tuple[Document, ...] = ()  # conditions on dates, with which its facet begins


@dataclass(frozen=True, eq=False)
class Shape:
    conditions: list[Document]
    branches: list[Branch]
    after_facet: Pipeline


def shape_of(pipeline: Pipeline) -> Shape:
    """Raises UnsupportedPipeline if no rollup could ever serve it."""
    leading: list[Document] = []
    before: Pipeline = []
    for place, stage in enumerate(pipeline):
        [(name, argument)] = stage.items()
        if name == "$facet":
            return Shape(leading, _facets(before, argument), pipeline[place + 1 :])
        if name in _GROUPINGS:
            return Shape(leading, [_branch(None, before, pipeline[place:])], [])
        stage = _checked(stage)
        if name == "$match" and all("$sort" in earlier for earlier in before):
            leading += conditions.split(argument)
        else:
            before.append(stage)
    raise _no_grouping("The pipeline")


def _facets(before: Pipeline, facets: Any) -> list[Branch]:
    _require(isinstance(facets, dict) and facets, "$facet")
    branches = []
    for facet, stages in facets.items():
        _require(isinstance(stages, list), "$facet")
        _require(all(isinstance(it, dict) and len(it) == 1 for it in stages), "$facet")
        place = next((n for n, it in enumerate(stages) if next(iter(it)) in _GROUPINGS), None)
        if place is None:
            raise _no_grouping(f"The $facet {facet!r}")
        ranges, others = _without_ranges([*before, *map(_checked, stages[:place])])
        branches.append(replace(_branch(facet, others, stages[place:]), ranges=ranges))
    return branches


def _without_ranges(stages: Pipeline) -> tuple[tuple[Document, ...], Pipeline]:
    """Dates that are tested on the source's own documents may change from call to call."""
    ranges: list[Document] = []
    others: Pipeline = []
    for stage in stages:
        if "$match" in stage and all("$match" in it or "$sort" in it for it in others):
            each = conditions.split(stage["$match"])
            ranges += filter(_is_date_range, each)
            if kept := [it for it in each if not _is_date_range(it)]:
                others.append({"$match": conditions.joined(kept)})
        else:
            others.append(stage)
    return tuple(ranges), others


def _is_date_range(condition: Document) -> bool:
    tests = list(conditions.tests_in(condition))
    is_range = (it.kind is conditions.Kind.DATE_RANGE and is_plain_path(it.path) for it in tests)
    return bool(tests) and all(is_range)


def _branch(facet: str | None, before: Pipeline, rest: Pipeline) -> Branch:
    [(name, argument)] = rest[0].items()
    _refuse_volatile(name, argument)
    group, implied = _as_group(name, argument)
    sorts = [place for place, stage in enumerate(before) if "$sort" in stage]
    order = before[sorts[-1]]["$sort"] if sorts else None
    labelled = labels.labels_in(group) if order is None else ()
    group, unpacking = labels.as_sets(group, labelled)
    outputs = tuple(field for field in group if field != "_id")
    accumulators = tuple(_accumulator(group[field], order) for field in outputs)
    # Only $first and $last can tell that there was a $sort, and only of the last one.
    needed = sorts[-1:] if any(it.operator in ("$first", "$last") for it in accumulators) else []
    if needed and any("$unwind" in stage for stage in before[needed[0] :]):
        raise UnsupportedPipeline(
            "$unwind comes between the $sort and its $first or $last. Move the $sort to just "
            "before the grouping."
        )
    stages = [stage for place, stage in enumerate(before) if place in needed or place not in sorts]
    grouping = Grouping(stages, group["_id"], accumulators)
    return Branch(facet, grouping, outputs, unpacking + implied + rest[1:], labelled)


def _as_group(name: str, argument: Any) -> tuple[Document, Pipeline]:
    """The $group and the stages after it that MongoDB itself makes of a grouping stage."""
    if name == "$group":
        _require(isinstance(argument, dict) and "_id" in argument, name)
        return argument, []
    if name == "$count":
        _require(isinstance(argument, str) and argument != "_id", name)
        return {"_id": None, argument: {"$sum": 1}}, [{"$project": {"_id": 0}}]
    if name == "$sortByCount":
        is_path = isinstance(argument, str) and argument.startswith("$")
        _require(is_path or (isinstance(argument, dict) and not is_object(argument)), name)
        return {"_id": argument, "count": {"$sum": 1}}, [{"$sort": {"count": -1}}]
    _require(isinstance(argument, dict) and "groupBy" in argument, name)
    _require(set(argument) <= {"groupBy", "boundaries", "default", "output"}, name)
    value, bounds = argument["groupBy"], argument.get("boundaries")
    output = argument.get("output", {"count": {"$sum": 1}})
    _require(isinstance(bounds, list) and isinstance(output, dict) and "_id" not in output, name)
    cases = [
        {"case": {"$and": [{"$gte": [value, low]}, {"$lt": [value, high]}]}, "then": low}
        for low, high in pairwise(bounds)
    ]
    default = {"default": argument["default"]} if "default" in argument else {}
    return {"_id": {"$switch": {"branches": cases, **default}}, **output}, [{"$sort": {"_id": 1}}]


def _accumulator(written: Any, order: Document | None) -> Accumulator:
    _require(isinstance(written, dict) and len(written) == 1, "$group")
    [(operator, argument)] = written.items()
    if signature(written) in (signature({"$sum": 1}), signature({"$count": {}})):
        return COUNT
    if operator in ("$sum", "$avg", "$min", "$max", "$addToSet"):
        return Accumulator(operator, argument)
    if operator in ("$top", "$bottom"):
        _require(isinstance(argument, dict) and set(argument) == {"output", "sortBy"}, operator)
        return Accumulator(operator, argument["output"], _sort_order(operator, argument["sortBy"]))
    if operator in ("$first", "$last"):
        return Accumulator(operator, argument, _sort_order("$sort", order))
    remedy = _ACCUMULATOR_REMEDIES.get(
        operator, f"Group by the value too, and apply {operator} in a second $group"
    )
    raise UnsupportedPipeline(f"A rollup cannot keep {operator} in its grouping. {remedy}.")


def _sort_order(stage: str, order: Any) -> SortOrder:
    _require(isinstance(order, dict) and order, stage)
    for path, direction in order.items():
        if not is_plain_path(path) or isinstance(direction, bool) or direction not in (1, -1):
            raise UnsupportedPipeline(
                f"{stage} orders by {path!r} in a way that a rollup cannot keep. $set the value "
                "as a field first, and order by that with 1 or -1."
            )
    return tuple((path, int(direction)) for path, direction in order.items())


def _checked(stage: Document) -> Document:
    """A stage before the grouping, with one spelling for stages that have two."""
    [(name, argument)] = stage.items()
    _refuse_volatile(name, argument)
    if name == "$addFields":
        name = "$set"
    elif name == "$replaceRoot":
        _require(isinstance(argument, dict) and set(argument) == {"newRoot"}, name)
        name, argument = "$replaceWith", argument["newRoot"]
    if name not in _ARGUMENT_TYPES:
        raise UnsupportedPipeline(
            f"{name} comes before the grouping, where a rollup cannot keep it current. Move it "
            "after the grouping, or let this pipeline run live."
        )
    _require(isinstance(argument, _ARGUMENT_TYPES[name]), name)
    if name == "$unwind" and isinstance(argument, str):
        argument = {"path": argument}
    if name == "$match":
        _check_match(argument)
    if name == "$lookup":
        _check_lookup(argument)
        argument = dict(sorted(argument.items()))
    return {name: argument}


def _check_match(match: Document) -> None:
    for test in conditions.tests_in(match):
        if not test.path and test.operator:
            raise UnsupportedPipeline(
                f"$match uses {test.operator}, which a rollup cannot keep current. Test the "
                "fields with query operators or $expr instead."
            )


def _check_lookup(lookup: Document) -> None:
    is_simple = set(lookup) == _LOOKUP_FIELDS and isinstance(lookup["from"], str)
    if not is_simple or not all(is_plain_path(lookup[it]) for it in _LOOKUP_FIELDS - {"from"}):
        raise UnsupportedPipeline(
            "A $lookup before the grouping may have only from, localField, foreignField and as, "
            "with no array positions in its paths. Put its pipeline's stages after an $unwind, or "
            "move the $lookup after the grouping."
        )


def _refuse_volatile(stage: str, argument: Any) -> None:
    if part := volatile_part(argument):
        raise UnsupportedPipeline(
            f"{stage} uses {part}, so its result can change while no document does. Pass the "
            "value as a constant, or use it after the grouping."
        )


def _no_grouping(subject: str) -> UnsupportedPipeline:
    return UnsupportedPipeline(
        f"{subject} groups nothing, so there is nothing to roll up. Give it a $group, $count, "
        "$sortByCount or $bucket, or let it run live."
    )


def _require(holds: object, stage: str) -> None:
    if not holds:
        raise InvalidPipeline(f"{stage} is malformed. Check it against MongoDB's manual.")
