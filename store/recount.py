"""Counting from the source. The server groups by footprint, and each is classified once."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import aclosing
from typing import Any

import bson

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Image, Outcome
from truetally.core.deltas import Change, Deltas, Rows
from truetally.core.footprint import CLASSIFIER_CODEC
from truetally.core.keys import add_buckets, encode_partition, spell
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.driver import batches, maybe_await
from truetally.mongo.queries import SIMPLE, Document, snapshot_at
from truetally.store import clock
from truetally.store.cursor import Cursor, exact_id
from truetally.store.pipelines import image_expression, image_parts, parse_image, tenant_filter
from truetally.store.store import Store
from truetally.store.stream_order import per_document

MAX_EXAMPLES = 10
_BATCH_SIZE = 2_000


def fields_of(catalogue: Catalogue, families: Iterable[str]) -> frozenset[str]:
    return frozenset(root for name in families for root in catalogue.families[name].tree)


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


class Tally:
    """Some families of one tenant, counted at one time."""

    def __init__(self, catalogue: Catalogue, tenant: str, families: frozenset[str]) -> None:
        self.families = families
        self._catalogue = catalogue
        self._tenant = tenant
        self._classifier = classifier = Classifier(catalogue, families)
        # Documents are kept apart by the families that cannot classify them.
        self._moves: defaultdict[frozenset[str], Deltas] = defaultdict(lambda: Deltas(classifier))
        self._faulty: Counter[tuple[frozenset[str], str | None]] = Counter()
        self._examples: dict[tuple[frozenset[str], str | None], list[Document]] = {}

    def add_groups(self, batch: bytes) -> None:
        catalogue = self._catalogue
        for group in bson.decode_all(batch, CLASSIFIER_CODEC):
            tenant, partition, fields = image_parts(catalogue, group["_id"])
            # The server's match also finds an array that holds the id, which names no tenant.
            if catalogue.tenant.of(tenant) == self._tenant:
                part = encode_partition(partition) if catalogue.partition else None
                self._add(part, self._classifier.classify(fields), group["count"], group.get("ids"))
        # Requests in several threads may share the tally.
        for moves in self._moves.values():
            moves.settle()

    def add(self, image: Image | None, count: int) -> None:
        if image and image.tenant == self._tenant:
            self._add(image.partition, self._classifier.outcomes(image.footprint), count, None)

    def _add(
        self, partition: str | None, outcomes: Sequence[Outcome], count: int, ids: list[Any] | None
    ) -> None:
        names = self._classifier.names
        faults = {names[n]: it.fault for n, it in enumerate(outcomes) if it.fault is not None}
        self._moves[frozenset(faults)].add(self._tenant, partition, outcomes, count)
        if faults:
            key = frozenset(faults), partition
            self._faulty[key] += count
            examples = self._examples.setdefault(key, [])
            examples += ({"id": spell(it), "faults": faults} for it in ids or ())
            del examples[MAX_EXAMPLES:]

    @property
    def has_faults(self) -> bool:
        return bool(self._faulty)

    def all_moves(self) -> Collection[Deltas]:
        return self._moves.values()

    def visible(self, closure: frozenset[str], hidden: Collection[str]) -> Rows:
        """Leaves out the documents that any family of the closure cannot classify."""
        rows: Rows = {}
        for faulted, moves in self._moves.items():
            if faulted.isdisjoint(closure):
                for key, buckets in moves.visible(self._tenant, hidden).items():
                    add_buckets(rows.setdefault(key, {}), buckets)
        return rows

    def left_out(
        self, closure: frozenset[str], hidden: Collection[str]
    ) -> tuple[int, list[Document]]:
        keys = [key for key in self._faulty if key[0] & closure and key[1] not in hidden]
        examples = [
            {"id": it["id"], "field": it["faults"][min(key[0] & closure)]}
            for key in keys
            for it in self._examples[key]
        ]
        examples.sort(key=lambda example: str(example["id"]))
        return sum(self._faulty[key] for key in keys), examples[:MAX_EXAMPLES]


async def recount(
    store: Store, tenant: str, scans: list[frozenset[str]], at: ClusterTime, with_ids: bool = False
) -> list[Tally]:
    """The server groups for the next scan while this one's footprints are classified."""
    tallies = [Tally(store.catalogue, tenant, families) for families in scans]
    opening = (_grouped(store, tenant, families, at, with_ids) for families in scans)
    remaining = iter(tallies)
    async with aclosing(store.driver.one_ahead(opening)) as cursors:
        async for first, cursor in cursors:
            tally = next(remaining)
            await store.driver.compute(tally.add_groups, b"".join(first))
            async for [batch] in batches(cursor, 1):
                await store.driver.compute(tally.add_groups, batch)
    return tallies


async def _grouped(
    store: Store, tenant: str, families: frozenset[str], at: ClusterTime, with_ids: bool
) -> tuple[list[bytes], Any]:
    catalogue = store.catalogue
    image = image_expression(catalogue, "$", sorted(fields_of(catalogue, families)))
    group: Document = {"_id": image, "count": {"$sum": 1}}
    if with_ids:
        group["ids"] = {"$firstN": {"input": "$_id", "n": MAX_EXAMPLES}}
    pipeline = [{"$match": tenant_filter(catalogue, tenant)}, {"$group": group}]
    options = {"allowDiskUse": True, "batchSize": _BATCH_SIZE, **snapshot_at(at)}
    cursor = await maybe_await(store.source.aggregate_raw_batches(pipeline, **options))
    # The server starts on a raw cursor only when its first batch is asked for.
    return await maybe_await(cursor.to_list(1)), cursor


class Scan:
    """A recount that needs no snapshot, and so may take any length of time.

    It reads each document once, then lets the stream overrule those that changed meanwhile.
    """

    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self._images: dict[bytes, Image | None] = {}
        self._through: ClusterTime = 0

    async def read(self, start: ClusterTime | None = None) -> None:
        """A sharded cluster needs a past `start`, and later an `at`, inside no transaction."""
        store, catalogue = self._store, self._store.catalogue
        self._through = start or await clock.now(store)
        pipeline = [
            {"$match": tenant_filter(catalogue, self._tenant)},
            {"$project": {"image": image_expression(catalogue, "$", catalogue.tree)}},
        ]
        shared: dict[Image | None, Image | None] = {}
        # After an election, a majority read alone could be from before the replay's start.
        since = {"level": "majority", "afterClusterTime": to_timestamp(self._through)}
        cursor = await maybe_await(
            store.source.aggregate(pipeline, collation=SIMPLE, readConcern=since)
        )
        async for documents in batches(cursor):
            for document in documents:
                image = parse_image(catalogue, document["image"])
                self._images[exact_id(document["_id"])] = shared.setdefault(image, image)

    async def tally(self, families: frozenset[str], at: ClusterTime) -> Tally:
        """`at` must be a time from after `read` returned, and no earlier than the last one."""
        changes = await changes_of(self._store, self._tenant, self._through, at)
        is_routed = await clock.is_routed(self._store)
        for change in per_document(self._tenant, changes) if is_routed else changes:
            self._overrule(change)
        self._through = at
        tally = Tally(self._store.catalogue, self._tenant, families)
        for image, count in Counter(self._images.values()).items():
            tally.add(image, count)
        return tally

    def _overrule(self, change: Change) -> None:
        if change.after and change.after.tenant == self._tenant:
            self._images[exact_id(change.document_id)] = change.after
        elif change.before and change.before.tenant == self._tenant:
            self._images.pop(exact_id(change.document_id), None)


async def changes_of(
    store: Store, tenant: str, after: ClusterTime, through: ClusterTime
) -> list[Change]:
    """The tenant's changes in (after, through]."""
    cursor, changes = Cursor(store, after), []
    await cursor.open(await_ms=20)
    try:
        while cursor.through < through:
            changes += [
                event
                for event in await cursor.poll(through)
                if isinstance(event, Change)
                and event.time <= through
                and any(image and image.tenant == tenant for image in event[1:3])
            ]
    finally:
        await cursor.close()
    return changes
