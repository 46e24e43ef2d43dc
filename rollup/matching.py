"""Whether a rollup can answer a pipeline."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from typing import Any

from bson import json_util
from bson.codec_options import CodecOptions

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.rollup import pipelines
from truetally.rollup.conditions import condition_signature, tests_in
from truetally.rollup.definition import Definition
from truetally.rollup.expressions import volatile_part
from truetally.rollup.pipelines import Document, children, signature
from truetally.rollup.shape import COUNT, Branch, Grouping, Shape, shape_of
from truetally.rollup.times import MAX_INSTANTS, instants

_REMEMBERED_BYTES = 16 << 10
_OPEN_STAGES = {"$lookup", "$graphLookup", "$unionWith", "$sample"}
_ONE_TO_ONE = {"$set", "$unset", "$project", "$replaceWith", "$lookup", "$sort"}


@dataclass(frozen=True, eq=False)
class BranchPlan:
    branch: Branch
    grouping: int  # the place, in the definition, of the grouping whose rows it reads
    accumulators: tuple[int | None, ...]  # the place there of each; None for the count


@dataclass(frozen=True, eq=False)
class Plan:
    definition: Definition
    shape: Shape
    conditions: list[Document]  # those that are not fixed, and so run on the rows
    branches: list[BranchPlan]

    @cached_property
    def is_repeatable(self) -> bool:
        """Its answer depends on nothing but the rollup's own collections."""
        later = [self.shape.after_facet, [it.later for it in self.shape.branches]]
        return not volatile_part(later) and not _names(later) & _OPEN_STAGES


@dataclass(frozen=True)
class Mismatch:
    reason: str  # a sentence: the first thing that stands in the way


def match(
    definition: Definition, pipeline: Any, codec: CodecOptions[Any] = pipelines.CODEC
) -> Plan | Mismatch:
    """Raises only for what is not a read-only pipeline at all."""
    shape = try_shape(pipelines.encode(pipeline, codec))
    return shape if isinstance(shape, Mismatch) else match_shape(definition, shape)


def try_shape(encoded: bytes) -> Shape | Mismatch:
    return _try_shape(encoded) if len(encoded) > _REMEMBERED_BYTES else _remembered_shape(encoded)


def _try_shape(encoded: bytes) -> Shape | Mismatch:
    try:
        return shape_of(pipelines.decode(encoded))
    except (InvalidPipeline, UnsupportedPipeline) as error:
        return Mismatch(str(error))


_remembered_shape = lru_cache(maxsize=256)(_try_shape)


@lru_cache(maxsize=256)
def match_shape(definition: Definition, shape: Shape) -> Plan | Mismatch:
    fixed = {condition_signature(it): it for it in definition.fixed}
    given = {condition_signature(it): it for it in shape.conditions}
    for key, condition in fixed.items():
        if key not in given:
            return Mismatch(f"The rollup counts only {_shown(condition)}, which $match lacks.")
    conditions = [condition for key, condition in given.items() if key not in fixed]
    for branch in shape.branches:
        if mismatch := _unanswerable(definition, [*conditions, *branch.ranges]):
            return mismatch
    branches = []
    for branch in shape.branches:
        planned = _plan_branch(definition, branch)
        if isinstance(planned, Mismatch):
            return planned
        branches.append(planned)
    return Plan(definition, shape, conditions, branches)


def _unanswerable(definition: Definition, conditions: list[Document]) -> Mismatch | None:
    for condition in conditions:
        for test in tests_in(condition):
            if definition.can_answer(test):
                continue
            if test.path in definition.times:
                return Mismatch(f"$expr computes with {test.path}. Compare it with dates instead.")
            subject = test.path or "the whole document"
            return Mismatch(f"$match tests {subject}, which is not a dimension of the rollup.")
    if sum(len(instants(conditions, path)) for path in definition.times) > MAX_INSTANTS:
        return Mismatch(f"$match cuts time at more than {MAX_INSTANTS} instants.")
    return None


def _plan_branch(definition: Definition, branch: Branch) -> BranchPlan | Mismatch:
    reasons = []
    for place, kept in enumerate(definition.groupings):
        if reason := _difference(kept, branch.grouping):
            reasons.append(reason)
            continue
        places = {it.signature: n for n, it in enumerate(kept.accumulators)}
        wanted = branch.grouping.accumulators
        return BranchPlan(branch, place, tuple(places.get(it.signature) for it in wanted))
    where = "" if branch.facet is None else f"In the $facet {branch.facet!r}: "
    return Mismatch(where + max(reasons)[1])


def _difference(kept: Grouping, asked: Grouping) -> tuple[int, str] | None:
    """How far the two agree, and what differs there."""
    only_counts = asked.has_constant_key and all(it is COUNT for it in asked.accumulators)
    keeps_documents = all(next(iter(stage)) in _ONE_TO_ONE for stage in kept.stages)
    if only_counts and keeps_documents and not asked.stages:
        return None
    for ours, theirs in zip_longest(kept.stages, asked.stages):
        if signature(ours) != signature(theirs):
            return 0, (
                f"Before the grouping, the pipeline has {_shown(theirs or 'nothing')} where the "
                f"rollup has {_shown(ours or 'nothing')}."
            )
    if signature(kept.key) != signature(asked.key) and not asked.has_constant_key:
        return 1, f"The pipeline groups by {_shown(asked.key)}, the rollup by {_shown(kept.key)}."
    signatures = {it.signature for it in kept.accumulators}
    for accumulator in asked.accumulators:
        if accumulator is not COUNT and accumulator.signature not in signatures:
            written = _shown({accumulator.operator: accumulator.argument})
            order = f" in the order {_shown(dict(accumulator.sort))}" if accumulator.sort else ""
            return 2, f"The rollup does not keep {written}{order}."
    return None


def _names(value: Any) -> set[str]:
    own = set(value) if isinstance(value, dict) else set()
    return own.union(*map(_names, children(value)))


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else json_util.dumps(value)
    return text if len(text) <= 120 else text[:117] + "..."
