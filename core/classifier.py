"""Runs the families' classifiers, once per distinct footprint."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import bson

from truetally.core.catalogue import Catalogue
from truetally.core.family import Family, Unclassified
from truetally.core.footprint import CLASSIFIER_CODEC, CODEC, Tree, plain_number, prune, value_at
from truetally.core.keys import encode_key, encode_partition, encode_row

# Counted like any other row, so that hiding or correcting the document heals the family.
UNCLASSIFIED_ROW = "unclassified"
_MEMO_BYTES = 24 << 20
_CONTAINERS = (list, tuple, dict)


class Image(NamedTuple):
    """All that statistics need of one version of one document."""

    tenant: str
    partition: str | None
    footprint: bytes


class Outcome:
    """One family's (row, bucket, amount) for one footprint. Hashed by identity, which is fast."""

    __slots__ = ("counts", "fault")

    def __init__(self, counts: list[tuple[str, str, int]], fault: str | None = None) -> None:
        self.counts = counts
        self.fault = fault


def make_image(
    catalogue: Catalogue, tenant: object, partition: object, fields: Any
) -> Image | None:
    name = catalogue.tenant.of(tenant)
    if name is None:
        return None
    part = encode_partition(plain_number(partition)) if catalogue.partition else None
    return Image(name, part, bson.encode(fields, codec_options=CODEC))


def image_of(catalogue: Catalogue, document: Mapping[str, Any] | None) -> Image | None:
    if document is None:
        return None
    return make_image(
        catalogue,
        value_at(document, catalogue.tenant.path),
        value_at(document, catalogue.partition) if catalogue.partition else None,
        prune(document, catalogue.tree) if catalogue.tree else {},
    )


class Classifier:
    def __init__(self, catalogue: Catalogue, names: Iterable[str] | None = None) -> None:
        chosen = set(catalogue.definitions if names is None else names)
        self._families = [family for family in catalogue.stored if family.name in chosen]
        self.names = [family.name for family in self._families]
        # A family sees its own footprint alone, whichever others are counted beside it.
        self._cuts: list[Tree] = [
            {
                root: {} if below == catalogue.tree[root] else below
                for root, below in it.tree.items()
            }
            for it in self._families
        ]
        self._whole: dict[bytes, list[Outcome]] = {}
        self._parts: list[dict[bytes, Outcome]] = [{} for _ in self._families]
        self._memo_bytes = 0

    def outcomes(self, footprint: bytes) -> list[Outcome]:
        """One outcome for each of `names`."""
        return self._whole.get(footprint) or self._classify(footprint)

    def _classify(self, footprint: bytes) -> list[Outcome]:
        if self._memo_bytes > _MEMO_BYTES:
            self._memo_bytes = 0
            self._whole = {}
            self._parts = [{} for _ in self._families]
        fields = bson.decode(footprint, CODEC)
        outcomes = []
        for family, cut, known in zip(self._families, self._cuts, self._parts, strict=True):
            part = bson.encode(prune(fields, cut) if cut else {}, codec_options=CODEC)
            outcome = known.get(part)
            if outcome is None:
                outcome = known[part] = run_classifier(family, bson.decode(part, CLASSIFIER_CODEC))
                self._memo_bytes += len(part) + 200 * len(outcome.counts) + 200
            outcomes.append(outcome)
        self._whole[footprint] = outcomes
        self._memo_bytes += len(footprint) + 200
        return outcomes


def run_classifier(family: Family, fields: dict[str, Any]) -> Outcome:
    assert family.classify
    counts = []
    try:
        for bucket, amount, row in family.classify(fields):
            if type(amount) is not int:
                raise Unclassified(f"the amount for {bucket!r} is not an integer")
            counts.append((encode_row(_key(row)), encode_key(_key(bucket)), amount))
    except Exception as error:  # one document must never stop the stream
        return Outcome([(UNCLASSIFIED_ROW, "[]", 1)], _fault(error))
    return Outcome(counts)


def _key(key: Any) -> tuple[Any, ...]:
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, _CONTAINERS):
            raise Unclassified(f"a {type(part).__name__} cannot be part of a key")
    return tuple(parts)


def _fault(error: Exception) -> str:
    names_field = isinstance(error, Unclassified | KeyError) and error.args
    return (str(error.args[0]) if names_field else f"{type(error).__name__}: {error}")[:200]
