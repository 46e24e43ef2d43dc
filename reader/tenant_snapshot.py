"""Blocks from one snapshot, stored or live, through the same views."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial

from truetally.core.catalogue import Target
from truetally.core.family import Values, utc_now
from truetally.core.keys import to_json
from truetally.core.lifecycle import Damaged, FallbackReason, Lifecycle, Unprovable
from truetally.core.render import Renderer
from truetally.core.selection import Selection
from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document
from truetally.reader.cache import CachedTenant
from truetally.reader.live_counts import Closure, LiveCounts
from truetally.reader.stored_counts import Shared, StoredCounts
from truetally.reader.tails import StreamTail, Tail
from truetally.source.tally import LeftOut
from truetally.store.history import canonical
from truetally.store.store import Store


def families_of(targets: Iterable[Target]) -> set[str]:
    """The targets' families, with the stored ones that they use."""
    families = {target.metric.family for target in targets}
    return {name for family in families for name in (family.name, *family.closure)}


def closures_of(targets: Iterable[Target]) -> frozenset[Closure]:
    return frozenset(target.metric.family.closure for target in targets)


class TenantSnapshot:
    """One tenant at the time `at`. `tail` is the reason for a live answer where there is none.

    Stored blocks hold only for this request once `has_read_clock` is set.
    """

    __slots__ = (
        *("_live", "_now", "_shared", "_store", "_tail"),
        *("at", "cached", "controls", "has_read_clock"),
    )

    def __init__(
        self,
        store: Store,
        cached: CachedTenant,
        at: ClusterTime,
        tail: Tail | FallbackReason,
        shared: Shared,
    ) -> None:
        self._store = store
        self._tail = tail
        self._shared = shared
        self._live: LiveCounts | None = None
        self._now: datetime | None = None
        self.cached = cached
        self.controls = cached.controls
        self.at = at
        self.has_read_clock = False

    @property
    def cursor_id(self) -> object:
        """Of the cursor that proved this time, if one did."""
        return self._tail.cursor_id if isinstance(self._tail, StreamTail) else None

    def changed_at(self, family: str) -> ClusterTime:
        """The last change to a stored family, or with "" to all. `at` where that is unknown."""
        return self.cached.changed_at.get(family, self.at)

    @property
    def source_revision(self) -> ClusterTime:
        known = self.cached.changed_at
        return max(known.values()) if len(known) > len(self.controls.state.families) else self.at

    @property
    def live(self) -> LiveCounts:
        if self._live is None:
            self._live = LiveCounts(self._store, self.controls, self.at, self._shared.live_places)
        return self._live

    async def stored_blocks(
        self, targets: Sequence[Target], consumer: str | None = None, with_ids: bool = False
    ) -> list[Document]:
        """Raises Unprovable unless every block can be served from rows."""
        if reason := self.controls.refusal(families_of(targets), consumer):
            raise Unprovable(reason)
        return await self._stored_blocks(targets, with_ids)

    async def live_blocks(
        self, targets: Sequence[Target], with_ids: bool = False
    ) -> list[Document]:
        closures = closures_of(targets)
        await self.live.count(closures, with_ids)
        values = _values(targets, self.live.renderers(closures, self._time()))
        return self._blocks(
            targets, values, {it: self.live.left_out(it) for it in closures}, with_ids
        )

    async def rows_agree(self, targets: Sequence[Target]) -> bool:
        """Whether stored blocks, served or not, equal live ones. Unprovable if there are none.

        If they do not, an audit is asked for, which keeps the evidence and repairs the rows.
        """
        if reason := self.controls.unfit(families_of(targets)):
            raise Unprovable(reason)
        try:
            stored = await self._stored_blocks(targets, with_ids=False)
        except Damaged:
            return False
        for target, ours, live in zip(
            targets, stored, await self.live_blocks(targets), strict=True
        ):
            if to_json(ours["values"]) != to_json(live["values"]):
                sign = f"stored and live answers differ for {target.selection.metric}"
                await self._shared.report_damage(self.controls.tenant, sign)
                return False
        return True

    async def selections(self, live: bool = False) -> list[Selection]:
        """Every selection that exists now and that the catalogue can list."""
        catalogue, controls, now = self._store.catalogue, self.controls, self._time()
        # Most catalogues list their scopes from the settings alone, which needs no counts.
        blind = Renderer(controls.settings, controls.flags, lambda key: None, now=now)
        selections = blind.selections(catalogue)
        if not blind.missing:
            return selections
        everything = frozenset(catalogue.definitions)
        if not (live or controls.refusal(catalogue.families, None)):
            with suppress(Unprovable):
                listed, _ = await self._from_rows(
                    [everything], False, lambda it: it[everything].selections(catalogue)
                )
                return listed
        await self.live.count([everything])
        return self.live.renderers([everything], now)[everything].selections(catalogue)

    async def every_target(self, live: bool = False) -> list[Target]:
        """Whatever the catalogue can list, and its overview."""
        selections = [*await self.selections(live), *map(canonical, self.controls.overview)]
        return list(map(self._store.catalogue.resolve, dict.fromkeys(selections)))

    def _time(self) -> datetime:
        """One for all its views, so that stored and live blocks can be compared."""
        self._now = self._now or utc_now()
        return self._now

    async def _stored_blocks(self, targets: Sequence[Target], with_ids: bool) -> list[Document]:
        values, left_out = await self._from_rows(
            closures_of(targets), with_ids, partial(_values, targets)
        )
        return self._blocks(targets, values, left_out, with_ids)

    async def _from_rows[T](
        self,
        closures: Collection[Closure],
        with_ids: bool,
        run: Callable[[Mapping[Closure, Renderer]], T],
    ) -> tuple[T, Mapping[Closure, LeftOut]]:
        if isinstance(self._tail, FallbackReason):
            raise Unprovable(self._tail)
        stored = StoredCounts(self._store, self.cached, self.at, self._tail, self._shared)
        try:
            result = await stored.render(closures, with_ids, self._time(), run)
        except Damaged as damage:
            await self._shared.report_damage(self.controls.tenant, damage.sign)
            raise
        self.has_read_clock |= stored.has_read_clock
        return result, stored.left_out

    def _blocks(
        self,
        targets: Sequence[Target],
        results: Sequence[Values],
        left_out: Mapping[Closure, LeftOut],
        with_ids: bool,
    ) -> list[Document]:
        lifecycles = {it: self.controls.lifecycle(it) for it in closures_of(targets)}
        blocks = []
        for target, values in zip(targets, results, strict=True):
            closure = target.metric.family.closure
            lifecycle, missed = lifecycles[closure], left_out.get(closure)
            if missed and missed.documents:
                details = {
                    "count": missed.documents,
                    **({"examples": missed.examples} if with_ids else {}),
                }
                # The view may have a category of that name.
                name = "unclassified_documents" if "unclassified" in values else "unclassified"
                values, lifecycle = {**values, name: details}, Lifecycle.INCOMPATIBLE
            metric, scope = target.selection
            blocks.append(
                {"metric": metric, "scope": scope, "lifecycle": lifecycle.value, "values": values}
            )
        return blocks


def _values(targets: Sequence[Target], renderers: Mapping[Closure, Renderer]) -> list[Values]:
    return [renderers[target.metric.family.closure].values(target) for target in targets]
