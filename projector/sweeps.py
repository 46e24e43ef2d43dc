"""Runs the routine work that a catalogue's procedures ask for."""

import time

from truetally.hook.operations import Operations
from truetally.hook.operations.runner import Runner
from truetally.projector.containment import contained
from truetally.projector.leader import Leader

# Looking for work may scan a whole collection, so it gets at most this share of the time.
_SEARCH_SHARE = 0.01


class Sweeps:
    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._next_start = 0.0

    def __call__(self) -> None:
        leader, store, started = self._leader, self._leader.store, time.monotonic()
        if started < self._next_start or not store.config.sweep:
            return
        operations = Operations(
            store.database, store.catalogue, store.config, on_progress=lambda it: leader.check()
        )
        working = 0.0
        for procedure in Runner(store).procedures():
            with contained("sweep", None):
                for piece in procedure.sweep(operations):
                    leader.check()
                    began = time.monotonic()
                    with contained("sweep", None):
                        piece()
                    working += time.monotonic() - began
        now = time.monotonic()
        self._next_start = now + (now - started - working) / _SEARCH_SHARE
