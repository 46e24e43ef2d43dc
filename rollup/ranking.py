"""A short cut for a top ten of very many groups.

If the example sorts its groups by a count, sum or average and keeps the first few, rows store
that value, rounded, under an index. Where each group is one row, a look at the index gives a
threshold, and only the rows at or above it need to be merged.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from truetally.rollup.conditions import Kind, tests_in
from truetally.rollup.definition import Definition
from truetally.rollup.layout import Layout
from truetally.rollup.matching import BranchPlan, Plan, match_shape
from truetally.rollup.pipelines import Document
from truetally.rollup.sums import Sum

# Ranks that are no number. They sort above all numbers.
ALWAYS = "always"  # its group may have several rows, and all of them say so
UNRANKED = "unranked"  # its group may include a row with a number, so there is no short cut
MAX_TOP = 10_000
SPARE_ROWS = 50  # to read past those that are always merged

_NULLISH = ("null", "missing")


def ranked_by(definition: Definition) -> tuple[int | None] | None:
    """What rows can be ranked by, if anything: the place of an accumulator, or the count."""
    top = _example_top(definition)
    return top[:1] if top else None


def are_usable(types: Sequence[Any]) -> bool:
    """Two rows with these types are never of one group, unless their dimensions differ."""
    return all(isinstance(it, str) and it not in _NULLISH for it in types)


def rank(layout: Layout, types: Sequence[Any] | None, count: int, values: list[Any]) -> float | str:
    usual, top = layout.usual_types, _example_top(layout.definition)
    if types is None or usual is None or top is None:
        return UNRANKED
    if tuple(types) != usual:
        dimensions = len(layout.definition.dimensions)
        has_null_key = any(it in _NULLISH for it in types[dimensions:])
        return ALWAYS if has_null_key else UNRANKED
    place = top[0]
    if place is None:
        return float(count)
    kept: Sum = values[place]
    total = kept.approximately()
    if total is None:
        return UNRANKED
    if layout.definition.groupings[0].accumulators[place].operator == "$sum":
        return total
    return total / kept.count if kept.count else -math.inf


def groups_wanted(layout: Layout, plan: Plan) -> int | None:
    """How many of the best groups the pipeline can return, if the short cut applies to it."""
    if layout.usual_types is None:
        return None
    ranked, top = _example_top(layout.definition), _top(plan)
    if ranked is None or top is None or top[0] != ranked[0]:
        return None
    pinned = {path for condition in plan.conditions if (path := _pinned_path(condition))}
    return top[1] if pinned >= set(layout.definition.dimensions) else None


def threshold(ranks: list[Any], wanted: int) -> Document | None:
    """The filter for rows that can be among the best. `ranks` are the highest, in order."""
    numbers = [it for it in ranks if not isinstance(it, str)]
    if UNRANKED in ranks or len(numbers) < wanted or not math.isfinite(numbers[wanted - 1]):
        return None
    lowest = numbers[wanted - 1]
    return {"$or": [{"rank": {"$gte": lowest - abs(lowest) * 1e-9}}, {"rank": ALWAYS}]}


@lru_cache(maxsize=256)
def _example_top(definition: Definition) -> tuple[int | None, int] | None:
    plan = match_shape(definition, definition.shape)
    return _top(plan) if isinstance(plan, Plan) and not definition.times else None


def _top(plan: Plan) -> tuple[int | None, int] | None:
    """The place of the accumulator that it sorts by, descending, and how many groups it reads."""
    [planned, *others] = plan.branches
    grouping = planned.branch.grouping
    if others or len(plan.definition.groupings) > 1 or grouping.has_constant_key:
        return None
    later = planned.branch.later
    names = [next(iter(stage)) for stage in later[:3]]
    if names[:2] != ["$sort", "$limit"] and names != ["$sort", "$skip", "$limit"]:
        return None
    counts = [
        stage[name]
        for stage, name in zip(later[1:], names[1 : names.index("$limit") + 1], strict=False)
    ]
    if not all(isinstance(it, int) and 0 <= it <= MAX_TOP for it in counts) or not sum(counts):
        return None
    output = _descending_output(planned, later[0]["$sort"])
    if output is None or grouping.accumulators[output].operator not in ("$count", "$sum", "$avg"):
        return None
    return planned.accumulators[output], sum(counts)


def _descending_output(planned: BranchPlan, order: Any) -> int | None:
    field, direction = next(iter(order.items())) if isinstance(order, dict) and order else ("", 0)
    outputs = planned.branch.outputs
    return outputs.index(field) if field in outputs and direction == -1 else None


def _pinned_path(condition: Document) -> str | None:
    """The path that it holds to one value."""
    [name], tests = condition, list(tests_in(condition))
    is_equality = len(tests) == 1 and (tests[0].kind, tests[0].operator) == (Kind.EQUALITY, "$eq")
    return name if is_equality and not name.startswith("$") else None
