"""Every error a user can meet, sorted by whose move it is. The class name is the public code."""

from typing import ClassVar


class TruetallyError(Exception):
    """The message says what happened and what to do."""

    http_status: ClassVar[int] = 500

    def to_dict(self) -> dict[str, object]:
        return {"error": type(self).__name__, "message": str(self)}


# The caller must change the request.


class Unauthenticated(TruetallyError):
    http_status = 401


class StatisticsUnavailable(TruetallyError):
    """Unknown, deleted, foreign and forbidden look alike, so that none can be probed for."""

    http_status = 404

    def __init__(
        self,
        message: str = "The tenant or scope does not exist, or you may not read it. "
        "Check the ids and your membership.",
    ) -> None:
        super().__init__(message)


class InvalidSelection(TruetallyError):
    http_status = 422


class InvalidCommand(TruetallyError):
    http_status = 422


class InvalidPipeline(TruetallyError):
    """It is no pipeline, is past a limit, or names a collection that does not exist."""

    http_status = 422


class UnsupportedPipeline(TruetallyError):
    """No rollup can be made from it, or it does not only read."""

    http_status = 422


class RollupNotFound(TruetallyError):
    http_status = 404


class UnreadableFile(TruetallyError):
    http_status = 422


class DocumentNotFound(TruetallyError):
    http_status = 404


class StatisticsSelectionCapacityExceeded(TruetallyError):
    http_status = 413


class StatisticsHistoryPageCapacityExceeded(TruetallyError):
    http_status = 413


class StatisticsResponseCapacityExceeded(TruetallyError):
    http_status = 413


class HistoryCheckpointUnavailable(TruetallyError):
    http_status = 410

    def __init__(self, message: str, checkpoint_id: str, observed_at: str, reason: str) -> None:
        super().__init__(message)
        self.checkpoint_id, self.observed_at, self.reason = checkpoint_id, observed_at, reason

    def to_dict(self) -> dict[str, object]:
        facts = ("checkpoint_id", "observed_at", "reason")
        return {**super().to_dict(), **{name: getattr(self, name) for name in facts}}


class OperationTooOld(TruetallyError):
    http_status = 410


# Another write got there first.


class OperationConflict(TruetallyError):
    http_status = 409


class RevisionConflict(TruetallyError):
    http_status = 409


class DocumentExists(TruetallyError):
    http_status = 409


class FamilyFenced(TruetallyError):
    http_status = 409


class BulkSourceIncomplete(TruetallyError):
    """A bulk change stopped part of the way. Its committed batches stay."""

    http_status = 409


class LeaseLost(TruetallyError):
    http_status = 409


# The same request may succeed later.


class StatisticsInclusionRecalculationInProgress(TruetallyError):
    http_status = 503


class StatisticsBundleSnapshotUnavailable(TruetallyError):
    http_status = 503


class StatisticsIdempotencyCapacityExceeded(TruetallyError):
    http_status = 503


class StatisticsSubscriberCapacityExceeded(TruetallyError):
    http_status = 503


class CommitUnknown(TruetallyError):
    """The write may have committed. Repeating it with the same operation settles the matter."""

    http_status = 503


class ServerUnreachable(TruetallyError):
    http_status = 503


# The operator or the catalogue's author must act.


class InvalidCatalogue(TruetallyError):
    pass


class InvalidConfiguration(TruetallyError):
    pass


class InvalidSettings(TruetallyError):
    """A tenant's settings document cannot be read."""


class NotInitialised(TruetallyError):
    http_status = 503


class UnsupportedServer(TruetallyError):
    pass


class UnsupportedFormat(TruetallyError):
    pass


class MissingPrivilege(TruetallyError):
    pass


class LocalServerError(TruetallyError):
    pass


class CheckpointCapacityExceeded(TruetallyError):
    http_status = 413
