"""A tenant's rows as a scan of the source gives them, at one time."""

from collections.abc import Collection, Iterable
from contextlib import nullcontext
from datetime import datetime

from truetally.core.deltas import Rows
from truetally.core.render import Renderer
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.source.recount import plan_scans, recount
from truetally.source.tally import LeftOut, Tally
from truetally.store.controls import Controls
from truetally.store.store import Store

# The stored families that a view can read.
Closure = frozenset[str]


class LiveCounts:
    """Every scan takes one of the reader's `places`, so that only a few run at once."""

    def __init__(self, store: Store, controls: Controls, at: ClusterTime, places: Gate) -> None:
        self._store = store
        self._controls = controls
        self._at = at
        self._places = places
        self._tallies: list[Tally] = []
        self._with_ids: list[Tally] = []

    async def count(
        self, closures: Collection[Closure], with_ids: bool = False, has_place: bool = False
    ) -> None:
        """Runs the scans that are lacking. The ids of unclassified documents take a second one."""
        place = nullcontext() if has_place else self._places
        if lacking := _lacking(closures, self._tallies):
            async with place:
                self._tallies += await self._scan(lacking, with_ids=False)
        faulty = [it for it in closures if with_ids and self.left_out(it).documents]
        if lacking := _lacking(faulty, self._with_ids):
            async with place:
                self._with_ids += await self._scan(lacking, with_ids=True)

    def left_out(self, closure: Closure) -> LeftOut:
        tally = _covering(closure, [*self._with_ids, *self._tallies])
        return tally.left_out(closure, self._controls.hidden)

    def renderers(self, closures: Iterable[Closure], now: datetime) -> dict[Closure, Renderer]:
        shared: dict[tuple[Closure, Closure | None], Renderer] = {}
        renderers = {}
        for closure in closures:
            tally = _covering(closure, self._tallies)
            key = tally.families, closure if tally.faults else None
            if key not in shared:
                shared[key] = self._renderer(tally.visible(closure, self._controls.hidden), now)
            renderers[closure] = shared[key]
        return renderers

    def _renderer(self, rows: Rows, now: datetime) -> Renderer:
        controls = self._controls
        return Renderer(controls.settings, controls.flags, lambda key: rows.get(key, {}), now=now)

    async def _scan(self, closures: list[Closure], with_ids: bool) -> list[Tally]:
        source, catalogue, tenant = self._store.source, self._store.catalogue, self._controls.tenant
        scans = plan_scans(catalogue, closures)
        return await recount(source, catalogue, tenant, scans, self._at, with_ids=with_ids)


def _lacking(closures: Iterable[Closure], tallies: list[Tally]) -> list[Closure]:
    return [it for it in closures if not any(it <= tally.families for tally in tallies)]


def _covering(closure: Closure, tallies: list[Tally]) -> Tally:
    return next(tally for tally in tallies if closure <= tally.families)
