"""Counting from the source. The server groups footprints, or parts, and each is classified once."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from typing import Any

from pymongo.collection import Collection

from truetally.core.catalogue import Catalogue
from truetally.core.family import Unclassified
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Driver, batches, maybe_await
from truetally.mongo.queries import Document, snapshot_at
from truetally.source.failures import blaming_stages
from truetally.source.footprints import fields_of, tenant_filter
from truetally.source.parts import PartCounter, breakdowns_for
from truetally.source.ranges import EVERYTHING, IdList, IdRange
from truetally.source.stages import source_stages
from truetally.source.tally import MAX_EXAMPLES, Tally

_BATCH_SIZE = 2_000

# A pipeline, and what takes each batch of its groups.
Scan = tuple[list[Document], Callable[[bytes], None]]


def plan_scans(catalogue: Catalogue, groups: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    """Which families to count together. The families of one group are never parted.

    Unrelated fields get a scan each: together they would make every footprint distinct.
    """
    scans: list[frozenset[str]] = []
    for group in sorted(set(groups), key=lambda it: (-len(fields_of(catalogue, it)), sorted(it))):
        fields = fields_of(catalogue, group) - {catalogue.partition}
        for index, scan in enumerate(scans):
            if fields <= fields_of(catalogue, scan):
                scans[index] |= group
                break
        else:
            scans.append(group)
    return scans


async def recount(
    collection: Collection[Document],
    catalogue: Catalogue,
    tenant: str,
    scans: list[frozenset[str]],
    at: ClusterTime,
    *,
    within: IdRange | IdList = EVERYTHING,
    with_ids: bool = False,
) -> list[Tally]:
    """A tally for each scan, or one for them all. `with_ids` finds unclassified documents' ids."""
    chosen = [{"$match": tenant_filter(catalogue, tenant)}, *within.stages()]

    def by_footprint(tally: Tally) -> Scan:
        fields = fields_of(catalogue, tally.families)
        group = tally.summing.group()
        if with_ids:
            group["ids"] = {"$minN": {"input": "$_id", "n": MAX_EXAMPLES}}
        pipeline = [*chosen, *source_stages(catalogue, fields).stages, {"$group": group}]
        return pipeline, tally.add_groups

    families = frozenset[str]().union(*scans)
    # Ids are given, or wanted, only where some documents fit no bucket.
    expects_faults = with_ids or isinstance(within, IdList)
    if not expects_faults and (breakdowns := breakdowns_for(catalogue, families)):
        tally = Tally(catalogue, tenant, families)
        counters = [PartCounter(catalogue, it, tally) for it in breakdowns]
        by_part = [([*chosen, *it.stages()], it.add_groups) for it in counters]
        with suppress(Unclassified):
            await _run(collection, catalogue, by_part, at, width=len(by_part))
            return [tally]
    tallies = [Tally(catalogue, tenant, it) for it in scans]
    await _run(collection, catalogue, list(map(by_footprint, tallies)), at, width=1)
    return tallies


async def _run(
    collection: Collection[Document],
    catalogue: Catalogue,
    scans: Sequence[Scan],
    at: ClusterTime,
    width: int,
) -> None:
    """The server groups for the next `width` scans while this one's groups are classified."""

    async def start(scan: Scan) -> tuple[list[bytes], Any, Callable[[bytes], None]]:
        pipeline, take = scan
        options = {"allowDiskUse": True, "batchSize": _BATCH_SIZE, **snapshot_at(at)}
        cursor = await maybe_await(collection.aggregate_raw_batches(pipeline, **options))
        # The server starts on a raw cursor only when its first batch is asked for.
        return await maybe_await(cursor.to_list(1)), cursor, take

    driver = Driver.of(collection)
    with blaming_stages(catalogue):
        async with aclosing(driver.ahead(map(start, scans), width)) as started:
            async for first, cursor, take in started:
                await driver.compute(take, b"".join(first))
                async for [batch] in batches(cursor, 1):
                    await driver.compute(take, batch)
