"""What one process remembers of rollups."""

import threading
import time
from dataclasses import dataclass
from typing import NamedTuple

from cachetools import LRUCache

from truetally.core.lifecycle import FallbackReason
from truetally.core.locks import exclusive
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.reader.rollups.tails import Tail
from truetally.reader.snapshots import Memory
from truetally.store.rollups.records import Rollup

_ANSWER_OVERHEAD_BYTES = 500
# After a tail was too long to count, reads do not try it again for this long.
_GIVE_UP_SECONDS = 10.0


class CachedAnswer(NamedTuple):
    """It stands for as long as the tail has this `version`."""

    version: object
    outcome: bytes | FallbackReason  # the documents as BSON, or why the rows cannot give them
    size: int


@dataclass
class CachedBuild:
    gate: Gate  # lets concurrent requests share the counting of a tail
    tail: Tail | None = None
    _given_up: tuple[ClusterTime | None, float] = None, 0.0

    def give_up(self, position: ClusterTime | None) -> None:
        self._given_up = position, time.monotonic() + _GIVE_UP_SECONDS

    def has_given_up(self, position: ClusterTime | None) -> bool:
        return position == self._given_up[0] and time.monotonic() < self._given_up[1]


class RollupCache:
    def __init__(self, memory: Memory, max_bytes: int) -> None:
        self._memory = memory
        # By collection. These are only hints, which each new tail's snapshot confirms.
        self._lists: dict[str, list[Rollup]] = {}
        self._builds: dict[str, CachedBuild] = {}
        self._answers: LRUCache[tuple[str, bytes], CachedAnswer] = LRUCache(
            max_bytes, lambda it: it.size
        )
        self.lock = threading.RLock()

    def rollups_of(self, collection: str) -> list[Rollup]:
        return self._lists.get(collection, [])

    def set_rollups(self, collection: str, rollups: list[Rollup]) -> None:
        for gone in {it.id for it in self.rollups_of(collection)} - {it.id for it in rollups}:
            self._builds.pop(gone, None)
        if rollups:
            self._lists[collection] = rollups
        else:
            self._lists.pop(collection, None)

    def build(self, rollup: Rollup) -> CachedBuild:
        found = self._builds.get(rollup.id)
        return found or self._builds.setdefault(rollup.id, CachedBuild(self._memory.gate()))

    @exclusive
    def recall(self, tail: Tail, pipeline: bytes) -> bytes | FallbackReason | None:
        answer = self._answers.get((tail.rollup.id, pipeline))
        return answer.outcome if answer and answer.version is tail.version else None

    @exclusive
    def remember(self, tail: Tail, pipeline: bytes, outcome: bytes | FallbackReason) -> None:
        size = len(outcome) + len(pipeline) + _ANSWER_OVERHEAD_BYTES
        if size <= self._answers.maxsize:
            self._answers[tail.rollup.id, pipeline] = CachedAnswer(tail.version, outcome, size)
