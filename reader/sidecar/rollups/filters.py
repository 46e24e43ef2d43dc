"""A caller's `match`, checked and put in the place of the example's own conditions."""

from collections.abc import Collection
from typing import Any

from bson import Code, DBRef, Regex, json_util
from bson.codec_options import DatetimeConversion

from truetally.core.errors import InvalidSelection
from truetally.core.keys import to_json
from truetally.mongo.queries import Document
from truetally.rollup import Definition
from truetally.rollup.conditions import condition_signature, is_date, joined, split, tests_in
from truetally.rollup.pipelines import Pipeline, children
from truetally.store.rollups.records import Rollup

MAX_LISTED_VALUES = 1000
EXTENDED_JSON = json_util.RELAXED_JSON_OPTIONS.with_options(
    datetime_conversion=DatetimeConversion.DATETIME_AUTO
)

_COMPARISONS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte")
_LISTS = ("$in", "$nin")


def time_fields(rollup: Rollup) -> list[str]:
    """The dates that the leading $match tests by range, and those in `by`."""
    leading, _ = _apart(rollup.definition.example)
    named = {*rollup.by, *(test.path for test in tests_in(joined(leading)))}
    return [it for it in rollup.definition.times if it in named]


def by_fields(rollup: Rollup) -> list[str]:
    return [it for it in rollup.by if it not in rollup.definition.times]


def read_match(rollup: Rollup, match: Document) -> list[Document]:
    """From Extended JSON to conditions of one field each, which all name their operators."""
    times = time_fields(rollup)
    allowed = [*times, *by_fields(rollup)]
    checked = []
    for field, written in match.items():
        if field not in allowed:
            raise InvalidSelection(
                f"`match` may not set {field!a:.80}. "
                + (f"Use only {', '.join(allowed)}." if allowed else "Leave it empty.")
            )
        condition = _decode(field, written)
        operators = condition if _has_operators(condition) else {"$eq": condition}
        for operator, operand in operators.items():
            _check(field, operator, operand, is_time=field in times)
        checked.append({field: operators})
    return checked


def pipeline_for(definition: Definition, conditions: list[Document]) -> Pipeline:
    """The example with these conditions, each of one field, instead of its own on those fields."""
    fields = {field for condition in conditions for field in condition}
    leading, stages = _apart(definition.example)
    fixed = set(map(condition_signature, definition.fixed))
    kept = [
        it for it in leading if condition_signature(it) in fixed or not _is_only_about(it, fields)
    ]
    return [{"$match": joined([*kept, *conditions])}, *stages]


def standing_conditions(rollup: Rollup) -> list[Document]:
    """Those of the example that hold whatever a caller's `match` and claims are."""
    free = {*rollup.definition.times, *rollup.by, *rollup.claims}
    leading, _ = _apart(rollup.definition.example)
    return [it for it in leading if free.isdisjoint(test.path for test in tests_in(it))]


def is_in_example(rollup: Rollup, field: str) -> bool:
    return any(_is_only_about(it, [field]) for it in _apart(rollup.definition.example)[0])


def _apart(example: Pipeline) -> tuple[list[Document], Pipeline]:
    """The conditions of the leading $match stages, among which may stand a $sort, and the rest."""
    conditions: list[Document] = []
    stages: Pipeline = []
    for stage in example:
        if "$match" in stage and all("$sort" in it for it in stages):
            conditions += split(stage["$match"])
        else:
            stages.append(stage)
    return conditions, stages


def _is_only_about(condition: Document, fields: Collection[str]) -> bool:
    paths = {test.path for test in tests_in(condition)}
    return len(paths) == 1 and paths.pop() in fields


def _decode(field: str, written: object) -> Any:
    try:
        return json_util.loads(to_json(written), json_options=EXTENDED_JSON)
    except Exception as error:  # each wrapper fails in a way of its own
        raise InvalidSelection(
            f"The condition on {field} is not valid Extended JSON ({str(error)!a:.120}). "
            'Write a date as {"$date": "2026-03-01T00:00:00Z"}.'
        ) from None


def _has_operators(value: object) -> bool:
    return isinstance(value, dict) and any(name.startswith("$") for name in value)


def _check(field: str, operator: str, operand: Any, is_time: bool) -> None:
    if operator == "$exists":
        if not isinstance(operand, bool):
            raise InvalidSelection(f"$exists on {field} takes true or false. Correct it.")
        return
    if operator not in (*_COMPARISONS, *_LISTS):
        raise InvalidSelection(
            f"`match` may not use {operator!a:.40}. "
            f"Use {', '.join((*_COMPARISONS, *_LISTS))} or $exists."
        )
    values = operand if operator in _LISTS else [operand]
    if not isinstance(values, list) or len(values) > MAX_LISTED_VALUES:
        raise InvalidSelection(
            f"{operator} on {field} takes a list of at most {MAX_LISTED_VALUES} values. Correct it."
        )
    if not all(map(_is_plain, values)):
        raise InvalidSelection(
            f"{operator} on {field} takes plain values, not patterns or operators. Correct it."
        )
    if is_time and not all(it is None or is_date(it) for it in values):
        raise InvalidSelection(
            f"{field} holds dates, which no other value would match. "
            'Write one as {"$date": "2026-03-01T00:00:00Z"}.'
        )


def _is_plain(value: object) -> bool:
    if isinstance(value, Regex | Code | DBRef) or _has_operators(value):
        return False
    return all(map(_is_plain, children(value)))
