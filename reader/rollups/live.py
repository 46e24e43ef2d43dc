"""Running a caller's pipeline as it is."""

from typing import Any

from pymongo.errors import OperationFailure
from pymongo.read_concern import ReadConcern

from truetally.core import errors
from truetally.core.times import ClusterTime
from truetally.mongo.failures import Code, is_denied, is_no_collection, is_snapshot_lost
from truetally.mongo.queries import listed
from truetally.rollup.pipelines import other_sources
from truetally.source.rollups.reads import SERVER_CODES, options_at
from truetally.store.store import DatabaseStore

# Stages such as $indexStats, capped collections, and a pipeline that outlasts its snapshot.
_NO_SNAPSHOT_CODES = {Code.INVALID_OPTIONS, Code.SNAPSHOT_UNAVAILABLE, Code.SNAPSHOT_TOO_OLD}
# The network, an election, a lock, a killed plan or cursor, a moved chunk.
_PASSING_CODES = {6, 7, 24, 43, 63, 89, 91, 133, 134, 150, 175, 189, 202, 237, 262, 9001}


class InvalidPipeline(errors.InvalidPipeline, OperationFailure):
    """MongoDB's own refusal, which a caller's `except OperationFailure` still catches."""

    def __str__(self) -> str:
        return str(self.args[0])


def is_rejection(error: OperationFailure) -> bool:
    """MongoDB would refuse the same pipeline again."""
    passing = {*_PASSING_CODES, *SERVER_CODES, Code.SNAPSHOT_UNAVAILABLE}
    return not (
        error.code in passing or is_snapshot_lost(error) or is_denied(error) or error.timeout
    )


def rejection(error: OperationFailure) -> InvalidPipeline:
    cause = str((error.details or {}).get("errmsg", error)).rpartition(":: caused by ::")[2].strip()
    message = f"MongoDB rejects the pipeline: {cause[:500]}"
    refusal = InvalidPipeline(message, error.code, error.details)
    refusal.args = (message,)
    return refusal


def check_collection_name(name: Any) -> None:
    parts = name.split(".") if isinstance(name, str) else [""]
    if not all(parts) or "$" in name or "\0" in name:
        raise errors.InvalidPipeline(
            f"{str(name)[:80]!r} is not the name of a collection. Pass one as text, as in 'orders'."
        )


async def covering_time(store: DatabaseStore, collection: str, pipeline: Any) -> ClusterTime | None:
    """After every acknowledged write to all that the pipeline reads.

    None on shards if that includes a view or a time series, whose shards cannot be asked by name.
    """
    if not (await store.topology()).is_sharded:
        return await store.now()
    try:
        return await store.now(collection, *other_sources(pipeline))
    except OperationFailure as error:
        if not is_no_collection(error):
            raise
        return None


async def run_live(
    store: DatabaseStore, collection: str, pipeline: Any, at: ClusterTime | None
) -> list[Any]:
    """At the snapshot, or where MongoDB has none to give, as a plain read after it."""
    source = store.database.get_collection(collection, codec_options=store.caller_codec)
    try:
        try:
            if at is not None:
                return await listed(source.aggregate(pipeline, **options_at(at)))
        except OperationFailure as error:
            if error.code not in _NO_SNAPSHOT_CODES:
                raise
        return await listed(source.with_options(read_concern=ReadConcern()).aggregate(pipeline))
    except OperationFailure as error:
        if not is_rejection(error):
            raise
        raise rejection(error) from error
