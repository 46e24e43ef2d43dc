"""MongoDB's errors, sorted by what to do about them."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from pymongo.errors import (
    BulkWriteError,
    ConnectionFailure,
    ExecutionTimeout,
    NetworkTimeout,
    PyMongoError,
    WTimeoutError,
)

from truetally.core.errors import (
    CommitUnknown,
    InvalidConfiguration,
    MissingPrivilege,
    ServerUnreachable,
    TruetallyError,
    UnsupportedServer,
)
from truetally.mongo.clients import NEEDS_WHOLE_API


class Code(IntEnum):
    UNAUTHORIZED = 13
    AUTHENTICATION_FAILED = 18
    INDEX_NOT_FOUND = 27
    NAMESPACE_EXISTS = 48
    MAX_TIME_EXPIRED = 50
    INVALID_OPTIONS = 72
    NO_REPLICATION = 76
    WRITE_CONFLICT = 112
    NOT_A_REPLICA_SET = 123
    CAPPED_POSITION_LOST = 136
    SNAPSHOT_TOO_OLD = 239
    SNAPSHOT_UNAVAILABLE = 246
    STALE_CHUNK_HISTORY = 250
    NO_SUCH_TRANSACTION = 251
    TRANSACTION_TOO_LARGE = 257
    INVALID_RESUME_TOKEN = 260
    CHANGE_STREAM_FATAL = 280
    CHANGE_STREAM_HISTORY_LOST = 286
    TRANSACTION_EXCEEDED_LIFETIME = 290
    API_STRICT = 323
    TRANSACTION_TOO_LARGE_FOR_CACHE = 388
    ATLAS_ERROR = 8000
    OBJECT_TOO_LARGE = 10334
    DUPLICATE_KEY = 11000


# Atlas reports what a tier or a user may not do under a code of its own.
_DENIED = {Code.UNAUTHORIZED, Code.AUTHENTICATION_FAILED, Code.ATLAS_ERROR}
_STANDALONE = {Code.NO_REPLICATION, Code.NOT_A_REPLICA_SET}
_STREAM_LOST = {
    Code.CAPPED_POSITION_LOST,
    Code.INVALID_RESUME_TOKEN,
    Code.CHANGE_STREAM_FATAL,
    Code.CHANGE_STREAM_HISTORY_LOST,
    Code.OBJECT_TOO_LARGE,
}
_TOO_LARGE = {
    Code.TRANSACTION_TOO_LARGE,
    Code.TRANSACTION_EXCEEDED_LIFETIME,
    Code.TRANSACTION_TOO_LARGE_FOR_CACHE,
}

NEEDS_REPLICA_SET = (
    "This MongoDB is a standalone server, which has no transactions or change streams. "
    "Restart it with --replSet and run rs.initiate(), or use `truetally local start`."
)


def code_of(error: BaseException) -> int | None:
    if isinstance(error, BulkWriteError):  # its own code only says "some writes failed"
        causes = error.details.get("writeErrors") or error.details.get("writeConcernErrors")
        return int(causes[0]["code"]) if causes else None
    return getattr(error, "code", None)


def is_outage(error: BaseException) -> bool:
    """The server is away or between primaries, which says nothing about the work."""
    is_away = isinstance(error, ConnectionFailure | CommitUnknown | ServerUnreachable)
    return is_away and not isinstance(error, NetworkTimeout)


def is_snapshot_lost(error: BaseException) -> bool:
    """The server no longer keeps the time that was read at."""
    return code_of(error) in (Code.SNAPSHOT_TOO_OLD, Code.STALE_CHUNK_HISTORY)


def is_before_a_catalog_change(error: BaseException) -> bool:
    """A router reads an unsharded collection at no time before its last index build or collMod."""
    return code_of(error) == Code.SNAPSHOT_UNAVAILABLE


def is_transient(error: BaseException) -> bool:
    """The transaction did not commit, and may if it is run again."""
    return isinstance(error, PyMongoError) and error.has_error_label("TransientTransactionError")


def is_denied(error: BaseException) -> bool:
    return code_of(error) in _DENIED


def is_stream_lost(error: BaseException) -> bool:
    """Reopening at the same place would fail again."""
    return code_of(error) in _STREAM_LOST


def is_unexplained(error: BaseException) -> bool:
    """Neither an outage, a conflict nor a refusal, so it may well come again at the same place."""
    is_known = is_outage(error) or is_transient(error) or is_denied(error)
    return not is_known and not isinstance(error, TruetallyError)


def is_no_collection(error: PyMongoError) -> bool:
    """How a router refuses to take a view's or a time series' shards into a transaction."""
    # InvalidNamespace, CommandNotSupportedOnView, InvalidPipelineOperator, not in a transaction.
    return code_of(error) in (73, 166, 168, 263)


def is_too_large(error: BaseException) -> bool:
    return code_of(error) in _TOO_LARGE


def is_lasting(error: BaseException) -> bool:
    """Trying again at once cannot help."""
    return code_of(error) in {*_DENIED, *_STANDALONE, Code.API_STRICT}


def explain(error: PyMongoError) -> TruetallyError:
    """A driver's error as one with a remedy."""
    detail = str((getattr(error, "details", None) or {}).get("errmsg") or error)
    detail = detail.partition(" (configured timeouts")[0].partition(", Timeout:")[0][:300]
    if code_of(error) == Code.API_STRICT:
        return InvalidConfiguration(NEEDS_WHOLE_API)
    if code_of(error) == Code.ATLAS_ERROR:
        return MissingPrivilege(
            f"Atlas refused this ({detail}). Check the credentials in the URI, the limits of the "
            "cluster's tier, and the role that `truetally init --print --atlas` shows."
        )
    if is_denied(error):
        return MissingPrivilege(
            f"MongoDB refused this user ({detail}). Check the credentials in the URI, and grant "
            "the role that `truetally init --print` shows."
        )
    if code_of(error) in _STANDALONE:
        return UnsupportedServer(NEEDS_REPLICA_SET)
    if isinstance(error, WTimeoutError):
        return CommitUnknown(
            "No majority of the members confirmed the write in time, and it may yet take effect. "
            "Bring the members back, then repeat it."
        )
    if isinstance(error, NetworkTimeout | ExecutionTimeout):
        return ServerUnreachable(
            f"MongoDB did not answer in time ({detail}). Check that a majority of its members "
            "is up. If they are well, raise or remove the client's timeoutMS and socketTimeoutMS."
        )
    if isinstance(error, ConnectionFailure):
        return ServerUnreachable(
            f"No MongoDB primary answered ({detail}). Check the URI and that the server runs, "
            "or start one with `truetally local start`."
        )
    return TruetallyError(f"MongoDB reported: {detail}. Run `truetally doctor` to find the cause.")


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except TruetallyError:  # MongoDB's refusal of a pipeline is both kinds.
        raise
    except PyMongoError as error:
        raise explain(error) from error
