"""What a rollup keeps, worked out from an example."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from bson.codec_options import CodecOptions

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.rollup import pipelines
from truetally.rollup.conditions import FieldTest, Kind, tests_in
from truetally.rollup.expressions import is_plain_path, is_within, overlaps, paths_in
from truetally.rollup.pipelines import Document, Pipeline, signature
from truetally.rollup.shape import COUNT, Accumulator, Grouping, Shape, shape_of

# Carries a document's dimensions through the stages that reshape it.
CARRIED = "__truetally"
MAX_DIMENSIONS = 32


@dataclass(frozen=True)
class Sampled:
    """What a sample of the collection showed of the tested fields. With none, operators decide."""

    dates: tuple[str, ...] = ()
    few_valued: tuple[str, ...] = ()
    many_valued: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Definition:
    collection: str
    example: Pipeline
    by: tuple[str, ...]
    sampled: Sampled
    dimensions: tuple[str, ...]  # a later $match may test these in any way
    times: tuple[str, ...]  # and these with any dates; the first is kept at several grains
    fixed: list[Document]  # it must repeat these conditions
    groupings: tuple[Grouping, ...]
    shape: Shape

    @property
    def joined_collections(self) -> list[str]:
        stages = [stage for grouping in self.groupings for stage in grouping.stages]
        return sorted({stage["$lookup"]["from"] for stage in stages if "$lookup" in stage})

    @property
    def signature(self) -> bytes:
        """Two definitions with the same one have the same rows."""
        groupings = [
            [it.stages, it.key, [accumulator.signature for accumulator in it.accumulators]]
            for it in self.groupings
        ]
        return signature([self.collection, self.dimensions, self.times, self.fixed, groupings])

    def dimension_of(self, path: str) -> int | None:
        """The place of a dimension that holds the path."""
        return next((n for n, it in enumerate(self.dimensions) if is_within(path, it)), None)

    def can_answer(self, test: FieldTest) -> bool:
        if test.path in self.times:
            return test.kind is not Kind.COMPUTED
        return self.dimension_of(test.path) is not None


def analyse(
    collection: str,
    example: Any,
    by: Sequence[str] = (),
    sampled: Sampled | None = None,
    codec: CodecOptions[Any] = pipelines.CODEC,
) -> Definition:
    """Raises InvalidPipeline for what is no pipeline, and UnsupportedPipeline with a way out."""
    encoded = pipelines.encode(example, codec)
    example = pipelines.decode(encoded)
    if CARRIED.encode() in encoded:
        raise UnsupportedPipeline(f"Rollups reserve the field name {CARRIED}. Use another.")
    shape, by, sampled = shape_of(example), _checked_fields(by), sampled or Sampled()
    groupings = _distinct_groupings(branch.grouping for branch in shape.branches)

    summed = [
        path
        for grouping in groupings
        for accumulator in grouping.accumulators
        for path in paths_in(accumulator.argument)
        if path
    ]
    tests = [list(tests_in(condition)) for condition in shape.conditions]
    dated = {it.path for each in tests for it in each if it.kind is Kind.DATE_RANGE}
    facet_ranges = [condition for branch in shape.branches for condition in branch.ranges]
    ranged = [test.path for condition in facet_ranges for test in tests_in(condition)]
    dated.update(ranged, (field for field in by if field in sampled.dates))

    def may_vary(test: FieldTest) -> bool:
        if not is_plain_path(test.path):
            return False
        if test.path in dated:
            return test.kind is not Kind.COMPUTED
        if test.kind is Kind.EQUALITY or any(is_within(test.path, field) for field in by):
            return True
        if all(f"${test.path}" in it.key_parts and not it.stages for it in groupings):
            return True  # rows are kept apart by it anyway
        if test.kind is Kind.PRESENCE:
            return test.path not in sampled.many_valued
        is_measure = any(overlaps(test.path, path) for path in summed)
        return test.path in sampled.few_valued and not is_measure

    fixed, fields = [], []
    for condition, its_tests in zip(shape.conditions, tests, strict=True):
        if its_tests and all(map(may_vary, its_tests)):
            fields += [test.path for test in its_tests]
        else:
            fixed.append(condition)
    fields = list(dict.fromkeys([*fields, *ranged, *by]))
    if len(fields) > MAX_DIMENSIONS:
        raise UnsupportedPipeline(
            f"The leading $match and `by` name {len(fields)} fields, and a rollup may have "
            f"{MAX_DIMENSIONS}. Make several rollups with fewer."
        )
    times = tuple(field for field in fields if field in dated)
    dimensions = tuple(field for field in fields if field not in dated)
    return Definition(collection, example, by, sampled, dimensions, times, fixed, groupings, shape)


def _checked_fields(by: Sequence[str]) -> tuple[str, ...]:
    if isinstance(by, str):
        raise InvalidPipeline(f"`by` is a list of fields. Write by=[{by!r}].")
    for field in by:
        if not is_plain_path(field):
            raise InvalidPipeline(
                f"{field!r} cannot be a dimension. Name a field as in 'channel' or "
                "'address.city', with no $ and no array position."
            )
    return tuple(dict.fromkeys(by))


def _distinct_groupings(groupings: Iterable[Grouping]) -> tuple[Grouping, ...]:
    """Facets that group alike share their rows. Every row has a count, so none is listed."""
    merged: dict[bytes, tuple[Grouping, dict[bytes, Accumulator]]] = {}
    for grouping in groupings:
        _, kept = merged.setdefault(signature([grouping.stages, grouping.key]), (grouping, {}))
        kept.update({it.signature: it for it in grouping.accumulators if it is not COUNT})
    return tuple(Grouping(it.stages, it.key, tuple(kept.values())) for it, kept in merged.values())
