"""Counts a tenant by a catalogue's breakdowns, as long as every document can be classified."""

from collections.abc import Iterable, Iterator

import bson

from truetally.core.breakdown import Breakdown
from truetally.core.catalogue import Catalogue
from truetally.core.classifier import SIGNED_ROW, Classifier, Outcome, outcome_of
from truetally.core.family import Unclassified
from truetally.core.footprint import CLASSIFIER_CODEC
from truetally.core.keys import encode_partition
from truetally.mongo.queries import Document
from truetally.source.footprints import fields_of, footprint_expression
from truetally.source.stages import source_stages, stored_array
from truetally.source.tally import Tally


def breakdowns_for(catalogue: Catalogue, families: frozenset[str]) -> list[Breakdown]:
    """Those of these families and of the ones that they use. None, unless each has one."""
    needed = set[str]().union(*(catalogue.families[name].closure for name in families))
    chosen = [it for it in catalogue.breakdowns if needed & _names(it)]
    return chosen if needed <= set[str]().union(*map(_names, chosen)) else []


def _names(breakdown: Breakdown) -> set[str]:
    return {family.name for family in breakdown.families}


def _having_any(arrays: Iterable[object]) -> Document:
    return {"$match": {"$expr": {"$or": [{"$ne": [{"$ifNull": [it, []]}, []]} for it in arrays]}}}


class PartCounter:
    """Raises Unclassified for a part or a document that cannot be counted this way."""

    def __init__(self, catalogue: Catalogue, breakdown: Breakdown, tally: Tally) -> None:
        self._catalogue = catalogue
        self._breakdown = breakdown
        self._tally = tally
        self._classifier = Classifier(catalogue, tally.families & _names(breakdown))
        self._fields = fields_of(catalogue, _names(breakdown))

    def stages(self) -> list[Document]:
        """A part is an array, and the footprint of a document that is left whole is an object."""
        catalogue, breakdown = self._catalogue, self._breakdown
        # Sent twice, a large partition would exceed the size of a document.
        whole = footprint_expression(catalogue, sorted(self._fields - {catalogue.partition}))
        partition = {"p": f"${catalogue.partition}"} if catalogue.partition else {}
        parts = {"$cond": [breakdown.when, breakdown.parts, [whole]]}
        return [
            # The tenant's filter also finds an array that holds the id, which names no tenant.
            {"$match": {"$expr": {"$not": {"$isArray": catalogue.tenant.expression}}}},
            *self._shaping_stages(),
            {"$replaceWith": {**partition, "part": parts}},
            {"$unwind": "$part"},
            {"$group": {"_id": {"p": "$p", "part": "$part"}, "count": {"$sum": 1}}},
        ]

    def _shaping_stages(self) -> list[Document]:
        """Documents with nothing to count are dropped before the stages, if possible."""
        arrays, catalogue = self._breakdown.arrays, self._catalogue
        stages = source_stages(catalogue, self._fields).stages
        if not arrays:
            return stages
        stored = [stored_array(catalogue, it) for it in arrays]
        if all(stored):
            return [_having_any(stored), *stages]
        return [*stages, _having_any(f"${it}" for it in arrays)]

    def add_groups(self, batch: bytes) -> None:
        for group in bson.decode_all(batch, CLASSIFIER_CODEC):
            key = group["_id"]
            partition = encode_partition(key.get("p")) if self._catalogue.partition else None
            for family, outcome in self._outcomes(key):
                if outcome.fault is not None:
                    raise Unclassified(outcome.fault)
                self._tally.add_part(partition, family, outcome, group["count"])

    def _outcomes(self, key: Document) -> Iterator[tuple[str, Outcome]]:
        if type(part := key["part"]) is not list:
            path = self._catalogue.partition
            fields = {**part, path: key["p"]} if path in self._fields and "p" in key else part
            yield from zip(self._classifier.names, self._classifier.classify(fields), strict=True)
            return
        for family, counts in self._breakdown.count(key.get("p"), part):
            if family.name in self._tally.families:
                outcome = outcome_of(counts)
                # That row counts documents, which parts cannot tell.
                if outcome.counts and outcome.counts[-1][0] == SIGNED_ROW:
                    raise Unclassified("a negative amount")
                yield family.name, outcome
