"""The least that a fold must ask of the server, with nothing counted in Python."""

from collections.abc import Sequence
from typing import Any

from pymongo import ReplaceOne
from pymongo.collection import Collection

from benchmarks.harness import seconds
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.ids import RAW
from truetally.mongo.queries import snapshot_at

FOLD = "the changed ids, both snapshots and the rows' writes, one after another"
_CHUNK = 10_000


def fold_seconds(
    source: Collection[Any],
    ids: Sequence[Any],
    times: tuple[ClusterTime, ClusterTime],
    stage: dict[str, Any],
    rows: int,
) -> float:
    """The ids changed between the `times`. `stage` reads their documents."""
    source, scratch = source.with_options(codec_options=RAW), source.database.scratch_rows
    scratch.insert_many({"_id": number} for number in range(rows))
    writes = [ReplaceOne({"_id": number}, {"count": 1}) for number in range(rows)]

    def fold() -> None:
        keys, start = [{"$project": {"documentKey": 1}}], to_timestamp(times[0] + 1)
        with source.watch(keys, start_at_operation_time=start, batch_size=_CHUNK) as stream:
            for _ in ids:
                next(stream)
        for at in times:
            for first in range(0, len(ids), _CHUNK):
                chosen = {"$match": {"_id": {"$in": ids[first : first + _CHUNK]}}}
                source.aggregate_raw_batches([chosen, stage], **snapshot_at(at)).to_list()
        with source.database.client.start_session() as session:
            session.with_transaction(lambda it: scratch.bulk_write(writes, False, session=it))

    try:
        return seconds(fold)
    finally:
        scratch.drop()
