"""What a rollup's answer looks like: its keys, which columns add up, and its time zone.

It is read off the example, for the dashboard. A field that cannot be followed is left out.
"""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from truetally.mongo.queries import Document
from truetally.rollup import Definition
from truetally.rollup.conditions import Kind, joined, tests_in
from truetally.rollup.expressions import is_object, is_within, path_of, paths_in
from truetally.rollup.pipelines import children
from truetally.rollup.shape import Branch

Role = Literal["key", "sum", "min", "max", "other"]

_ROLES: dict[str, Role] = {"$sum": "sum", "$count": "sum", "$min": "min", "$max": "max"}
_KEEP_FIELDS = ("$sort", "$limit", "$skip", "$match", "$sample", "$unwind", "$lookup")
# With constants for their other arguments, these leave a sum a sum.
_SCALINGS = ("$round", "$toDouble", "$toDecimal", "$toLong", "$toInt", "$divide", "$ifNull")
_DATE_PARTS = ("second", "minute", "hour", "day", "month", "year")


class Column(NamedTuple):
    role: Role
    name: str
    period: str | None = None  # of a key that is a time
    bin_size: int = 1


Columns = dict[str, Column]


def tables_of(definition: Definition) -> list[Document]:
    """One table, or one for each facet."""
    tables = []
    for branch in definition.shape.branches:
        columns = [{"path": path, **it._asdict()} for path, it in _columns(branch).items()]
        is_limited = any("$limit" in stage for stage in branch.later)
        tables.append({"facet": branch.facet, "columns": columns, "is_limited": is_limited})
    return tables


def time_zone_of(definition: Definition) -> str:
    """The zone of the pipeline's own days, so that a range can be made of whole ones."""
    zones = _values_of("timezone", definition.example)
    return next((it for it in zones if isinstance(it, str) and not it.startswith("$")), "UTC")


def example_seconds(definition: Definition, field: str) -> float | None:
    """The length of the example's own range, which ends now if it names no end."""
    bounds = {
        test.operator[:3]: test.operand
        for test in tests_in(joined(definition.shape.conditions))
        if test.kind is Kind.DATE_RANGE and test.path == field
    }
    start, end = bounds.get("$gt"), bounds.get("$lt", datetime.now(UTC).replace(tzinfo=None))
    if isinstance(start, datetime) and isinstance(end, datetime):
        return (end - start).total_seconds()
    return None


def _columns(branch: Branch) -> Columns:
    grouping = branch.grouping
    operators = (it.operator for it in grouping.accumulators)
    # A key such as "$day" is often computed by an earlier stage.
    computed: Columns = {}
    for stage in grouping.stages:
        for path, expression in _assignments(stage.get("$set") or stage.get("$project") or {}):
            computed[path] = _key(expression, computed)._replace(name=path.rpartition(".")[2])
    columns = _grouped(grouping.key, dict(zip(branch.outputs, operators, strict=True)), computed)
    for stage in branch.later:
        [(name, argument)] = stage.items()
        columns = _after(name, argument, columns)
    return columns


def _after(stage: str, argument: Any, columns: Columns) -> Columns:
    if stage in _KEEP_FIELDS:
        return columns
    if stage == "$unset":
        return _without(columns, argument if isinstance(argument, list) else [argument])
    if stage == "$group":
        operators = {path: next(iter(it)) for path, it in argument.items() if path != "_id"}
        return _grouped(argument["_id"], operators, columns)
    if stage in ("$set", "$addFields"):
        for path, expression in _assignments(argument):
            # A field that is set again keeps its place.
            assigned = _assigned(path, expression, columns)
            stale = [it for it in columns if is_within(it, path) and it not in assigned]
            columns = _without(columns, stale) | assigned
        return columns
    return _projected(argument, columns) if stage == "$project" else {}


def _projected(projection: Document, columns: Columns) -> Columns:
    given = dict(_assignments(projection))
    dropped = [path for path, it in given.items() if it in (0, False)]
    if len(dropped) == len(given):
        return _without(columns, dropped)
    kept: Columns = {}
    for path, expression in {"_id": 1, **given}.items():
        if path not in dropped:
            is_included = isinstance(expression, int | float)
            kept |= _assigned(path, f"${path}" if is_included else expression, columns)
    return kept


def _assigned(path: str, expression: Any, columns: Columns) -> Columns:
    name = path.removeprefix("_id.")
    if source := path_of(expression):
        copied = {path + it[len(source) :]: columns[it] for it in columns if is_within(it, source)}
        return {
            at: it._replace(name=name) if at == path != "_id" else it for at, it in copied.items()
        }
    read = [columns.get(it) for it in paths_in(expression)]
    if read and all(it and it.role == "key" for it in read):
        return {path: _key(expression, columns)._replace(name=name)}
    if isinstance(expression, dict) and len(read) == 1 and (operator := _operator(expression)):
        arguments = expression[operator]
        first = arguments[0] if isinstance(arguments, list) else arguments
        if operator in _SCALINGS:
            return _assigned(path, first, columns)
    return {}


def _grouped(key: Any, operators: dict[str, str], before: Columns) -> Columns:
    if is_object(key):
        keys = {f"_id.{at}": _key(it, before)._replace(name=at) for at, it in _assignments(key)}
    else:
        keys = {"_id": _key(key, before)} if any(paths_in(key)) else {}
    return keys | {path: Column(_ROLES.get(it, "other"), path) for path, it in operators.items()}


def _key(expression: Any, before: Columns) -> Column:
    """Named after its period, or else after the field that it is made from."""
    for cut in _values_of("$dateTrunc", expression):
        unit, size = cut.get("unit"), cut.get("binSize", 1)
        if unit in (*_DATE_PARTS, "week", "quarter") and isinstance(size, int):
            return Column("key", unit, unit, size)
    for parts in _values_of("$dateFromParts", expression):
        if unit := next((it for it in _DATE_PARTS if it in parts), None):
            return Column("key", unit, unit)
    source = next(paths_in(expression), "")
    if source in before:
        return before[source]._replace(role="key")
    return Column("key", source.rpartition(".")[2] or "group")


def _assignments(fields: Document, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, expression in fields.items():
        if is_object(expression):
            yield from _assignments(expression, f"{prefix}{name}.")
        else:
            yield prefix + name, expression


def _operator(expression: Document) -> str | None:
    return next(iter(expression)) if len(expression) == 1 else None


def _without(columns: Columns, paths: list[str]) -> Columns:
    return {at: it for at, it in columns.items() if not any(is_within(at, path) for path in paths)}


def _values_of(name: str, value: Any) -> Iterator[Any]:
    """Of every field with this name, at any depth."""
    if isinstance(value, dict) and name in value:
        yield value[name]
    for child in children(value):
        yield from _values_of(name, child)
