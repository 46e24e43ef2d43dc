"""What a span did to a catalogue's counts: each changed document, classified before and after.

A recount groups equal footprints. Here each document comes by itself, since two changes that
cancel out must still be announced: somebody may have read the state between them.
"""

from collections.abc import Hashable, Iterator
from contextlib import aclosing, suppress
from functools import lru_cache
from itertools import islice, zip_longest

import bson
from bson.raw_bson import RawBSONDocument
from pymongo.collection import Collection

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Image
from truetally.core.deltas import MAX_UNCLASSIFIED_IDS, Change, Deltas
from truetally.core.footprint import CODEC
from truetally.core.tenant import NoTenant
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Event, Span
from truetally.mongo.driver import Driver
from truetally.mongo.ids import key_of
from truetally.mongo.queries import SIMPLE, Document
from truetally.mongo.watches import Watch
from truetally.source.differences import Sides, both_sides
from truetally.source.failures import StagesFailed, blaming_stages
from truetally.source.footprints import image_expression, parse_image, tenant_filter
from truetally.source.ranges import EVERYTHING, IdRange
from truetally.source.stages import source_stages

# More documents than this are classified away from an event loop.
_FEW = 100
_EXAMPLES = 16


def source_watch(catalogue: Catalogue) -> Watch:
    paths, owner = source_stages(catalogue).reads, catalogue.tenant.path
    if isinstance(catalogue.tenant, NoTenant):
        return Watch(catalogue.collection, paths)
    paths = None if paths is None else paths | {owner}
    return Watch(catalogue.collection, paths, carries=(_written_tenant(catalogue),), owner=owner)


def _written_tenant(catalogue: Catalogue) -> str:
    return f"fullDocument.{catalogue.tenant.path}"


async def count_changes(
    collection: Collection[Document],
    catalogue: Catalogue,
    classifier: Classifier,
    span: Span,
    tenant: str | None = None,
    within: IdRange = EVERYTHING,
) -> Deltas:
    """Of all tenants, or right only for the one named.

    A document on which the catalogue's stages fail stops its own tenant alone. That one has no
    deltas, and is listed in `uncounted`.
    """
    # Nothing is grouped, so only a range and the stages' comparisons need the simple collation.
    collation = None if within == EVERYTHING and not catalogue.stages else SIMPLE

    async def count(tenants: list[str] | None) -> Deltas:
        selectors = [tenant_filter(catalogue, it) for it in tenants or ()]
        chosen = [{"$match": {"$or": selectors}}] if selectors else []
        return await _count(
            collection, catalogue, classifier, span, [*chosen, *within.stages()], collation
        )

    async def failing_among(tenants: list[str]) -> set[str]:
        with suppress(StagesFailed):
            await count(tenants)
            return set()
        if len(tenants) == 1:
            return set(tenants)
        half = len(tenants) // 2
        return await failing_among(tenants[:half]) | await failing_among(tenants[half:])

    with suppress(StagesFailed):
        return await count(None if tenant is None else [tenant])
    tenants = await _tenants_in(collection, catalogue, span) if tenant is None else {tenant}
    failing = await failing_among(sorted(tenants)) if tenants else set()
    deltas = await count(sorted(tenants - failing)) if tenants - failing else Deltas(classifier)
    deltas.uncounted = failing
    return deltas


async def _count(
    collection: Collection[Document],
    catalogue: Catalogue,
    classifier: Classifier,
    span: Span,
    matches: list[Document],
    collation: Document | None,
) -> Deltas:
    stages = [*matches, *source_stages(catalogue).stages, _image_stage(catalogue)]
    counter, driver = _Counter(catalogue, classifier, span), Driver.of(collection)
    with blaming_stages(catalogue):
        async with aclosing(both_sides(collection, span, stages, collation)) as chunks:
            async for sides in chunks:
                if len(sides[0]) + len(sides[1]) <= _FEW:
                    counter.add(sides)
                else:
                    await driver.compute(counter.add, sides)
    counter.note_passing_tenants()
    counter.deltas.flush()
    return counter.deltas


@lru_cache(maxsize=256)
def _image_stage(catalogue: Catalogue) -> Document:
    """Encoded once, since every read after a write sends it twice."""
    image = {"id": "$_id", **image_expression(catalogue, catalogue.tree)}
    return {"$replaceWith": RawBSONDocument(bson.encode(image, False, CODEC))}


async def _tenants_in(
    collection: Collection[Document], catalogue: Catalogue, span: Span
) -> set[str]:
    """Those of the changed documents, before and after."""
    stages, tenants = [{"$replaceWith": {"t": catalogue.tenant.expression}}], set[str | None]()
    async with aclosing(both_sides(collection, span, stages)) as chunks:
        async for before, after in chunks:
            tenants.update(catalogue.tenant.of(it.get("t")) for it in (*before, *after))
    return {tenant for tenant in tenants if tenant is not None}


def last_unplaced(catalogue: Catalogue, span: Span) -> ClusterTime:
    """When a document last left a tenant that neither snapshot nor any event names. Or 0."""
    latest = 0
    for events in span.histories(catalogue.collection).values():
        if len(events) > 1:
            placing = [it for it in events if it.moves or it.operation != "update"]
            if any(it.moves and it.time < placing[-1].time for it in placing):
                latest = max(latest, span.time_of(placing[-1]))
    return latest


class _Counter:
    def __init__(self, catalogue: Catalogue, classifier: Classifier, span: Span) -> None:
        self._catalogue = catalogue
        self._classifier = classifier
        self._span = span
        self._histories = span.histories(catalogue.collection)
        # Under a collation, ids of two chunks can find the same document.
        self._counted: set[Hashable] = set()
        self.deltas = Deltas(classifier)

    def add(self, sides: Sides) -> None:
        before, after = map(self._images, sides)
        self.deltas.record(self._changes(before, after))
        room = _EXAMPLES - len(self.deltas.examples)
        self.deltas.examples += (images[0] for images in islice(after.values(), room))
        if self._classifier.has_failed:
            self._note_unclassified(before, after, sides[1])

    def note_passing_tenants(self) -> None:
        """Those that a document was written into, and may have left again."""
        path, tenant_of = _written_tenant(self._catalogue), self._catalogue.tenant.of
        for events in filter(_has_several_states, self._histories.values()):
            for event in events:
                if (tenant := tenant_of((event.carried or {}).get(path))) is not None:
                    self.deltas.touch(tenant, None, self._span.time_of(events[-1]))

    def _note_unclassified(
        self,
        before: dict[Hashable, list[Image]],
        after: dict[Hashable, list[Image]],
        later_documents: list[Document],
    ) -> None:
        def failing(images: dict[Hashable, list[Image]]) -> Iterator[tuple[Hashable, str]]:
            for key, versions in images.items():
                if before.get(key) != after.get(key):
                    fails_on = self._classifier.fails_on
                    yield from ((key, it.tenant) for it in versions if fails_on(it.footprint))

        by_tenant = self.deltas.unclassified
        ids = {key_of(document["id"]): document["id"] for document in later_documents}
        for key, tenant in failing(before):
            by_tenant[tenant].corrected.add(key)
        for key, tenant in failing(after):
            if len(by_tenant[tenant].ids) < MAX_UNCLASSIFIED_IDS:
                by_tenant[tenant].ids.append(ids[key])

    def _images(self, documents: list[Document]) -> dict[Hashable, list[Image]]:
        """A list, because shards do not keep ids unique between them."""
        images: dict[Hashable, list[Image]] = {}
        for document in documents:
            if image := parse_image(self._catalogue, document):
                images.setdefault(key_of(document["id"]), []).append(image)
        return images

    def _changes(
        self, before: dict[Hashable, list[Image]], after: dict[Hashable, list[Image]]
    ) -> Iterator[Change]:
        span, keys = self._span, (before.keys() | after.keys()) - self._counted
        self._counted |= keys
        for key in keys:
            events, old, new = self._histories.get(key), before.get(key, ()), after.get(key, ())
            time = span.time_of(events[-1]) if events else span.through
            if events and _has_several_states(events):
                for image in (*old, *new):
                    self.deltas.touch(image.tenant, image.partition, time)
            if old != new:
                yield from (Change(time, *pair) for pair in zip_longest(old, new))


def _has_several_states(events: list[Event]) -> bool:
    """Whether the document had a state that neither snapshot shows."""
    return events[0].time != events[-1].time
