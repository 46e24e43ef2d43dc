"""Gets the stream past anything that cannot be folded, by recounting instead."""

import logging

from truetally.core.errors import TruetallyError
from truetally.mongo.failures import is_denied, is_outage, is_too_large, is_transient
from truetally.projector.fold import TooManyRows
from truetally.projector.health import Health
from truetally.projector.leader import Leader
from truetally.projector.restart import restart
from truetally.projector.tailer import Tailer

log = logging.getLogger("truetally.projector")

_TRIES = 5


class GuardedTailer:
    def __init__(self, leader: Leader, health: Health) -> None:
        self._leader = leader
        self._tailer = Tailer(leader, health)
        self._failed_at = -1
        self._failures = 0

    def run(self) -> None:
        try:
            self._tailer.run()
        except Exception as error:
            cause = self._reason_to_skip(error)
            if cause is None:
                raise
            log.warning("the stream cannot be folded from here", exc_info=True)
            self._failures = 0
            restart(self._leader, cause)

    def _reason_to_skip(self, error: Exception) -> str | None:
        if isinstance(error, TooManyRows) or is_too_large(error):
            return "transaction-too-large"
        if isinstance(error, TruetallyError):
            return None
        if is_outage(error) or is_transient(error) or is_denied(error):
            return None
        position = self._leader.position
        self._failures = self._failures + 1 if position == self._failed_at else 1
        self._failed_at = position
        return "stream-stalled" if self._failures >= _TRIES else None
