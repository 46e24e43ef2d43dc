"""A term, as one catalogue's work sees it."""

import threading

from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.projector.term import Term
from truetally.store.lease import Holder
from truetally.store.store import Store


class Leader:
    def __init__(self, store: Store, term: Term) -> None:
        self.store = store
        self.term = term
        self.transact = term.transact
        self.check = term.check
        self.resign = term.resign
        self.needs_repairs = threading.Event()
        self.needs_checkpoints = threading.Event()
        self.has_jobs = threading.Event()
        self.setup_changed = threading.Event()
        self.first_backfill_at: ClusterTime = 0
        # The tenants of the fleet job under way, listed once per term.
        self.fleets: dict[str, list[str]] = {}
        # What is left of that job's batch, so that its next slice need not count it again.
        self.batched: dict[str, str | None] = {}
        # Two reconciles of one tenant would only undo each other's claim.
        self.reconciling = threading.Lock()
        self.checkpointing = threading.RLock()

    @classmethod
    def elect(cls, store: Store, name: str) -> Leader | None:
        """The lease for one write or a few, if it is free. Nothing renews it."""
        term = Term.elect(store, Holder(name))
        return cls(store, term) if term else None

    def fold_to_now(self, seconds: float | None = None) -> bool:
        """Waits until every write so far is folded. False if that takes longer than `seconds`."""
        return self.term.fold_to(run_sync(self.store.now()), seconds)
