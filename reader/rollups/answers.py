"""What `aggregate` and `count_documents` return: PyMongo's own result, and where it came from."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Self

from truetally.core.lifecycle import FallbackReason
from truetally.core.times import ClusterTime, format_time

_DETAILS = {
    FallbackReason.REQUESTED: "The caller asked for a live answer.",
    FallbackReason.NO_ROLLUP: "The collection has no rollup.",
    FallbackReason.UNCOUNTED: "The pipeline reaches documents that the rollup cannot count.",
    FallbackReason.REBUILDING: "The rollup is being built.",
    FallbackReason.STALE: "The rollup waits for `truetally run` to build it again.",
    FallbackReason.STREAM_BEHIND: "The changes that the rollup lacks are too many or too old to "
    "add. `truetally run` keeps it current.",
    FallbackReason.STREAM_UNAVAILABLE: "The database's changes cannot be read.",
    FallbackReason.SOURCE_CHANGED: "A collection was dropped or replaced. `truetally run` builds "
    "the rollup again.",
    FallbackReason.PENDING_WRITES: "A transaction across shards is slow to commit.",
}


class Fallback(NamedTuple):
    reason: FallbackReason
    detail: str

    @classmethod
    def of(cls, reason: FallbackReason) -> Fallback:
        return cls(reason, _DETAILS.get(reason, "The rollup cannot be proved current."))


class Sourced:
    read_source: Literal["Materialized", "AuthoritativeFallback"]
    fallback_reason: str | None
    detail: str | None  # the reason as a sentence
    rollup: str | None
    as_of: str

    def _from(self, source: str | Fallback, at: ClusterTime) -> Self:
        """`source` is a rollup's name, or why none was used."""
        self.as_of = format_time(at)
        if isinstance(source, Fallback):
            self.read_source, self.rollup = "AuthoritativeFallback", None
            self.fallback_reason, self.detail = source.reason.value, source.detail
        else:
            self.read_source, self.rollup = "Materialized", source
            self.fallback_reason = self.detail = None
        return self


class Answer(list[Any], Sourced):
    @classmethod
    def of(cls, documents: Iterable[Any], source: str | Fallback, at: ClusterTime) -> Answer:
        return cls(documents)._from(source, at)


class DocumentCount(int, Sourced):
    @classmethod
    def of(cls, answer: Answer) -> DocumentCount:
        count = cls(answer[0]["n"] if answer else 0)
        vars(count).update(vars(answer))
        return count
