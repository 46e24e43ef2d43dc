"""Answering from a rollup's rows."""

from pymongo.errors import DocumentTooLarge, OperationFailure

from truetally.core.lifecycle import FallbackReason
from truetally.mongo.queries import Document
from truetally.reader.rollups.live import is_rejection
from truetally.reader.rollups.tails import Tail
from truetally.rollup import ranking
from truetally.rollup.answering import Answering
from truetally.rollup.matching import Plan
from truetally.store.rollups import rows
from truetally.store.store import DatabaseStore


async def run_stored(store: DatabaseStore, tail: Tail, plan: Plan) -> bytes | FallbackReason:
    """The documents as BSON. A pipeline that fails here is left to MongoDB."""
    if tail.has_unplaced:
        return FallbackReason.UNCOUNTED
    rows_name = rows.rows_of(store, tail.rollup).name
    answering = Answering(tail.rollup.layout, plan, tail.overlay, rows_name)
    try:
        pipeline = answering.pipeline(await _best_rows(store, tail, plan, answering))
        documents = await rows.aggregate(store, tail.rollup, pipeline, tail.read_at)
    except (OperationFailure, DocumentTooLarge) as error:
        if isinstance(error, OperationFailure) and not is_rejection(error):
            raise
        return FallbackReason.UNCOUNTED
    return b"".join(document.raw for document in documents)


async def _best_rows(
    store: DatabaseStore, tail: Tail, plan: Plan, answering: Answering
) -> Document | None:
    wanted = ranking.groups_wanted(tail.rollup.layout, plan)
    if not wanted or any(
        row and row.get("rank") == ranking.UNRANKED for row in tail.overlay.values()
    ):
        return None
    limit = wanted + ranking.SPARE_ROWS
    ranks = await rows.highest_ranks(
        store, tail.rollup, answering.stored_rows(), limit, tail.read_at
    )
    return ranking.threshold(ranks, wanted)
