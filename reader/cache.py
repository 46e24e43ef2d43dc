"""A tenant's controls, rows and answers, kept for as long as the cursor proves them current."""

import threading
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cachetools import LRUCache

from truetally.core.deltas import TOTAL, RowId, Rows
from truetally.core.errors import InvalidSettings, StatisticsUnavailable
from truetally.core.family import DecodedRow
from truetally.core.keys import Buckets, add_buckets
from truetally.core.lifecycle import Damaged, FallbackReason, Unprovable
from truetally.core.locks import exclusive
from truetally.core.times import ClusterTime
from truetally.reader.tails import Tail
from truetally.reader.update_log import LoggedRange
from truetally.source.tally import Tally
from truetally.store.activity import TenantUpdate
from truetally.store.controls import Controls
from truetally.store.rows import read_rows
from truetally.store.samples import any_differs, current_marks
from truetally.store.store import Store

# Parsed settings take several times the room of their BSON.
_SETTINGS_FACTOR = 8
_TENANT_BYTES = 6_000
_BUCKET_BYTES = 250
_DOCUMENT_BYTES = 4_000


@dataclass(slots=True)
class CachedTenant:
    """Holds from `since` until the tenant's next update. Rows and answers are added on demand.

    `changed_at` has each stored family's last change, and the last change to all of them under
    "". A name is absent where that time is unknown. `log` is the update log that can carry it
    forward from `checked`, or None if it is not to be kept. `negative` names the rows that hold
    a negative sum, and `unclassified` counts the unclassified documents whose ids are known.
    """

    controls: Controls
    since: ClusterTime
    checked: ClusterTime
    folded_at: ClusterTime
    log: object = None
    changed_at: dict[str, ClusterTime] = field(default_factory=dict)
    rows: Rows = field(default_factory=dict)
    decoded: dict[tuple[str, str], DecodedRow] = field(default_factory=dict)
    answers: dict[Hashable, Any] = field(default_factory=dict)
    negative: set[tuple[str, str]] = field(default_factory=set)
    unclassified: Tally | None = None
    row_bytes: int = 0
    answer_bytes: int = 0

    @property
    def size(self) -> int:
        settings = _SETTINGS_FACTOR * self.controls.settings_bytes
        unclassified = _DOCUMENT_BYTES * self.unclassified.faults if self.unclassified else 0
        return _TENANT_BYTES + settings + unclassified + self.row_bytes + self.answer_bytes

    def add_rows(self, rows: Rows) -> None:
        self.row_bytes += sum(map(_row_bytes, rows.values()))
        self.negative.update(key for key, buckets in rows.items() if _has_negative(buckets))
        self.rows.update(rows)

    def after(self, updates: Sequence[TenantUpdate]) -> CachedTenant:
        """A new one: a row that is still loaded into this one may be out of date for that."""
        later = replace(self, since=updates[-1].at, checked=updates[-1].at)
        later.rows, later.decoded = dict(self.rows), dict(self.decoded)
        later.answers, later.changed_at = dict(self.answers), dict(self.changed_at)
        # After the rows, since another request may be loading one.
        later.negative = set(self.negative)
        for update in updates:
            if update.unclassified_ids is not None:
                later.unclassified, later.answers, later.answer_bytes = None, {}, 0
            later.folded_at = max(later.folded_at, update.folded_at)
            later.note_changes(update)
            for key, delta in update.rows(self.controls.hidden).items():
                later.answers, later.answer_bytes = {}, 0
                later.decoded.pop(key, None)
                if (old := later.rows.get(key)) is not None:
                    later.rows[key] = new = dict(old)
                    add_buckets(new, delta)
                    later.row_bytes += _row_bytes(new) - _row_bytes(old)
                    later.negative.discard(key)
                    if _has_negative(new):
                        later.negative.add(key)
        return later

    def note_changes(self, update: TenantUpdate) -> None:
        for name, time in {**update.changed_at(), "": update.controls_changed_at}.items():
            if name in self.changed_at:
                self.changed_at[name] = max(self.changed_at[name], time)


def _has_negative(buckets: Buckets) -> bool:
    return min(buckets.values(), default=0) < 0


def _row_bytes(buckets: Buckets) -> int:
    # A key is held as text and decoded.
    return _BUCKET_BYTES * (len(buckets) + 3) + 2 * sum(map(len, buckets))


class TenantCache:
    def __init__(self, max_bytes: int) -> None:
        self._tenants: LRUCache[str, CachedTenant] = LRUCache(max_bytes, lambda it: it.size)
        self.lock = threading.RLock()

    @exclusive
    def keep(self, cached: CachedTenant) -> None:
        """Also weighs it again after it has grown."""
        tenant = cached.controls.tenant
        if cached.log is None:
            return
        kept = self._tenants.get(tenant)
        if cached.size > self._tenants.maxsize:
            self._tenants.pop(tenant, None)
        elif kept is None or kept.since <= cached.since or kept.log is not cached.log:
            self._tenants[tenant] = cached

    @exclusive
    def _kept(self, tenant: str) -> CachedTenant | None:
        return self._tenants.get(tenant)

    def current(self, tenant: str, logged: LoggedRange) -> CachedTenant | None:
        """The tenant at the end of the range, unless its controls must be read again."""
        cached = self._kept(tenant)
        at = logged.buffered.at
        if cached is None or cached.log is not logged.log or cached.since > at:
            return None
        if logged.fleet_changed_at > cached.since:
            return None
        if updates := logged.updates(tenant, cached.checked):
            if any(update.controls_changed_at for update in updates):
                return None
            try:
                cached = cached.after(updates)
            except InvalidSettings, StatisticsUnavailable:
                return None
            self.keep(cached)
        cached.checked = max(cached.checked, at)
        return cached


async def load_rows(
    store: Store, controls: Controls, at: ClusterTime, tail: Tail, keys: Collection[tuple[str, str]]
) -> Rows:
    """The visible rows as they are at `at`: totals, less hidden partitions, plus the tail."""
    partitions = [TOTAL, *controls.hidden]
    wanted = [RowId(controls.tenant, *key, part) for key in keys for part in partitions]
    stored, position, marks = await read_rows(store, wanted, at)
    if position is None or position > at:
        raise Unprovable(FallbackReason.STALE)
    build_ids = {family: controls.build.ids.get(family) for family, _ in keys}
    if await any_differs(store, current_marks(marks, build_ids), at):
        raise Unprovable(FallbackReason.INCOMPATIBLE)
    if not all(whole for _, whole in stored.values()):
        raise Damaged("a row cannot be read")
    rows: Rows = {key: {} for key in keys}
    for row, (buckets, _) in stored.items():
        add_buckets(rows[row.family, row.row], buckets, 1 if row.partition == TOTAL else -1)
    for key, delta in (await tail.rows(controls, position)).items():
        if key in rows:
            add_buckets(rows[key], delta)
    return rows
