"""The caller's stages before the grouping, made to carry one more field through."""

from typing import Any

from bson import Decimal128

from truetally.rollup.conditions import rewritten
from truetally.rollup.definition import CARRIED
from truetally.rollup.expressions import WHOLE_DOCUMENT, failing_on_array, replace_paths
from truetally.rollup.pipelines import Document, Pipeline
from truetally.rollup.shape import Accumulator, Grouping

_ROOT_AS_IT_WAS = {"$unsetField": {"field": CARRIED, "input": "$$ROOT"}}


class Carrier:
    """Runs a grouping's stages, and gives expressions for use after them.

    `before` names expressions to evaluate on the source's document, before any stage.
    """

    def __init__(self, grouping: Grouping, before: Document) -> None:
        self._grouping, self._before = grouping, before
        reshapes = any("$match" not in it and "$sort" not in it for it in grouping.stages)
        is_sorted = any("$sort" in stage for stage in grouping.stages)
        self._carries = reshapes and (bool(before) or is_sorted)

    def stages(self) -> Pipeline:
        if not self._carries:
            return [stage for stage in self._grouping.stages if "$sort" not in stage]
        # Inside an operator an object is a value. Bare, $set would read it as nested fields.
        start = {"$set": {CARRIED: {"$mergeObjects": [self._before]}}}
        return [start, *map(_carrying, self._grouping.stages)]

    def before(self, name: str) -> Any:
        return f"${CARRIED}.{name}" if self._carries else self._before[name]

    def expression(self, written: Any) -> Any:
        return _blind(written) if self._carries else written

    def key(self) -> Document:
        parts = enumerate(self._grouping.key_parts)
        return {f"k{place}": self.expression(part) for place, part in parts}

    def value(self, accumulator: Accumulator) -> Any:
        """What one document gives the accumulator."""
        argument = self.expression(accumulator.argument)
        if not accumulator.sort:
            return argument
        was_sorted_earlier = self._carries and accumulator.operator in ("$first", "$last")
        keys = {
            f"s{place}": f"${CARRIED}.s{place}" if was_sorted_earlier else _sort_value(path)
            for place, (path, _) in enumerate(accumulator.sort)
        }
        return {"present": {"$literal": True}, "output": argument, **keys}


def _carrying(stage: Document) -> Document:
    [(name, argument)] = stage.items()
    if name == "$match":
        return {name: rewritten(argument, str, _unseen)}
    if name == "$sort":
        return {"$set": {f"{CARRIED}.s{n}": _sort_value(path) for n, path in enumerate(argument)}}
    if name == "$replaceWith":
        kept = {"field": CARRIED, "input": _blind(argument), "value": f"${CARRIED}"}
        return {name: {"$setField": kept}}
    if name == "$project" and not _excludes(argument):
        return {name: {**_blind(argument), CARRIED: 1}}
    return {name: _blind(argument)} if name == "$set" else stage


def _sort_value(path: str) -> Any:
    """Where a path runs through an array, MongoDB's own order depends on the plan that it picks."""
    parent = path.rpartition(".")[0]
    return failing_on_array(parent, f"${path}") if parent else f"${path}"


def _excludes(projection: Document) -> bool:
    others = [value for field, value in projection.items() if field != "_id"]
    first = others[0] if others else projection.get("_id")
    while isinstance(first, dict) and first and not next(iter(first)).startswith("$"):
        first = next(iter(first.values()))
    return (first.to_decimal() if isinstance(first, Decimal128) else first) == 0


def _blind(expression: Any) -> Any:
    """The expression, unable to see the carried field."""
    return replace_paths(expression, _unseen)


def _unseen(path: str) -> Any:
    return _ROOT_AS_IT_WAS if path == WHOLE_DOCUMENT else f"${path}"
