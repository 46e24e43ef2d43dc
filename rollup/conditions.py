"""A $match, taken apart into conditions, and what each tests."""

from collections.abc import Callable, Iterator
from datetime import datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from bson import DatetimeMS, Regex

from truetally.rollup.expressions import (
    WHOLE_DOCUMENT,
    is_literal,
    path_of,
    paths_in,
    replace_paths,
)
from truetally.rollup.pipelines import Document, children, signature

_LOGICAL = ("$and", "$or", "$nor")
_RANGES = {"$gt": "$lt", "$gte": "$lte", "$lt": "$gt", "$lte": "$gte"}  # and each one's mirror
_EQUALITIES = {"$eq", "$in", "$all"}
_EXCLUSIONS = {"$ne", "$nin", "$exists", "$type"}


class Kind(Enum):
    EQUALITY = auto()  # names the values that it wants
    PRESENCE = auto()  # names those that it does not want, or asks whether there is one
    DATE_RANGE = auto()
    OTHER = auto()  # any other operator of the query language
    COMPUTED = auto()  # an expression computes with the field


class FieldTest(NamedTuple):
    path: str
    kind: Kind
    operator: str = ""
    operand: Any = None


def split(match: Document) -> list[Document]:
    """Conditions of one field each, all of which must hold."""
    conditions = []
    for name, value in match.items():
        if name == "$and" and _is_clause_list(value):
            conditions += [condition for clause in value for condition in split(clause)]
        elif name != "$comment":
            conditions.append({name: value})
    return conditions


def joined(conditions: list[Document]) -> Document:
    return {"$and": conditions} if len(conditions) > 1 else next(iter(conditions), {})


def condition_signature(condition: Document) -> bytes:
    """The order of a field's operators means nothing."""
    [(name, value)] = condition.items()
    if _is_operators(value) and not name.startswith("$"):
        value = dict(sorted(value.items()))
    return signature({name: value})


def tests_in(match: Document) -> Iterator[FieldTest]:
    for name, value in match.items():
        if name in _LOGICAL and _is_clause_list(value):
            for clause in value:
                yield from tests_in(clause)
        elif name == "$expr":
            yield from _expression_tests(value)
        elif not name.startswith("$"):
            yield from _field_tests(name, value)
        elif name != "$comment":
            yield FieldTest(WHOLE_DOCUMENT, Kind.COMPUTED, name)


def rewritten(
    match: Document, rename: Callable[[str], str], replacement: Callable[[str], Any] | None = None
) -> Document:
    """The same filter on other paths. In $expr, `replacement` gives each path's expression."""
    result: Document = {}
    for name, value in match.items():
        if name in _LOGICAL and _is_clause_list(value):
            result[name] = [rewritten(clause, rename, replacement) for clause in value]
        elif name == "$expr":
            result[name] = replace_paths(value, replacement or (lambda path: f"${rename(path)}"))
        else:
            result[name if name.startswith("$") else rename(name)] = value
    return result


def is_date(value: Any) -> bool:
    return isinstance(value, datetime | DatetimeMS)


def _field_tests(path: str, value: Any) -> Iterator[FieldTest]:
    operators = value if _is_operators(value) else {"$eq": value}
    for operator, operand in operators.items():
        if operator == "$not":
            for test in _field_tests(path, operand):
                yield test._replace(kind=Kind.PRESENCE) if test.kind is Kind.EQUALITY else test
        else:
            yield FieldTest(path, _kind(operator, operand), operator, operand)


def _kind(operator: str, operand: Any) -> Kind:
    if operator in _RANGES:
        return Kind.DATE_RANGE if is_date(operand) else Kind.OTHER
    if operator in _EQUALITIES:
        values = operand if isinstance(operand, list) else [operand]
        if any(isinstance(value, Regex) or _is_operators(value) for value in values):
            return Kind.OTHER
        return Kind.PRESENCE if any(value is None for value in values) else Kind.EQUALITY
    return Kind.PRESENCE if operator in _EXCLUSIONS else Kind.OTHER


def _expression_tests(expression: Any) -> Iterator[FieldTest]:
    if isinstance(expression, dict) and len(expression) == 1:
        [(operator, arguments)] = expression.items()
        if operator in ("$and", "$or", "$not") and isinstance(arguments, list):
            for argument in arguments:
                yield from _expression_tests(argument)
            return
        if test := _comparison(operator, arguments):
            yield test
            return
    for path in paths_in(expression):
        yield FieldTest(path, Kind.COMPUTED)


def _comparison(operator: str, arguments: Any) -> FieldTest | None:
    """The test, if it compares a field with a plain value."""
    is_pair = isinstance(arguments, list) and len(arguments) == 2
    if not is_pair or operator not in (*_RANGES, "$eq", "$ne"):
        return None
    for field, value, name in (
        (*arguments, operator),
        (*reversed(arguments), _RANGES.get(operator, operator)),
    ):
        if is_literal(value):
            value = next(children(value))
        elif isinstance(value, dict | list) or (isinstance(value, str) and value.startswith("$")):
            continue
        if path := path_of(field):
            return FieldTest(path, _kind(name, value), name, value)
    return None


def _is_clause_list(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(it, dict) for it in value)


def _is_operators(value: Any) -> bool:
    return isinstance(value, dict) and next(iter(value), "").startswith("$")
