"""A tenant's stored rows beside a count of the source at the position that they stand for."""

from collections.abc import Collection
from dataclasses import dataclass

from truetally.core.deltas import RowId
from truetally.core.keys import Buckets, add_buckets
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.source.ranges import EVERYTHING, IdRange
from truetally.source.recount import plan_scans, recount
from truetally.store.mismatches import MAX_EVIDENCE
from truetally.store.rows import StoredRows, describe, fits
from truetally.store.store import Store

Counts = dict[RowId, Buckets]


class Superseded(Exception):
    """The families were invalidated or claimed again since the reconcile read them."""


@dataclass(frozen=True)
class Comparison:
    """Of some or all rows. It stays true while folds go on, since they add the same to both sides.

    `differences` is, per family, what the rows lack. A damaged row is in it even if empty.
    """

    at: ClusterTime
    counted: Counts
    differences: dict[str, Counts]
    oversized: set[str]

    def evidence(self, family: str) -> Document:
        wrong = [
            (row, bucket, lacking)
            for row, delta in sorted(self.differences[family].items())
            for bucket, lacking in sorted(delta.items())
        ]
        mismatches = []
        for row, bucket, lacking in wrong[:MAX_EVIDENCE]:
            live = self.counted.get(row, {}).get(bucket, 0)
            place = describe(row.row, row.partition, bucket)
            mismatches.append({**place, "stored": live - lacking, "live": live})
        return {"mismatch_count": len(wrong), "mismatches": mismatches}


def compare(store: Store, at: ClusterTime, stored: StoredRows, counted: Counts) -> Comparison:
    differences: dict[str, Counts] = {}
    for row in stored.keys() | counted.keys():
        have, whole = stored.get(row, ({}, True))
        difference = dict(counted.get(row, {}))
        add_buckets(difference, have, -1)
        if difference or not whole:
            differences.setdefault(row.family, {})[row] = difference
    oversized = {row.family for row, it in counted.items() if not fits(it, store.config)}
    return Comparison(at, counted, differences, oversized)


def count(
    store: Store,
    tenant: str,
    families: Collection[str],
    at: ClusterTime,
    within: IdRange = EVERYTHING,
) -> Counts:
    """The rows that these documents of the tenant make."""
    scans = plan_scans(store.catalogue, [frozenset([name]) for name in families])
    counted: Counts = {}
    for tally in run_sync(recount(store.source, store.catalogue, tenant, scans, at, within=within)):
        for deltas in tally.all_deltas():
            for row, buckets in deltas.stored().items():
                add_buckets(counted.setdefault(row, {}), buckets)
    return counted
