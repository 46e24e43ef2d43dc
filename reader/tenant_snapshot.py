"""Blocks from one snapshot, stored or live, through the same views."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import TypeVar

from truetally.core.catalogue import Target
from truetally.core.classifier import UNCLASSIFIED_ROW
from truetally.core.deltas import Rows
from truetally.core.family import Values
from truetally.core.lifecycle import FallbackReason, Lifecycle, Unprovable
from truetally.core.render import Renderer
from truetally.core.selection import Selection
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.mongo.queries import Document
from truetally.reader.cache import CachedTenant, load_rows
from truetally.reader.tails import Tail
from truetally.source.recount import Tally, plan_scans, recount
from truetally.store.history import canonical
from truetally.store.store import Store

T = TypeVar("T")


def families_of(targets: Iterable[Target]) -> set[str]:
    """The targets' families, with the stored ones that they use."""
    families = {target.metric.family for target in targets}
    return {name for family in families for name in (family.name, *family.closure)}


def closures_of(targets: Iterable[Target]) -> frozenset[frozenset[str]]:
    return frozenset(target.metric.family.closure for target in targets)


class TenantSnapshot:
    """One tenant at the time `at`. `tail` is the reason for a live answer where there is none."""

    __slots__ = ("_keep", "_loading", "_store", "_tail", "_tallies", "at", "cached", "controls")

    def __init__(
        self,
        store: Store,
        cached: CachedTenant,
        at: ClusterTime,
        tail: Tail | FallbackReason,
        loading: Callable[[], Gate] = nullcontext,
        keep: Callable[[CachedTenant], None] = lambda cached: None,
    ) -> None:
        """`keep` weighs the tenant again once rows were added."""
        self._keep = keep
        self._store = store
        self._tail = tail
        self._loading = loading
        self._tallies: list[Tally] = []
        self.cached = cached
        self.controls = cached.controls
        self.at = at

    def changed_at(self, family: str) -> ClusterTime:
        """The last change to a stored family, or with "" to all. `at` where that is unknown."""
        return self.cached.changed_at.get(family, self.at)

    @property
    def source_revision(self) -> ClusterTime:
        known = self.cached.changed_at
        return max(known.values()) if len(known) > len(self.controls.state.families) else self.at

    async def stored_blocks(
        self, targets: Sequence[Target], consumer: str | None = None
    ) -> list[Document]:
        """Raises Unprovable unless every block can be served from rows."""
        values = await self._from_rows(
            families_of(targets), consumer, lambda it: [it.values(target) for target in targets]
        )
        return [
            _block(target, Lifecycle.FRESH, it) for target, it in zip(targets, values, strict=True)
        ]

    async def live_blocks(
        self, targets: Sequence[Target], with_ids: bool = False
    ) -> list[Document]:
        closures, hidden = closures_of(targets), self.controls.hidden
        await self.count(closures)
        renderers = self._live_renderers(closures)
        left_out = {it: self._tally(it).left_out(it, hidden) for it in closures}
        faulty = [closure for closure in closures if left_out[closure][0]]
        scans = plan_scans(self._store.catalogue, faulty if with_ids else ())
        for tally in await self._recount(scans, with_ids=True):
            left_out.update(
                {it: tally.left_out(it, hidden) for it in faulty if it <= tally.families}
            )
        blocks = []
        for target in targets:
            closure = target.metric.family.closure
            values, lifecycle = renderers[closure].values(target), self.controls.lifecycle(closure)
            count, examples = left_out[closure]
            if count:
                details = {"count": count, "examples": examples} if with_ids else {"count": count}
                values, lifecycle = {**values, "unclassified": details}, Lifecycle.INCOMPATIBLE
            blocks.append(_block(target, lifecycle, values))
        return blocks

    async def selections(self) -> list[Selection]:
        """Every selection that exists now and that the catalogue can list."""
        catalogue = self._store.catalogue
        # Most catalogues list their scopes from the settings alone, which needs no counts.
        blind = Renderer(self.controls.settings, self.controls.flags, lambda key: None)
        selections = blind.selections(catalogue)
        if not blind.missing:
            return selections
        try:
            return await self._from_rows(
                set(catalogue.families), None, lambda it: it.selections(catalogue)
            )
        except Unprovable:
            everything = frozenset(catalogue.definitions)
            await self.count([everything])
            return self._live_renderers([everything])[everything].selections(catalogue)

    async def every_target(self) -> list[Target]:
        """Whatever the catalogue can list, and its overview."""
        selections = [*await self.selections(), *map(canonical, self.controls.overview)]
        return list(map(self._store.catalogue.resolve, dict.fromkeys(selections)))

    async def count(self, closures: Iterable[frozenset[str]]) -> None:
        """Runs the scans that live blocks of these closures need."""
        lacking = [it for it in closures if not any(it <= done.families for done in self._tallies)]
        scans = plan_scans(self._store.catalogue, lacking)
        self._tallies += await self._recount(scans)

    async def _recount(self, scans: list[frozenset[str]], with_ids: bool = False) -> list[Tally]:
        source, catalogue, tenant = self._store.source, self._store.catalogue, self.controls.tenant
        return await recount(source, catalogue, tenant, scans, self.at, with_ids=with_ids)

    def _tally(self, closure: frozenset[str]) -> Tally:
        return next(tally for tally in self._tallies if closure <= tally.families)

    def _live_renderers(self, closures: Iterable[frozenset[str]]) -> dict[frozenset[str], Renderer]:
        controls = self.controls
        shared: dict[tuple[frozenset[str], frozenset[str] | None], Renderer] = {}
        renderers = {}
        for closure in closures:
            tally = self._tally(closure)
            key = tally.families, closure if tally.has_faults else None
            if key not in shared:
                shared[key] = self._live_renderer(tally.visible(closure, controls.hidden))
            renderers[closure] = shared[key]
        return renderers

    def _live_renderer(self, rows: Rows) -> Renderer:
        return Renderer(self.controls.settings, self.controls.flags, lambda key: rows.get(key, {}))

    async def _from_rows(
        self, families: set[str], consumer: str | None, render: Callable[[Renderer], T]
    ) -> T:
        controls, cached, tail = self.controls, self.cached, self._tail
        if reason := controls.refusal(families, consumer):
            raise Unprovable(reason)
        if isinstance(tail, FallbackReason):
            raise Unprovable(tail)
        guards = [(name, UNCLASSIFIED_ROW) for name in families if name in controls.state.families]
        while True:
            renderer = Renderer(controls.settings, controls.flags, cached.rows.get, cached.decoded)
            missing = {key for key in guards if key not in cached.rows}
            if any(cached.rows.get(key) for key in guards):
                raise Unprovable(FallbackReason.INCOMPATIBLE)
            result = render(renderer)
            missing |= renderer.missing
            if not missing:
                return result
            async with self._loading():
                if missing := missing - cached.rows.keys():
                    cached.add_rows(await load_rows(self._store, controls, self.at, tail, missing))
                    self._keep(cached)


def _block(target: Target, lifecycle: Lifecycle, values: Values) -> Document:
    metric, scope = target.selection
    return {"metric": metric, "scope": scope, "lifecycle": lifecycle.value, "values": values}
