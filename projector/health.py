"""What the daemon knows of its own state, for probes and for the lag metric."""

import logging
import time

from pymongo.errors import PyMongoError

from truetally.core.errors import TruetallyError
from truetally.core.times import SECOND, ClusterTime
from truetally.mongo.failures import explain

log = logging.getLogger("truetally.projector")

FOLD = "fold"


class Health:
    def __init__(self, deadline_seconds: float) -> None:
        self._deadline_seconds = deadline_seconds
        self._progress_at = time.monotonic()
        self._has_contact = False
        self._oldest_unfolded: float | None = None
        self._folded: ClusterTime = 0
        self._troubles: dict[str, TruetallyError] = {}
        self.is_leader = False

    def note_standby(self) -> None:
        self.is_leader, self._oldest_unfolded, self._folded = False, None, 0
        self._note_progress()

    def note_poll(self, folded: ClusterTime, is_caught_up: bool) -> None:
        # An idle server's cluster time stands still, so being caught up is dated by our clock.
        since = time.time() if is_caught_up else folded // SECOND
        self._oldest_unfolded = max(since, self._oldest_unfolded or 0)
        # Reading again the events whose commit keeps failing is no recovery.
        if is_caught_up or folded > self._folded:
            self.note_success(FOLD)
        self._folded = max(folded, self._folded)
        self._note_progress()

    def report(self, task: str, error: Exception) -> None:
        """It stands until that same task succeeds, and is logged when it is news."""
        trouble = _typed(task, error)
        if str(self._troubles.get(task)) != str(trouble):
            defect = None if isinstance(error, PyMongoError | TruetallyError) else error
            log.warning(
                "will try again", extra={"task": task, "error": str(trouble)}, exc_info=defect
            )
        self._troubles[task] = trouble

    def forget_troubles(self) -> None:
        self._troubles = {}

    def note_success(self, task: str) -> None:
        self._troubles.pop(task, None)

    @property
    def trouble(self) -> TruetallyError | None:
        return next(iter(self._troubles.copy().values()), None)

    @property
    def problem(self) -> str | None:
        """Every task's trouble, each said once."""
        return " ".join(dict.fromkeys(map(str, self._troubles.copy().values()))) or None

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
        self._progress_at, self._has_contact = time.monotonic(), True


def _typed(task: str, error: Exception) -> TruetallyError:
    if isinstance(error, PyMongoError):
        return explain(error)
    if isinstance(error, TruetallyError):
        return error
    return TruetallyError(f"The task {task!r} raised {error!r:.200}. The log has the traceback.")
