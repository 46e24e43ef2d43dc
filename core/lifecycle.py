"""When a tenant's stored family may be served.

Invariants: only a finished reconcile leads to Fresh, time passing leads nowhere, and every
transition raises the family's state version, so that a reconcile applies at most once.
"""

from enum import StrEnum
from typing import Literal


class Lifecycle(StrEnum):
    MISSING = "Missing"
    INCOMPATIBLE = "Incompatible"
    STALE = "Stale"
    REBUILDING = "Rebuilding"
    FRESH = "Fresh"


Step = Literal["invalidate", "claim", "finish"]

# step: (the states that allow it, the state it leads to)
TRANSITIONS: dict[Step, tuple[frozenset[Lifecycle], Lifecycle]] = {
    "invalidate": (frozenset(Lifecycle), Lifecycle.STALE),
    "claim": (frozenset(Lifecycle), Lifecycle.REBUILDING),
    "finish": (frozenset({Lifecycle.REBUILDING}), Lifecycle.FRESH),
}
FOLDED = frozenset({Lifecycle.REBUILDING, Lifecycle.FRESH})


def worst(*states: Lifecycle) -> Lifecycle:
    return next(state for state in Lifecycle if state in states)


class FallbackReason(StrEnum):
    """Why a bundle was calculated live."""

    REQUESTED = "LiveRequested"
    NOT_ENABLED = "NotEnabled"
    SERVE_OFF = "ServeSwitchOff"
    WRITE_OFF = "WriteSwitchOff"
    CONSUMER_OFF = "ConsumerSwitchOff"
    SHADOW = "Shadow"
    MISSING = "Missing"
    INCOMPATIBLE = "Incompatible"
    STALE = "Stale"
    REBUILDING = "Rebuilding"
    CAPACITY = "StatisticsScopeCapacityExceeded"
    FENCED = "FamilyFenced"
    STREAM_BEHIND = "StreamBehind"
    STREAM_UNAVAILABLE = "StreamUnavailable"
    SOURCE_CHANGED = "SourceChanged"
    PENDING_WRITES = "PendingWrites"
    NO_ROLLUP = "NoRollup"
    UNSUPPORTED = "UnsupportedPipeline"
    UNCOUNTED = "UncountedDocuments"


class Unprovable(Exception):
    """The rows cannot be proved current, so the answer is calculated live."""

    def __init__(self, reason: FallbackReason) -> None:
        super().__init__(reason)
        self.reason = reason


class Damaged(Unprovable):
    """The rows hold what no count could. `sign` says what, for the log."""

    def __init__(self, sign: str) -> None:
        super().__init__(FallbackReason.STALE)
        self.sign = sign
