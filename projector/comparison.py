"""A tenant's stored rows beside a recount at the time that those rows stand for."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from truetally.core.deltas import Change, RowId
from truetally.core.keys import Buckets, add_buckets
from truetally.core.lifecycle import FOLDED
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document, read_at
from truetally.projector.leader import Leader
from truetally.store import clock, shards
from truetally.store.controls import read_controls
from truetally.store.recount import Scan, Tally, changes_of, plan_scans, recount
from truetally.store.rows import buckets_of, describe, fits, row_id, rows_of
from truetally.store.store import Store
from truetally.store.stream_order import corrections, is_whole

Difference = dict[RowId, Buckets]

_MAX_EVIDENCE = 1_000
_SETTLE_SECONDS = 10.0


class Superseded(Exception):
    """The families were invalidated or claimed again since the reconcile read them."""


@dataclass(frozen=True)
class Comparison:
    """`differences` is, per family, what the rows lack. A damaged row is in it even if empty."""

    at: ClusterTime
    epochs: dict[str, int]
    counted: Difference
    differences: dict[str, Difference]
    oversized: set[str]

    def evidence(self, family: str) -> Document:
        wrong = [
            (row, bucket, lacking)
            for row, moved in sorted(self.differences[family].items())
            for bucket, lacking in sorted(moved.items())
        ]
        mismatches = []
        for row, bucket, lacking in wrong[:_MAX_EVIDENCE]:
            live = self.counted.get(row, {}).get(bucket, 0)
            place = describe(row.row, row.partition, bucket)
            mismatches.append({**place, "stored": live - lacking, "live": live})
        return {"mismatch_count": len(wrong), "mismatches": mismatches}


def compare(leader: Leader, tenant: str, families: list[str], scan: Scan | None) -> Comparison:
    store = leader.store
    at = run_sync(clock.now(store))
    controls = run_sync(read_controls(store, tenant, at))
    states, position = controls.state.families, controls.position.time
    if position is None or any(states[name].lifecycle not in FOLDED for name in families):
        raise Superseded
    # Rows commit after their position, so they are read as of now and the source as of then.
    selector = {"$or": [rows_of(tenant, name) for name in families]}
    documents = run_sync(read_at(store.rows, [{"$match": selector}], at))
    stored = {row_id(document): buckets_of(document) for document in documents}
    counted: Difference = {}
    bases = {name: max(position, states[name].floor) for name in families}
    unfolded: list[Change] = []
    if run_sync(clock.is_routed(store)):
        [stamp] = run_sync(read_at(store.control, [{"$match": {"_id": "position"}}], at))
        if not is_whole(stamp) or max(bases.values()) > position:
            raise Superseded
        unfolded = [] if scan else _ahead_of_the_stream(store, tenant, position)
    for tally in _tallies(leader, tenant, bases, scan):
        for change in unfolded:
            tally.add(change.after, -1)
            tally.add(change.before, 1)
        for moves in tally.all_moves():
            for row, buckets in moves.stored().items():
                add_buckets(counted.setdefault(row, {}), buckets)
    differences: dict[str, Difference] = {name: {} for name in families}
    for row in stored.keys() | counted.keys():
        have, whole = stored.get(row, ({}, True))
        difference = dict(counted.get(row, {}))
        add_buckets(difference, have, -1)
        if difference or not whole:
            differences[row.family][row] = difference
    oversized = {row.family for row, it in counted.items() if not fits(it, store.config)}
    epochs = {name: states[name].epoch for name in families}
    return Comparison(at, epochs, counted, differences, oversized)


def _ahead_of_the_stream(store: Store, tenant: str, position: ClusterTime) -> list[Change]:
    """The changes that a snapshot at the position holds, and that are still to be folded."""
    window = run_sync(shards.settle(store, time.monotonic() + _SETTLE_SECONDS))
    if window is None:
        raise Superseded
    late = run_sync(changes_of(store, tenant, position, window.horizon))
    return run_sync(corrections(store, tenant, position, late))


def _tallies(
    leader: Leader, tenant: str, bases: dict[str, ClusterTime], scan: Scan | None
) -> Iterator[Tally]:
    groups: defaultdict[ClusterTime, list[frozenset[str]]] = defaultdict(list)
    for name, basis in bases.items():
        groups[basis].append(frozenset([name]))
    for basis, singles in sorted(groups.items()):
        leader.check()
        scans = plan_scans(leader.store.catalogue, singles)
        if scan:
            yield from (run_sync(scan.tally(families, basis)) for families in scans)
        else:
            yield from run_sync(recount(leader.store, tenant, scans, basis))
