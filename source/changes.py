"""What a span did to a catalogue's counts: each changed document, classified before and after.

A recount groups equal footprints. Here each document comes by itself, since two changes that
cancel out must still be announced: somebody may have read the state between them.
"""

from collections.abc import Hashable, Iterator
from contextlib import aclosing
from itertools import zip_longest

from pymongo.collection import Collection

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Image
from truetally.core.deltas import Change, Deltas
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Event, Span
from truetally.mongo.driver import Driver
from truetally.mongo.ids import key_of
from truetally.mongo.queries import SIMPLE, Document
from truetally.mongo.watches import Watch
from truetally.source.differences import Sides, both_sides
from truetally.source.footprints import image_expression, parse_image, tenant_filter
from truetally.source.ranges import EVERYTHING, IdRange

# More documents than this are classified away from an event loop.
_FEW = 100


def source_watch(catalogue: Catalogue) -> Watch:
    paths = {path for family in catalogue.stored for path in family.footprint}
    paths.update(filter(None, (catalogue.tenant.path, catalogue.partition)))
    return Watch(
        catalogue.collection,
        frozenset(paths),
        carries=(_written_tenant(catalogue),),
        owner=catalogue.tenant.path,
    )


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
    """Of all tenants, or right only for the one named."""
    stages = [
        *([] if tenant is None else [{"$match": tenant_filter(catalogue, tenant)}]),
        *within.stages(),
        {"$replaceWith": {"id": "$_id", **image_expression(catalogue, "$", catalogue.tree)}},
    ]
    # Nothing is grouped, so only a range needs the simple collation.
    collation = None if within == EVERYTHING else SIMPLE
    counter, driver = _Counter(catalogue, classifier, span), Driver.of(collection)
    async with aclosing(both_sides(collection, span, stages, collation)) as chunks:
        async for sides in chunks:
            if len(sides[0]) + len(sides[1]) <= _FEW:
                counter.add(sides)
            else:
                await driver.compute(counter.add, sides)
    counter.note_passing_tenants()
    counter.deltas.flush()
    return counter.deltas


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
        self._span = span
        self._histories = span.histories(catalogue.collection)
        # Under a collation, ids of two chunks can find the same document.
        self._counted: set[Hashable] = set()
        self.deltas = Deltas(classifier)

    def add(self, sides: Sides) -> None:
        self.deltas.record(self._changes(*map(self._images, sides)))

    def note_passing_tenants(self) -> None:
        """Those that a document was written into, and may have left again."""
        path, tenant_of = _written_tenant(self._catalogue), self._catalogue.tenant.of
        for events in filter(_has_several_states, self._histories.values()):
            for event in events:
                if event.carried and (tenant := tenant_of(event.carried.get(path))) is not None:
                    self.deltas.touch(tenant, None, self._span.time_of(events[-1]))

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
