"""One term as the lease holder. Every write of a term goes through `Leader.transact`."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from pymongo.errors import PyMongoError

from truetally.core.errors import LeaseLost
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Session
from truetally.store import clock, lease
from truetally.store.store import Store
from truetally.store.transactions import transact

T = TypeVar("T")


class Leader:
    def __init__(self, store: Store, holder: str, generation: int, session: Session) -> None:
        self.store = store
        self._holder = holder
        self._generation = generation
        self._session = session
        self._writing = threading.Lock()
        self._folded = threading.Condition()
        self.has_ended = False
        # The position that this term has committed or checked, and one that somebody waits for.
        self.position: ClusterTime = 0
        self.wanted: ClusterTime = 0
        self.needs_repairs = threading.Event()
        # The tenants of the fleet job under way, listed once per term.
        self.fleets: dict[str, list[str]] = {}
        # Two reconciles of one tenant would only undo each other's claim.
        self.reconciling = threading.Lock()

    @classmethod
    def elect(cls, store: Store, holder: str) -> "Leader | None":
        session = store.client.start_session(causal_consistency=False)
        generation = None
        try:
            generation = run_sync(lease.acquire(store, holder, session))
        finally:
            if generation is None:
                session.end_session()
        return None if generation is None else cls(store, holder, generation, session)

    def renew(self) -> None:
        if not run_sync(lease.renew(self.store, self._holder, self._generation)):
            raise _lost()

    def end(self) -> None:
        """Allows no further transaction. It does not wait for the server."""
        self.has_ended = True
        with self._folded:
            self._folded.notify_all()

    def resign(self) -> None:
        """Lets a transaction under way finish, and frees the lease."""
        self.end()
        with self._writing, suppress(PyMongoError):
            try:
                run_sync(lease.release(self.store, self._holder, self._generation))
            finally:
                self._session.end_session()

    def check(self) -> None:
        """Long work calls this between its steps."""
        if self.has_ended:
            raise _lost()

    def transact(self, work: Callable[[Session], T]) -> T:
        """Commits only while this term's generation is the current one."""

        async def fenced(session: Session) -> T:
            self.check()
            ours = {"_id": "position", "generation": self._generation}
            result = self.store.control.update_one(ours, {"$inc": {"commits": 1}}, session=session)
            if not result.matched_count:
                raise _lost()
            return work(session)

        with self._writing:
            self.check()
            return run_sync(transact(self.store, fenced, self._session, can_shrink=True))

    def note_position(self, position: ClusterTime) -> None:
        with self._folded:
            self.position = position
            self._folded.notify_all()

    def await_stream(self) -> None:
        """Waits until the stored position has been found valid, or has been replaced."""
        with self._folded:
            while not self.position:
                self.check()
                self._folded.wait(0.5)

    def fold_to_now(self, seconds: float | None = None) -> bool:
        """Waits until every write so far is folded. False if that takes longer than `seconds`."""
        now = run_sync(clock.now(self.store))
        deadline = None if seconds is None else time.monotonic() + seconds
        with self._folded:
            while self.position < now:
                self.check()
                self.wanted = max(self.wanted, now)
                if deadline is not None and time.monotonic() > deadline:
                    return False
                self._folded.wait(0.5)
        return True


def _lost() -> LeaseLost:
    return LeaseLost("Another projector holds the lease now, and carries on from here.")
