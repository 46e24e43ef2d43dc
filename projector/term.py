"""One term as the lease holder. Every write of a term goes through `Term.transact`."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pymongo.errors import PyMongoError

from truetally.core.errors import LeaseLost
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Session
from truetally.store import lease, position
from truetally.store.lease import Holder
from truetally.store.position import Position
from truetally.store.store import DatabaseStore
from truetally.store.transactions import transact


class Term:
    def __init__(self, store: DatabaseStore, fencing_token: int, session: Session) -> None:
        self.store = store
        self._fencing_token = fencing_token
        self._session = session
        self._writing = threading.Lock()
        self._folded = threading.Condition()
        self.ended = threading.Event()
        # Held from a fold's first count to its commit.
        self.folding = threading.Lock()
        # The time that this term has folded through or checked, and one that somebody waits for.
        self.position: ClusterTime = 0
        self.wanted: ClusterTime = 0
        self.fold_wanted = threading.Event()
        # A term that is never renewed makes one write or a few, and has no such limit.
        self._lapses_at = math.inf

    @classmethod
    def elect(cls, store: DatabaseStore, holder: Holder) -> Term | None:
        session = store.client.start_session(causal_consistency=False)
        fencing_token = None
        try:
            fencing_token = run_sync(lease.acquire(store, holder, session))
        finally:
            if fencing_token is None:
                session.end_session()
        return None if fencing_token is None else cls(store, fencing_token, session)

    def renew(self) -> None:
        lapses_at = time.monotonic() + self.store.config.lease_seconds
        self._lapses_at = min(self._lapses_at, lapses_at)
        if not run_sync(lease.renew(self.store, self._fencing_token)):
            raise _lost()
        self.check()
        self._lapses_at = lapses_at

    def end(self) -> None:
        """Allows no further transaction. It does not wait for the server."""
        self.ended.set()
        self.fold_wanted.set()
        with self._folded:
            self._folded.notify_all()

    def resign(self) -> None:
        """Lets a transaction under way finish, and frees the lease."""
        self.end()
        with self._writing, suppress(PyMongoError):
            try:
                run_sync(lease.release(self.store, self._fencing_token))
            finally:
                self._session.end_session()

    def check(self) -> None:
        """Long work calls this between its steps."""
        # Even if nobody took the lease: a restore may have undone what this term has counted.
        if self.ended.is_set() or time.monotonic() > self._lapses_at:
            raise _lost()

    def transact[T](self, work: Callable[[Session], T]) -> T:
        """Commits only while this term's fencing token is the current one."""

        async def fenced(session: Session) -> T:
            self.check()
            if not await position.is_current(self.store, session, self._fencing_token):
                raise _lost()
            return work(session)

        with self._writing:
            self.check()
            return run_sync(transact(self.store, fenced, self._session, can_shrink=True))

    @contextmanager
    def paused_fold(self) -> Iterator[Position]:
        """The position stands still meanwhile. Call `fold_to_now` between two pauses."""
        with self.folding:
            self.check()
            yield run_sync(position.read_position(self.store))

    def note_position(self, through: ClusterTime) -> None:
        with self._folded:
            self.position = through
            self._folded.notify_all()

    def await_stream(self) -> None:
        """Waits until the stored position has been found valid, or has been replaced."""
        self.fold_to(1)

    def fold_to_now(self, seconds: float | None = None) -> bool:
        return self.fold_to(run_sync(self.store.now()), seconds)

    def fold_to(self, at: ClusterTime, seconds: float | None = None) -> bool:
        """Waits until every write through `at` is folded. False if that takes over `seconds`."""
        deadline = None if seconds is None else time.monotonic() + seconds
        with self._folded:
            while self.position < at:
                self.check()
                self.wanted = max(self.wanted, at)
                self.fold_wanted.set()
                if deadline is not None and time.monotonic() > deadline:
                    return False
                self._folded.wait(0.5)
        return True


def _lost() -> LeaseLost:
    return LeaseLost("The lease has run out or passed on. Its next holder carries on from here.")
