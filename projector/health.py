"""What the daemon knows of its own state, for probes and for the lag metric."""

import time

from truetally.core.times import SECOND, ClusterTime


class Health:
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds
        self._progress_at = time.monotonic()
        self._has_contact = False
        self._oldest_unfolded: float | None = None
        self.is_leader = False
        self.problem: str | None = None

    def note_standby(self) -> None:
        self.is_leader, self._oldest_unfolded = False, None
        self._note_progress()

    def note_poll(self, folded: ClusterTime, is_caught_up: bool) -> None:
        # An idle server's cluster time stands still, so being caught up is dated by our clock.
        since = time.time() if is_caught_up else folded // SECOND
        self._oldest_unfolded = max(since, self._oldest_unfolded or 0)
        self._note_progress()

    @property
    def lag_seconds(self) -> float | None:
        """Rises by itself whenever the stream is not seen to be drained. None where unknown."""
        if not self.is_leader or self._oldest_unfolded is None:
            return None
        return max(time.time() - self._oldest_unfolded, 0.0)

    @property
    def is_alive(self) -> bool:
        return time.monotonic() - self._progress_at < self._deadline_seconds

    @property
    def is_ready(self) -> bool:
        return self._has_contact and self.is_alive and self.problem is None

    def _note_progress(self) -> None:
        self._progress_at, self._has_contact, self.problem = time.monotonic(), True, None
