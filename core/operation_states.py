"""The lifecycle of a fenced operation.

Invariants:
1. An operation holds its fence in exactly the unfinished states. The fence is taken in the
   transaction that claims, and dropped in the one that completes or releases.
2. Every step commits with a compare-and-set of the lease generation. A takeover raises the
   generation, so the earlier worker can take no further step.
3. A batch commits with its receipt and its progress, so it takes effect once.
4. A sealed operation has all of its input in the database: anyone can finish it.
5. Time passing ends nothing. An expired lease only lets another worker take over.
6. No step leads out of a finished state, or from aborting to completed.
"""

from enum import StrEnum
from typing import Literal


class State(StrEnum):
    RUNNING = "running"
    SEALED = "sealed"
    ABORTING = "aborting"
    COMPLETED = "completed"
    ABORTED = "aborted"


Step = Literal["batch", "seal", "complete", "abort", "release"]

UNFINISHED = (State.RUNNING, State.SEALED, State.ABORTING)

# step: (the states that allow it, the state it leads to or None to stay)
STEPS: dict[Step, tuple[tuple[State, ...], State | None]] = {
    "batch": (UNFINISHED, None),
    "seal": ((State.RUNNING,), State.SEALED),
    "complete": ((State.SEALED,), State.COMPLETED),
    "abort": ((State.RUNNING, State.SEALED), State.ABORTING),
    "release": ((State.ABORTING,), State.ABORTED),
}
