"""Keeps the ledger within `receipt_days` and `max_receipts`."""

from collections.abc import Iterable
from functools import partial

from truetally.projector.containment import contained
from truetally.projector.leader import Leader
from truetally.store import receipts


def reclaim_receipts(leader: Leader) -> None:
    store = leader.store
    for tenant in receipts.ledger_tenants(store):
        with contained("receipts", tenant):
            _reclaim(leader, receipts.surplus(store, tenant))
    _reclaim(leader, receipts.expired(store))


def _reclaim(leader: Leader, batches: Iterable[list[object]]) -> None:
    for ids in batches:
        leader.transact(partial(receipts.reclaim, leader.store, ids))
