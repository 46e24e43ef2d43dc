"""On a sharded cluster, finds the positions that lie inside no transaction's events.

Only there do the rows agree with the ledger about which writes are folded.
"""

import time
from collections.abc import Hashable, Sequence

from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.store.cursor import Event, transaction_of
from truetally.store.shards import Window, settle
from truetally.store.store import Store

# Each window makes every server write a no-op, so an idle projector takes fewer.
_BUSY_SECONDS = 0.2
_IDLE_SECONDS = 1.0


class Cuts:
    """`latest` is the latest whole position found so far, or 0."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._window: Window | None = None
        self._settled_at = 0.0
        self._earliest: ClusterTime | None = None
        self.latest: ClusterTime = 0

    def forget(self) -> None:
        """Call this on dropping events up to a position that may not be whole."""
        self._window, self._earliest, self.latest = None, None, 0

    def look(self, through: ClusterTime, events: Sequence[Event], is_urgent: bool) -> None:
        """`events` are those not yet folded, up to `through`."""
        if self._window and through >= self._window.horizon:
            window, self._window = self._window, None
            # A transaction that began before our first event has ended by the first horizon.
            self._earliest = self._earliest or window.horizon
            cut = _latest_gap(events, window.at)
            if cut >= self._earliest:
                self.latest = max(self.latest, cut)
        elif self._window is None:
            pause = 0.0 if is_urgent else _BUSY_SECONDS if events else _IDLE_SECONDS
            if time.monotonic() >= self._settled_at + pause:
                self._window = run_sync(settle(self._store, time.monotonic() + _IDLE_SECONDS))
                self._settled_at = time.monotonic()


def _latest_gap(events: Sequence[Event], at: ClusterTime) -> ClusterTime:
    spans: dict[Hashable, tuple[ClusterTime, ClusterTime]] = {}
    for event in events:
        if key := transaction_of(event):
            spans[key] = spans.get(key, (event.time,))[0], event.time
    # Latest start first, so a step back never lands inside one that was passed over.
    for first, last in reversed(spans.values()):
        if first <= at < last:
            at = first - 1
    return at
