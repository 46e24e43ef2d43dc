"""The aggregations that count source documents into partial results.

MongoDB evaluates and groups. It sends each group's values rather than their sum, because a
rounded sum cannot be taken back exactly.
"""

from typing import Any

from bson import DatetimeMS

from truetally.rollup.conditions import joined
from truetally.rollup.dependencies import guarded
from truetally.rollup.expressions import CUT_DEPTH, cut, has_type, nested, path_of
from truetally.rollup.layout import Layout
from truetally.rollup.pipelines import Document, Pipeline
from truetally.rollup.stages import Carrier
from truetally.rollup.times import DAY_MS, EARLIEST, LATEST

# Equal values of one of these types have the same bytes.
_EXACT_TYPES = ("int", "long", "objectId", "date", "bool", "null", "binData", "timestamp")
_DATE_PARTS = {
    *("$year", "$month", "$week", "$dayOfMonth", "$dayOfWeek", "$dayOfYear", "$hour", "$minute"),
    *("$isoWeek", "$isoWeekYear", "$isoDayOfWeek", "$dateTrunc"),
}
# Each of these gives null, or always the same one of those types.
_ONE_TYPE = {*_DATE_PARTS, "$toDate", "$toInt", "$toBool"}
# Zeros and NaNs are equal whatever their signs. NaN sorts below every other number.
_IS_ORDINARY = {"$and": [{"$ne": ["$$value", 0]}, {"$gte": ["$$value", float("-inf")]}]}


def counting(layout: Layout, place: int) -> Pipeline:
    """Follows a $match that chooses the documents."""
    definition = layout.definition
    grouping = guarded(definition.groupings[place])
    identity = _identity(layout)
    carrier = Carrier(grouping, {name: it for name, it in identity.items() if it})
    key = carrier.key()
    group: Document = {
        "_id": {
            **{name: carrier.before(name) for name, it in identity.items() if it},
            "key": key,
            "key_types": [_exact_type(layout, it) for it in key.values() if _may_vary(layout, it)],
        },
        "n": {"$sum": 1},
    }
    for number, accumulator in enumerate(grouping.accumulators):
        value, name = carrier.value(accumulator), f"v{number}"
        is_summed = accumulator.operator in ("$sum", "$avg")
        group[name] = {"$push": value if is_summed else {name: value}}
    fixed = [{"$match": joined(definition.fixed)}] if definition.fixed else []
    return [*fixed, *carrier.stages(), {"$group": group}]


def placing(layout: Layout) -> Pipeline:
    """Only where documents belong, for those that `counting` fails on."""
    identity = {name: it for name, it in _identity(layout).items() if it}
    return [{"$group": {"_id": {**identity, "key": {"$literal": {}}}, "n": {"$sum": 1}}}]


def surely_failing(layout: Layout, place: int) -> Pipeline | None:
    """Finds at once the commonest documents that `counting` fails on: a string for a date."""
    grouping = layout.definition.groupings[place]
    dates = [] if grouping.stages else list(filter(None, map(_date_read_by, grouping.key_parts)))
    is_text = {"$expr": {"$or": [has_type(date, "string") for date in dates]}}
    return [{"$match": joined([*layout.definition.fixed, is_text])}] if dates else None


def _date_read_by(expression: Any) -> str | None:
    if not isinstance(expression, dict) or not {*_DATE_PARTS, "$dateToString"} & set(expression):
        return None
    [arguments] = expression.values()
    options = dict(arguments) if isinstance(arguments, dict) else {"date": arguments}
    date = options.pop("date", None)
    # A null option would give null, whatever the date.
    is_constant = all(isinstance(it, str) and not it.startswith("$") for it in options.values())
    return date if is_constant and path_of(date) else None


def _identity(layout: Layout) -> Document:
    """Expressions for where a document belongs. Those that the rollup has no use for are empty."""
    definition = layout.definition
    fields = {f"d{place}": cut(path) for place, path in enumerate(definition.dimensions)}
    types = [_exact_type_at(layout, path) for path in definition.dimensions]
    for place, path in enumerate(definition.times[1:], 1):
        day = {"$add": [DatetimeMS(EARLIEST), {"$multiply": [_bucket(path, DAY_MS), DAY_MS]}]}
        fields[f"t{place}"] = {"$cond": [_is_bucketed(path), nested(path, day), cut(path)]}
        fields[f"day{place}"] = {"$cond": [_is_bucketed(path), day, "$$REMOVE"]}
        types.append(_exact_type_at(layout, path))
    time = None
    for path in definition.times[:1]:
        as_it_is = {
            "value": {"v": cut(path)},
            "type": {"$type": f"${path}"},
            "exact": _exact_type_at(layout, path),
        }
        bucket = _bucket(path, layout.grains[0].milliseconds)
        time = {"$cond": [_is_bucketed(path), bucket, as_it_is]}
    return {"fields": fields, "types": types, "time": time}


def _is_bucketed(path: str) -> Document:
    """Values of other types sort wholly before or after dates."""
    value = f"${path}"
    return {"$and": [{"$gte": [value, DatetimeMS(EARLIEST)]}, {"$lt": [value, DatetimeMS(LATEST)]}]}


def _bucket(path: str, milliseconds: int) -> Document:
    return {
        "$floor": {"$divide": [{"$subtract": [f"${path}", DatetimeMS(EARLIEST)]}, milliseconds]}
    }


def _exact_type_at(layout: Layout, path: str) -> Any:
    names = path.split(".")[:CUT_DEPTH]
    value = "$" + ".".join(names)
    if len(names) == 1:
        return _exact_type(layout, value)
    # A scalar that stands in the way is part of the row, though the path finds nothing.
    parents = [has_type("$" + ".".join(names[:-1]), "object"), has_type(f"${names[0]}", "missing")]
    return {"$cond": [{"$or": parents}, _exact_type(layout, value), {"$rand": {}}]}


def _exact_type(layout: Layout, value: Any) -> Document:
    """The value's type if that and equality settle its bytes, and otherwise a random number.

    Rows are told apart by bytes, so that deleting the last 1.0 leaves a key of 1. As part of the
    group's key, this stops $group from merging any two values whose bytes may differ.
    """
    exact = [*([] if layout.is_collated else ["string"]), *_EXACT_TYPES, "missing"]
    is_double = {"$and": [{"$eq": ["$$type", "double"]}, _IS_ORDINARY]}
    is_exact = {"$or": [{"$in": ["$$type", exact]}, is_double]}
    choice = {"$cond": [is_exact, "$$type", {"$rand": {}}]}
    typed = {"$let": {"vars": {"type": {"$type": "$$value"}}, "in": choice}}
    return {"$let": {"vars": {"value": value}, "in": typed}}


def _may_vary(layout: Layout, expression: Any) -> bool:
    if not isinstance(expression, dict) or len(expression) != 1:
        return expression is not None
    [(operator, arguments)] = expression.items()
    if operator == "$dateToString":
        return layout.is_collated or not isinstance(arguments, dict) or "onNull" in arguments
    return operator not in _ONE_TYPE
