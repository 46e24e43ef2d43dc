"""Deltas: what some changes, or a whole recount, add to the buckets."""

from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from truetally.core.classifier import Classifier, Image, Outcome
from truetally.core.keys import Buckets, add_buckets
from truetally.core.times import ClusterTime

# The partition of the rows that hold the sum over all partitions.
TOTAL = ""
# With more unclassified documents than this, a tenant's are only counted.
MAX_UNCLASSIFIED_IDS = 1_000
_MAX_WEIGHTS = 4096

# One tenant's visible buckets by (family, row).
Rows = dict[tuple[str, str], Buckets]


class Change(NamedTuple):
    time: ClusterTime
    before: Image | None
    after: Image | None


class UnclassifiedChanges:
    """One tenant's changed documents that are unclassified now, and those that were until now."""

    def __init__(self) -> None:
        self.ids: list[Any] = []
        self.corrected: set[Hashable] = set()


class RowId(NamedTuple):
    tenant: str
    family: str
    row: str
    partition: str


class Deltas:
    def __init__(self, classifier: Classifier) -> None:
        self._classifier = classifier
        self._weights: defaultdict[tuple[str, str | None, int, Outcome], int] = defaultdict(int)
        self._cells: defaultdict[tuple[str, str | None, int, str], Buckets] = defaultdict(dict)
        # When each (tenant, partition, family) last moved, even if another change moved it back.
        self.moved_at: dict[tuple[str, str | None, str], ClusterTime] = {}
        # The tenants whose changes could not be counted, and are left out.
        self.uncounted: set[str] = set()
        self.unclassified: defaultdict[str, UnclassifiedChanges] = defaultdict(UnclassifiedChanges)
        # The first few documents as they are now, from which samples are taken.
        self.examples: list[Image] = []

    def add(
        self, tenant: str, partition: str | None, outcomes: Sequence[Outcome], weight: int
    ) -> None:
        for index, outcome in enumerate(outcomes):
            if outcome.counts:
                self._weights[tenant, partition, index, outcome] += weight
        if len(self._weights) > _MAX_WEIGHTS:
            self.flush()

    def add_to(
        self, tenant: str, partition: str | None, family: str, outcome: Outcome, weight: int
    ) -> None:
        self._weights[tenant, partition, self._classifier.names.index(family), outcome] += weight
        if len(self._weights) > _MAX_WEIGHTS:
            self.flush()

    def record(self, changes: Iterable[Change]) -> Deltas:
        outcomes, names = self._classifier.outcomes, self._classifier.names
        weights, moved_at, everything = self._weights, self.moved_at, range(len(names))
        for time, before, after in changes:
            moved: Iterable[int] = everything
            old = outcomes(before.footprint) if before else ()
            new = outcomes(after.footprint) if after else ()
            if before and after and before[:2] == after[:2]:
                moved = [
                    i for i in moved if old[i] is not new[i] and old[i].counts != new[i].counts
                ]
            for image, side, sign in ((before, old, -1), (after, new, 1)):
                if image:
                    tenant, partition, _ = image
                    for index in moved:
                        if side[index].counts:
                            weights[tenant, partition, index, side[index]] += sign
                            place = tenant, partition, names[index]
                            if moved_at.get(place, -1) < time:
                                moved_at[place] = time
            if len(weights) > _MAX_WEIGHTS:
                self.flush()
        return self

    def touch(self, tenant: str, partition: str | None, time: ClusterTime) -> None:
        """Notes that any of the tenant's families may have moved, and moved back."""
        for name in self._classifier.names:
            place = tenant, partition, name
            self.moved_at[place] = max(time, self.moved_at.get(place, 0))

    def stored(self) -> dict[RowId, Buckets]:
        """The deltas as rows are stored: in total and per partition."""
        rows: defaultdict[RowId, Buckets] = defaultdict(dict)
        for tenant, partition, family, row, buckets in self.cells():
            add_buckets(rows[RowId(tenant, family, row, TOTAL)], buckets)
            if partition is not None:
                rows[RowId(tenant, family, row, partition)] = buckets
        return {row_id: buckets for row_id, buckets in rows.items() if buckets}

    def visible(self, tenant: str, hidden: Container[str | None]) -> Rows:
        """The deltas as one tenant's views see them."""
        rows: Rows = {}
        for owner, partition, family, row, buckets in self.cells():
            if owner == tenant and partition not in hidden:
                add_buckets(rows.setdefault((family, row), {}), buckets)
        return rows

    def cells(self) -> Iterable[tuple[str, str | None, str, str, Buckets]]:
        """(tenant, partition, family, row, buckets), without the deltas that cancel out."""
        self.flush()
        names = self._classifier.names
        for (tenant, partition, index, row), buckets in self._cells.items():
            if moved := {bucket: amount for bucket, amount in buckets.items() if amount}:
                yield tenant, partition, names[index], row, moved

    def flush(self) -> None:
        """After this, and until more is added, threads may read the deltas together."""
        cells = self._cells
        for (tenant, partition, index, outcome), weight in self._weights.items():
            if weight:
                for row, bucket, amount in outcome.counts:
                    buckets = cells[tenant, partition, index, row]
                    buckets[bucket] = buckets.get(bucket, 0) + weight * amount
        self._weights.clear()
