"""Which changes matter to a rollup, and filters for the documents that they can affect.

Every filter here chooses a superset. Counting a document that did not change does no harm.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import bson
from bson import Binary, DatetimeMS, DBRef, Decimal128, Int64, ObjectId

from truetally.rollup.conditions import joined, tests_in
from truetally.rollup.definition import Definition
from truetally.rollup.deltas import RowKey
from truetally.rollup.expressions import (
    WHOLE_DOCUMENT,
    failing_on_array,
    is_plain_path,
    is_within,
    overlaps,
    path_of,
    paths_in,
    top_field,
)
from truetally.rollup.pipelines import RAW, Document, Pipeline, signature
from truetally.rollup.shape import Grouping
from truetally.rollup.stages import Carrier
from truetally.rollup.times import UNBUCKETED_SLOT, end_of, start_of

_SCALARS = (str, int, Int64, float, Decimal128, bool, ObjectId, datetime, DatetimeMS, Binary, bytes)


class Join(NamedTuple):
    collection: str
    local_field: str
    foreign_field: str
    earlier: Pipeline  # the stages before it, if they may have computed the local field


def read_fields(definition: Definition) -> dict[str, frozenset[str] | None]:
    """By collection, the top-level fields whose updates can change a row. None means all."""
    tested = [test.path for condition in definition.fixed for test in tests_in(condition)]
    paths = {definition.collection: {*definition.dimensions, *definition.times, *tested}}
    for grouping in definition.groupings:
        paths[definition.collection].update(_paths_read(grouping, 0))
        for place, stage in enumerate(grouping.stages):
            if lookup := stage.get("$lookup"):
                foreign = paths.setdefault(lookup["from"], set())
                foreign.add(lookup["foreignField"])
                foreign.update(_paths_under(lookup["as"], grouping, place + 1))
    return {
        collection: None if WHOLE_DOCUMENT in read else frozenset(map(top_field, read))
        for collection, read in paths.items()
    }


def joins(definition: Definition) -> list[Join]:
    found = (join for grouping in definition.groupings for _, join in _joins_of(grouping))
    return list({signature(join): join for join in found}.values())


def guarded(grouping: Grouping) -> Grouping:
    """The grouping, made to fail on documents that `joined_ids` could not find by an index.

    A filter does not look into an array within an array, but $unwind and then $lookup do.
    """
    stages: Pipeline = []
    direct = [(place, join) for place, join in _joins_of(grouping) if not join.earlier]
    for place, stage in enumerate(grouping.stages):
        stages.append(stage)
        path = _unwound(stage)
        if path and any(place < at and is_within(it.local_field, path) for at, it in direct):
            stages.append({"$match": {"$expr": failing_on_array(path, True)}})
    return Grouping(stages, grouping.key, grouping.accumulators)


def _joins_of(grouping: Grouping) -> Iterator[tuple[int, Join]]:
    for place, stage in enumerate(grouping.stages):
        if lookup := stage.get("$lookup"):
            local, earlier = lookup["localField"], grouping.stages[:place]
            computing = [] if _is_stored(local, earlier) else earlier
            yield place, Join(lookup["from"], local, lookup["foreignField"], computing)


def joined_ids(join: Join, foreign_documents: Iterable[Document]) -> Pipeline:
    """The `_id` of each source document that may join one of these."""
    names = join.foreign_field.split(".")
    values = {signature(it): it for each in foreign_documents for it in _values(each, names)}
    local, scalars = join.local_field, [it for it in values.values() if type(it) in _SCALARS]
    tests: list[Document] = [{local: {"$in": scalars}}]
    tests += [{local: {"$eq": it}} for it in values.values() if type(it) not in _SCALARS]
    if any(map(_may_be_misread, scalars)):
        tests.append({local: {"$type": "string"}})
    if signature(None) in values:  # $lookup takes a local field with no value for null
        tests += [{local: it} for it in ({"$exists": False}, {"$size": 0}, {"$type": "undefined"})]
        scalar = {"$elemMatch": {"$not": {"$type": "object"}}}
        tests += [{local[:end]: scalar} for end, letter in enumerate(local) if letter == "."]
    carrier = Carrier(Grouping(join.earlier, None, ()), {"id": "$_id"})
    return [
        *carrier.stages(),
        {"$match": {"$or": tests}},
        {"$replaceWith": {"_id": carrier.before("id")}},
    ]


def documents_of(definition: Definition, key: RowKey) -> Document:
    """A filter, for an index, that every document of the row passes."""
    tests: list[Document] = []
    if key.slot > UNBUCKETED_SLOT:
        bucket = {"$gte": DatetimeMS(start_of(key.slot)), "$lt": DatetimeMS(end_of(key.slot))}
        tests.append({definition.times[0]: bucket})
    fields, parts = bson.decode(key.fields, RAW), bson.decode(key.key, RAW)
    known = [(path, fields.get(f"d{place}")) for place, path in enumerate(definition.dimensions)]
    known = [(path, _leaf(value, path)) for path, value in known]
    stored_parts = key_fields(definition.groupings[key.grouping])
    known += [(path, parts.get(f"k{place}")) for place, path in stored_parts.items()]
    tests += [{path: it} for path, it in known if type(it) in _SCALARS and not _may_be_misread(it)]
    return joined(tests)


def key_fields(grouping: Grouping) -> dict[int, str]:
    """The parts of the key that are fields of the source, by their places."""
    paths = enumerate(map(path_of, grouping.key_parts))
    return {
        place: path
        for place, path in paths
        if path and is_plain_path(path) and _is_stored(path, grouping.stages)
    }


def _paths_read(grouping: Grouping, start: int, unwound: str | None = None) -> Iterator[str]:
    """A renamed field is read under its old name where it is renamed, so nothing is missed."""
    for stage in grouping.stages[start:]:
        [(name, argument)] = stage.items()
        if name == "$match":
            yield from (test.path for test in tests_in(argument))
        elif name == "$sort":
            yield from argument
        elif name == "$lookup":
            yield argument["localField"]
        elif not unwound or _unwound(stage) != unwound:
            yield from paths_in(argument)
    yield from paths_in(grouping.key)
    for accumulator in grouping.accumulators:
        yield from paths_in(accumulator.argument)
        yield from (path for path, _ in accumulator.sort)


def _paths_under(field: str, grouping: Grouping, start: int) -> Iterator[str]:
    """What is read of the joined documents in `field`."""
    for path in _paths_read(grouping, start, unwound=field):
        if overlaps(path, field):
            inner = path[len(field) + 1 :] if is_within(path, field) else WHOLE_DOCUMENT
            yield WHOLE_DOCUMENT if top_field(inner).isdigit() else inner


def _is_stored(path: str, stages: Pipeline) -> bool:
    """After the stages, a value at the path is one that a filter on the source finds there."""
    written, unwound = [], []
    for stage in stages:
        [(name, argument)] = stage.items()
        if name == "$set":
            written += list(argument)
        elif name == "$lookup":
            written.append(argument["as"])
        elif name == "$unwind":
            written.append(argument.get("includeArrayIndex") or "")
            unwound += [it for it in [_unwound(stage)] if it and overlaps(it, path)]
        elif name not in ("$match", "$sort"):
            return False
    is_unwound_simply = len(set(unwound)) == len(unwound) and all(
        is_within(path, it) for it in unwound
    )
    return is_unwound_simply and top_field(path) not in map(top_field, written)


def _unwound(stage: Document) -> str | None:
    return path_of(stage.get("$unwind", {}).get("path"))


def _values(value: Any, names: list[str]) -> Iterator[Any]:
    """All that an equality on the path could be compared with."""
    if isinstance(value, list):
        if not names:
            yield value
        if not value or names:
            yield None
        for item in value:
            yield from _values(item, names)
    elif not names:
        yield value
    else:
        fields = value.as_doc() if isinstance(value, DBRef) else value
        yield from _values(fields.get(names[0]) if isinstance(fields, Mapping) else None, names[1:])


def _may_be_misread(value: Any) -> bool:
    """Decoding replaces bytes that are no UTF-8."""
    return isinstance(value, str) and "\ufffd" in value


def _leaf(value: Any, path: str) -> Any:
    for name in path.split(".")[1:]:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value
