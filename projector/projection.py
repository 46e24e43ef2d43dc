"""The seam between the daemon's one stream and the kinds of definition that it keeps current."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.queries import Session
from truetally.mongo.watches import Watch

# Runs in a transaction, perhaps several times.
Write = Callable[[Session], object]

_ROWS_PER_EVENT = 2


class TooManyRows(Exception):
    """The span writes more documents than one transaction should."""


def max_rows_for(span: Span, usual: int, backlog_factor: int) -> int:
    """A backlog may write more, since each half of it would write nearly the same rows."""
    return min(max(usual, _ROWS_PER_EVENT * len(span.events)), backlog_factor * usual)


class StartOver(Exception):
    """The rows cannot be carried any further, and must be counted again."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


class Projection(Protocol):
    """Rows that equal a count of the source at their time in the position."""

    @property
    def key(self) -> str:
        """Its name in the position. It has no dot."""

    @property
    def watches(self) -> Sequence[Watch]: ...

    def check(self, position: ClusterTime | None) -> None:
        """Runs as the stream opens, and on shards before each fold. Raises StartOver."""

    def invalidate(self, cause: str, session: Session) -> None:
        """Makes the rows unservable, in the transaction that removes their time."""

    def begin(self, cause: str) -> tuple[ClusterTime, Write]:
        """A present time to fold from, and what must commit with it."""

    def is_cheaper_to_recount(self, span: Span) -> bool:
        """If so, `prepare` would start over, and the rest of a backlog need not be read."""

    def prepare(self, span: Span) -> Write:
        """Counts, and returns what commits with the position. Raises TooManyRows or StartOver."""

    def give_up(self, span: Span) -> Write:
        """For a span that is too large and cannot be halved. It may raise StartOver."""

    def committed(self, span: Span | None) -> None:
        """After a fold, or with None after `begin`."""


class PeriodicTask(NamedTuple):
    """Repeats in a thread of its own, after each pause or as soon as `wake` is set."""

    name: str
    pause_seconds: float
    run: Callable[[], None]
    wake: threading.Event | None = None


class Definitions(Protocol):
    """One catalogue, or all rollups, during one term."""

    @property
    def list_watches(self) -> Sequence[Watch]:
        """After an event in one of these collections, `projections` is asked again."""

    def projections(self) -> Sequence[Projection]: ...

    def tasks(self, only_job: str | None) -> Sequence[PeriodicTask]:
        """A command that borrows the lease does its own job and nothing else."""
