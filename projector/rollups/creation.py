"""Checks an example against its collection, and chooses how to lay out its rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pymongo.collection import Collection
from pymongo.errors import OperationFailure

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.rollups.audits import new_id
from truetally.projector.rollups.sources import index_advice, obstacle
from truetally.reader.rollups.live import check_collection_name, is_rejection, rejection
from truetally.rollup import pipelines, ranking
from truetally.rollup.conditions import tests_in
from truetally.rollup.counting import counting
from truetally.rollup.definition import Definition, Sampled, analyse
from truetally.rollup.expressions import is_plain_path
from truetally.rollup.extremes import EXTREMES, KEPT
from truetally.rollup.labels import no_label
from truetally.rollup.layout import Layout
from truetally.rollup.times import Grain
from truetally.source.rollups.counts import Counts
from truetally.source.rollups.description import describe, size_of
from truetally.source.rollups.samples import estimate, has_varying_label, is_absent, sample_fields
from truetally.store import schema
from truetally.store.rollups.records import Rollup
from truetally.store.store import DatabaseStore

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
# A smaller collection says little of what it will become, and its rows cost little.
_TELLING_DOCUMENTS = 1_000
_FEW_DOCUMENTS = 50
# Roughly, as measured. A row can outweigh many small documents.
_ROW_BYTES, _ACCUMULATOR_BYTES, _KEPT_VALUE_BYTES = 250, 35, 30
_NEARLY = 0.75
_MAX_SAMPLED_FIELDS = 64


class Request(NamedTuple):
    name: str
    collection: str
    example: bytes
    by: tuple[str, ...]
    claims: dict[str, str]

    def definition(self, sampled: Sampled | None = None) -> Definition:
        example = pipelines.decode(self.example)
        return analyse(self.collection, example, (*self.by, *self.claims), sampled)


def checked_request(
    store: DatabaseStore,
    name: str,
    collection: str,
    pipeline: Any,
    by: Sequence[str],
    claims: Mapping[str, str],
) -> Request:
    """Raises InvalidPipeline or UnsupportedPipeline, and writes nothing."""
    run_sync(schema.check_server(store))
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InvalidPipeline(
            f"{str(name)[:80]!r} cannot name a rollup. Use up to 64 letters, digits, - and _."
        )
    check_collection_name(collection)
    by = analyse(collection, pipeline, by, codec=store.caller_codec).by
    if not all(isinstance(it, str) and it for it in claims.values()):
        raise InvalidPipeline("A claim has no name. Bind each field as in {'shop': 'shop_id'}.")
    example = pipelines.encode(pipeline, store.caller_codec)
    request = Request(name, collection, example, by, dict(claims))
    definition = request.definition()
    for it in (collection, *definition.joined_collections):
        _require_collection(store, it)
    if problem := obstacle(store.database, definition):
        raise UnsupportedPipeline(problem)
    if refusal := _refusal(store, collection, definition.example):
        raise InvalidPipeline(refusal)
    for place in range(len(definition.groupings)):
        if refusal := _refusal(store, collection, counting(Layout(definition), place)):
            raise UnsupportedPipeline(
                f"The stages cannot be rewritten for a rollup. {refusal} Simplify them, or let "
                "this pipeline run live."
            )
    return request


def _refusal(store: DatabaseStore, collection: str, stages: list[Document]) -> str | None:
    """What MongoDB says of the stages when they are given no document."""
    try:
        store.database[collection].aggregate([{"$match": {"_id": {"$in": []}}}, *stages]).close()
    except OperationFailure as error:
        if not is_rejection(error):
            raise
        return str(rejection(error))
    return None


def can_keep_rows(request: Request, rollup: Rollup) -> bool:
    """It differs at most in what rows do not depend on, such as the example's dates."""
    wanted, kept = request.definition(rollup.sampled), rollup.definition
    tested = {test.path for condition in kept.shape.conditions for test in tests_in(condition)}
    return (
        wanted.signature == kept.signature
        and ranking.ranked_by(wanted) == ranking.ranked_by(kept)
        and set(request.by) - tested == set(rollup.by) - tested
    )


def design(store: DatabaseStore, request: Request) -> tuple[Rollup, list[str]]:
    """A record that is yet to be stored, and warnings."""
    source = store.database[request.collection]
    conditions = request.definition().shape.conditions
    tested = [test.path for condition in conditions for test in tests_in(condition)]
    paths = list(dict.fromkeys(filter(is_plain_path, [*request.by, *tested])))
    sampled = run_sync(sample_fields(source, paths[:_MAX_SAMPLED_FIELDS]))
    definition = request.definition(sampled)
    _require_labels_to_agree(source, definition)
    documents, size = run_sync(size_of(source))
    layout = Layout(definition, is_collated=run_sync(describe(source)).collation is not None)
    now = run_sync(store.now(request.collection))
    rows, types = run_sync(estimate(Counts(store.database, layout), documents, now))
    grains = _worthwhile_grains(rows, documents)
    total = sum(rows.get(it, 0) for it in (None, *grains))
    is_ranked = ranking.ranked_by(definition) and types is not None and ranking.are_usable(types)
    rollup = Rollup(new_id(), *request, sampled, grains, types if is_ranked else None, total, now)

    warnings = index_advice(store.database, definition)
    warnings += [
        f"No sampled document of {request.collection!r} has the field {field!r}. Check its name."
        for field in definition.by
        if documents and run_sync(is_absent(source, field))
    ]
    lasting = (
        total if documents >= _TELLING_DOCUMENTS else rows.get(None, 0) + rows.get(Grain.MONTH, 0)
    )
    is_heavy = (
        documents >= _TELLING_DOCUMENTS and _bytes(definition, total, documents) >= _NEARLY * size
    )
    if is_heavy or (documents >= _FEW_DOCUMENTS and 2 * lasting >= documents):
        warnings.append(
            f"The rollup will be nearly as large as its source, or larger: about {total:,} rows "
            f"for {documents:,} documents, so it may save little. Group by something coarser, or "
            "test fewer fields in the leading $match and `by`."
        )
    return rollup, warnings


def _bytes(definition: Definition, rows: int, documents: int) -> int:
    operators = [it.operator for grouping in definition.groupings for it in grouping.accumulators]
    kept = sum(it in EXTREMES for it in operators) * min(documents, KEPT * rows)
    return rows * (_ROW_BYTES + _ACCUMULATOR_BYTES * len(operators)) + _KEPT_VALUE_BYTES * kept


def _require_labels_to_agree(source: Collection[Document], definition: Definition) -> None:
    """Otherwise the rollup would be kept for answers that are all live."""
    for branch in definition.shape.branches:
        for label in branch.labels:
            try:
                if run_sync(has_varying_label(source, definition.shape, branch, label)):
                    raise no_label(label)
            except OperationFailure as error:
                if not is_rejection(error):  # The trial reports documents that it fails on.
                    raise


def _worthwhile_grains(rows: Mapping[Grain | None, int], documents: int) -> tuple[Grain, ...]:
    """Hours must save most documents. Months must save some rows, or cost next to nothing."""
    if documents < _TELLING_DOCUMENTS:
        return tuple(Grain)
    hours, days, months = (rows.get(it, 0) for it in Grain)
    is_worthwhile = {
        Grain.HOUR: hours <= documents / 5,
        Grain.MONTH: months <= max(0.7 * days, documents / 1_000),
    }
    return tuple(it for it in Grain if is_worthwhile.get(it, True))


def _require_collection(store: DatabaseStore, name: str) -> None:
    check_collection_name(name)
    if name.startswith(("truetally.", "system.")):
        raise UnsupportedPipeline(f"{name!r} is no collection of yours. Name the source instead.")
    if run_sync(describe(store.database[name])).kind == "missing":
        raise InvalidPipeline(
            f"The database {store.database.name!r} has no collection {name!r}. Check the name and "
            "the URI's database, or create the collection first."
        )
