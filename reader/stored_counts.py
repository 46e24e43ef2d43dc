"""A tenant's rows as they are stored, made equal to what a scan at the same time would give.

A family's rows lack the documents that it cannot classify. A live view also lacks those that any
other family of its closure cannot, so those few are fetched by id and taken out here.
"""

from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import nullcontext, suppress
from datetime import datetime
from typing import NamedTuple

from truetally.core.classifier import SIGNED_ROW, UNCLASSIFIED_ROW
from truetally.core.deltas import MAX_UNCLASSIFIED_IDS, Rows
from truetally.core.errors import TruetallyError
from truetally.core.keys import Buckets, add_buckets
from truetally.core.lifecycle import Damaged, FallbackReason, Unprovable
from truetally.core.render import Renderer
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.reader.cache import CachedTenant, load_rows
from truetally.reader.live_counts import Closure
from truetally.reader.tails import Tail
from truetally.source.ranges import IdList
from truetally.source.recount import recount
from truetally.source.tally import LeftOut, Tally
from truetally.store.store import Store
from truetally.store.unclassified import read_leads

RowKey = tuple[str, str]


class Shared(NamedTuple):
    """What a reader's requests have in common. `keep` weighs a tenant again after it has grown."""

    live_places: Gate
    loading: Callable[[str], Gate]
    keep: Callable[[CachedTenant], None]
    report_damage: Callable[[str, str], Awaitable[None]]


class StoredCounts:
    """It serves one request."""

    __slots__ = ("_at", "_cached", "_shared", "_store", "_tail", "has_read_clock", "left_out")

    def __init__(
        self,
        store: Store,
        cached: CachedTenant,
        at: ClusterTime,
        tail: Tail,
        shared: Shared,
    ) -> None:
        self._store = store
        self._cached = cached
        self._at = at
        self._tail = tail
        self._shared = shared
        self.left_out: dict[Closure, LeftOut] = {}
        self.has_read_clock = False

    async def render[T](
        self,
        closures: Collection[Closure],
        with_ids: bool,
        now: datetime,
        run: Callable[[Mapping[Closure, Renderer]], T],
    ) -> T:
        """Runs views again until all the rows that they read are loaded. Raises Unprovable."""
        cached, controls = self._cached, self._cached.controls
        families = {name for closure in closures for name in closure}
        guards = {(name, UNCLASSIFIED_ROW) for name in families}
        while True:
            missing = (guards | self._refuse_impossible(families)) - cached.rows.keys()
            plain = Renderer(
                controls.settings, controls.flags, cached.rows.get, cached.decoded, now
            )
            renderers = dict.fromkeys(closures, plain)
            if not missing and any(cached.rows[key] for key in guards):
                for closure in closures:
                    if surplus := await self._leave_out(closure, with_ids):
                        renderers[closure] = self._less(surplus, now)
            # Without those rows, a run only learns which others to load with them.
            with suppress(TruetallyError) if missing else nullcontext():
                result = run(renderers)
            missing.update(*(it.missing for it in renderers.values()))
            if not missing and not self._refuse_impossible(families) - cached.rows.keys():
                self.has_read_clock = any(it.has_read_clock for it in renderers.values())
                return result
            async with self._shared.loading(controls.tenant):
                if missing := missing - cached.rows.keys():
                    rows = await load_rows(self._store, controls, self._at, self._tail, missing)
                    cached.add_rows(rows)
                    self._shared.keep(cached)

    def _refuse_impossible(self, families: set[str]) -> set[RowKey]:
        """A sum is negative only if some document's amount is. Returns the rows that tell."""
        rows, signs = self._cached.rows, set()
        for family, row in tuple(self._cached.negative):
            if family in families:
                sign = family, SIGNED_ROW
                if row in (SIGNED_ROW, UNCLASSIFIED_ROW) or rows.get(sign) == {}:
                    raise Damaged(f"a count of {family} is negative")
                signs.add(sign)
        return signs

    async def _leave_out(self, closure: Closure, with_ids: bool) -> Rows:
        """Notes the closure's unclassified documents, and returns what its rows hold of them."""
        rows, hidden = self._cached.rows, self._cached.controls.hidden
        counts = {name: sum(rows[name, UNCLASSIFIED_ROW].values()) for name in closure}
        most = max(counts.values())
        if not most:
            return {}
        if len(closure) == 1 and not with_ids:
            self.left_out[closure] = LeftOut(most, [])
            return {}
        if len(closure) > 1 and most > MAX_UNCLASSIFIED_IDS:
            raise Unprovable(FallbackReason.INCOMPATIBLE)

        def suffices(tally: Tally) -> bool:
            found = {name: tally.left_out(frozenset([name]), hidden).documents for name in closure}
            return found == counts or (len(closure) == 1 and 0 < sum(found.values()) < most)

        tally = self._cached.unclassified
        if tally is None or not suffices(tally):
            tally = self._cached.unclassified = await self._follow_leads()
            self._shared.keep(self._cached)
            if not suffices(tally):
                raise Unprovable(FallbackReason.INCOMPATIBLE)
        found = tally.left_out(closure, hidden)
        self.left_out[closure] = found._replace(documents=max(found.documents, most))
        return tally.of_left_out(closure, hidden) if len(closure) > 1 else {}

    async def _follow_leads(self) -> Tally:
        store, controls = self._store, self._cached.controls
        ids, position = await read_leads(store, controls.tenant, self._at)
        if position is None or position > self._at:
            raise Unprovable(FallbackReason.STALE)
        leads = IdList([*ids, *await self._tail.unclassified_ids(controls, position)])
        everything = [frozenset(store.catalogue.definitions)]
        [tally] = await recount(
            store.source,
            store.catalogue,
            controls.tenant,
            everything,
            self._at,
            within=leads,
            with_ids=True,
        )
        return tally

    def _less(self, surplus: Rows, now: datetime) -> Renderer:
        rows, controls = self._cached.rows, self._cached.controls

        def lookup(key: RowKey) -> Buckets | None:
            buckets = rows.get(key)
            if buckets is not None and key in surplus:
                buckets = dict(buckets)
                add_buckets(buckets, surplus[key], -1)
            return buckets

        return Renderer(controls.settings, controls.flags, lookup, now=now)
