"""What a recount found for one tenant: its counts, and the documents that fit no bucket."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple
from uuid import UUID

import bson

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Outcome
from truetally.core.deltas import Deltas, Rows
from truetally.core.footprint import CLASSIFIER_CODEC
from truetally.core.keys import add_buckets, encode_partition, spell
from truetally.mongo.queries import Document
from truetally.source.footprints import image_parts
from truetally.source.sums import Summing

MAX_EXAMPLES = 10


class LeftOut(NamedTuple):
    """The unclassified documents of a block. An example has an `id` and the `field` at fault."""

    documents: int
    examples: list[Document]


class _Example(NamedTuple):
    # As MongoDB sorts ids of the usual types, so that every scan finds the same examples.
    order: tuple[int, Any]
    id: str
    faults: dict[str, str]


class Tally:
    """Some families of one tenant, counted at one time."""

    def __init__(self, catalogue: Catalogue, tenant: str, families: frozenset[str]) -> None:
        self.families = families
        self._catalogue = catalogue
        self._tenant = tenant
        self.summing = Summing(catalogue, families)
        self._classifier = classifier = Classifier(catalogue, families)
        # Documents are kept apart by the families that cannot classify them.
        self._deltas: defaultdict[frozenset[str], Deltas] = defaultdict(lambda: Deltas(classifier))
        self._faulty: Counter[tuple[frozenset[str], str | None]] = Counter()
        self._examples: dict[tuple[frozenset[str], str | None], list[_Example]] = {}

    def add_groups(self, batch: bytes) -> None:
        catalogue = self._catalogue
        for group in bson.decode_all(batch, CLASSIFIER_CODEC):
            tenant, partition, fields = image_parts(catalogue, group["_id"])
            # The server's match also finds an array that holds the id, which names no tenant.
            if catalogue.tenant.of(tenant) == self._tenant:
                part = encode_partition(partition) if catalogue.partition else None
                ids = group.get("ids")
                for footprint, count in self.summing.footprints(fields, group):
                    self._add(part, self._classifier.classify(footprint), count, ids)
                    ids = None
        # Requests in several threads may share the tally.
        for deltas in self._deltas.values():
            deltas.flush()

    def add_part(self, partition: str | None, family: str, outcome: Outcome, count: int) -> None:
        """Of documents that every family can classify."""
        self._deltas[frozenset()].add_to(self._tenant, partition, family, outcome, count)

    def _add(
        self, partition: str | None, outcomes: Sequence[Outcome], count: int, ids: list[Any] | None
    ) -> None:
        names = self._classifier.names
        faults = {names[n]: it.fault for n, it in enumerate(outcomes) if it.fault is not None}
        self._deltas[frozenset(faults)].add(self._tenant, partition, outcomes, count)
        if faults:
            key = frozenset(faults), partition
            self._faulty[key] += count
            examples = self._examples.setdefault(key, [])
            examples += (_example(self._catalogue, it, faults) for it in ids or ())
            examples.sort(key=lambda example: example.order)
            del examples[MAX_EXAMPLES:]

    @property
    def faults(self) -> int:
        """The number of documents that some family cannot classify."""
        return self._faulty.total()

    def all_deltas(self) -> Iterable[Deltas]:
        return self._deltas.values()

    def visible(self, closure: frozenset[str], hidden: Container[str | None]) -> Rows:
        """Leaves out the documents that any family of the closure cannot classify."""
        return self._rows([it for it in self._deltas if it.isdisjoint(closure)], hidden)

    def of_left_out(self, closure: frozenset[str], hidden: Container[str | None]) -> Rows:
        """What those documents count for in the families that can classify them."""
        return self._rows([it for it in self._deltas if it & closure], hidden)

    def left_out(self, closure: frozenset[str], hidden: Container[str | None]) -> LeftOut:
        keys = [key for key in self._faulty if key[0] & closure and key[1] not in hidden]
        found = [it for key in keys for it in self._examples[key]]
        examples = [
            {"id": it.id, "field": it.faults[min(it.faults.keys() & closure)]}
            for it in sorted(found, key=lambda example: example.order)[:MAX_EXAMPLES]
        ]
        return LeftOut(sum(self._faulty[key] for key in keys), examples)

    def _rows(self, faulted: list[frozenset[str]], hidden: Container[str | None]) -> Rows:
        rows: Rows = {}
        for names in faulted:
            for key, buckets in self._deltas[names].visible(self._tenant, hidden).items():
                add_buckets(rows.setdefault(key, {}), buckets)
        return rows


def _example(catalogue: Catalogue, document_id: object, faults: dict[str, str]) -> _Example:
    text = spell(document_id)
    order = (0, document_id) if type(document_id) is int else (1 + (text != document_id), text)
    # A legacy UUID in the tenant's byte order, as the application would show it.
    as_uuid = catalogue.tenant.type is UUID and catalogue.tenant.of(document_id)
    return _Example(order, as_uuid or text, faults)
