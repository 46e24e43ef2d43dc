"""What the engine asks of a deployment."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from truetally.core.times import ClusterTime


class Window(NamedTuple):
    """Every change that a snapshot at `at` holds has its event at or before `horizon`.

    `primary` changes when another server process or term gave the time.
    """

    at: ClusterTime
    horizon: ClusterTime
    primary: object = None


class Topology(Protocol):
    """`collections` are those whose writes the time must cover. The caller may read the first."""

    # On shards an event can be later than the first snapshot that holds its change, and a
    # collection can be replaced with no event.
    is_sharded: bool
    # How long the server may hold back an empty batch of events.
    await_ms: int
    # How often it is reasonable to call `window` in a loop.
    poll_seconds: float

    async def now(self, collections: Sequence[str]) -> ClusterTime:
        """A real cluster time at or after every write that a majority has acknowledged."""

    async def window(self, collections: Sequence[str], deadline: float) -> Window | None:
        """A window that begins now. None if it stays open past the `time.monotonic` deadline."""

    async def cluster_id(self) -> object:
        """What tells this deployment from a copy of it."""
