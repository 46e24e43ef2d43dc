"""Slow queries, gathered by shape, with the rollup that would serve each shape."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.rollup import pipelines
from truetally.rollup.conditions import condition_signature, tests_in
from truetally.rollup.definition import Definition, analyse
from truetally.rollup.expressions import is_plain_path
from truetally.rollup.matching import Mismatch, match, try_shape
from truetally.rollup.pipelines import Pipeline
from truetally.rollup.slow_queries import SlowQuery

# A shape is judged by this many of its latest calls.
_SAMPLES = 20


@dataclass
class QueryShape:
    """Calls that differ only in their constants, and in what follows the grouping."""

    database: str
    collection: str
    options: tuple[str, ...]
    calls: int = 0
    milliseconds: int = 0
    samples: deque[Pipeline] = field(default_factory=lambda: deque(maxlen=_SAMPLES))

    @property
    def example(self) -> Pipeline:
        return self.samples[-1]


class Advice(NamedTuple):
    can_be_served: bool
    by: tuple[str, ...] = ()
    reason: str | None = None  # why not; if it can, why only some calls can
    labels: tuple[str, ...] = ()  # it can only if each has one value in a group


def gather(queries: Iterable[SlowQuery]) -> list[QueryShape]:
    """The shapes, by their total time."""
    shapes: dict[Hashable, QueryShape] = {}
    for query in queries:
        place = query.database, query.collection, query.options
        shape = shapes.setdefault((place, _outline(query.pipeline)), QueryShape(*place))
        shape.milliseconds += query.milliseconds
        if not query.is_continuation or not shape.samples:
            shape.calls += 1
            shape.samples.append(query.pipeline)
    return sorted(shapes.values(), key=lambda it: -it.milliseconds)


def advise(shape: QueryShape) -> Advice:
    if shape.options:
        return Advice(False, reason=f"It is run with `{shape.options[0]}`, which rollups lack.")
    try:
        by = _varying_fields(analyse(shape.collection, shape.example), shape.samples)
        definition = analyse(shape.collection, shape.example, by)
    except (InvalidPipeline, UnsupportedPipeline) as error:
        return Advice(False, reason=str(error))
    outcomes = (match(definition, sample) for sample in shape.samples)
    reason = next((it.reason for it in outcomes if isinstance(it, Mismatch)), None)
    labels = tuple(label for branch in definition.shape.branches for label in branch.labels)
    return Advice(True, by, reason, labels)


def _varying_fields(definition: Definition, samples: Iterable[Pipeline]) -> tuple[str, ...]:
    """Those whose conditions the rollup would fix, though the calls change them."""
    shapes = (try_shape(pipelines.encode(sample)) for sample in samples)
    given = [
        set(map(condition_signature, it.conditions))
        for it in shapes
        if not isinstance(it, Mismatch)
    ]
    varying = [
        condition
        for condition in definition.fixed
        if not all(condition_signature(condition) in each for each in given)
    ]
    paths = (test.path for condition in varying for test in tests_in(condition))
    return tuple(dict.fromkeys(filter(is_plain_path, paths)))


def _outline(pipeline: Pipeline) -> Hashable:
    shape = try_shape(pipelines.encode(pipeline))
    if isinstance(shape, Mismatch):
        return _without_constants(pipeline)
    tested = frozenset(test.path for it in shape.conditions for test in tests_in(it))
    groupings = [
        [it.stages, it.key, [{each.operator: each.argument} for each in it.accumulators]]
        for it in (branch.grouping for branch in shape.branches)
    ]
    # Text there is a format, a time zone or a collection, and each needs its own rollup.
    return tested, _without_constants(groupings, keeps_text=True)


def _without_constants(value: Any, keeps_text: bool = False, depth: int = 0) -> Hashable:
    if isinstance(value, str):
        return value if keeps_text or value.startswith("$") else None
    if depth > pipelines.MAX_DEPTH:
        return None
    parts = [_without_constants(it, keeps_text, depth + 1) for it in pipelines.children(value)]
    if isinstance(value, dict):
        return tuple(zip(value, parts, strict=True))
    # Lists of constants are alike at any length.
    return tuple(filter(None, parts)) or None
