"""Runs the families' classifiers, once per distinct footprint."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import bson
from bson.errors import InvalidDocument

from truetally.core.catalogue import Catalogue
from truetally.core.family import Count, Family, Unclassified
from truetally.core.footprint import CLASSIFIER_CODEC, CODEC, prune, value_at
from truetally.core.interruptions import fails_again
from truetally.core.keys import encode_key, encode_partition, encode_row
from truetally.core.numbers import plain_number

# Counted like any other row, so that hiding or correcting the document heals the family.
UNCLASSIFIED_ROW = "unclassified"
# Counts the documents with a negative amount. While there is none, no sum can be negative.
SIGNED_ROW = "signed"
_MEMO_BYTES = 24 << 20
_SCALARS = frozenset({str, int, bool, float, type(None)})


class Image(NamedTuple):
    """All that statistics need of one version of one document."""

    tenant: str
    partition: str | None
    footprint: bytes


class Outcome:
    """One family's (row, bucket, amount) for one footprint. Hashed by identity, which is fast."""

    __slots__ = ("counts", "fault")

    def __init__(self, counts: tuple[tuple[str, str, int], ...], fault: str | None = None) -> None:
        self.counts = counts
        self.fault = fault


_NOTHING = Outcome(())


def make_image(
    catalogue: Catalogue, tenant: object, partition: object, fields: Any
) -> Image | None:
    name = catalogue.tenant.of(tenant)
    if name is None:
        return None
    part = encode_partition(partition) if catalogue.partition else None
    return Image(name, part, bson.encode(fields, False, CODEC))


def image_of(catalogue: Catalogue, document: Mapping[str, Any] | None) -> Image | None:
    if document is None:
        return None
    return make_image(
        catalogue,
        value_at(document, catalogue.tenant.path),
        value_at(document, catalogue.partition) if catalogue.partition else None,
        prune(document, catalogue.tree) if catalogue.tree else {},
    )


class _Peers:
    """The families that read the same top-level fields, and their remembered outcomes."""

    def __init__(self, catalogue: Catalogue, families: list[Family]) -> None:
        self.roots = tuple(families[0].tree)
        self.known: dict[tuple[bytes | None, ...], tuple[Outcome, ...]] = {}
        # A family sees its own footprint alone, whichever others are counted beside it.
        self._families = [
            (it, any(below != catalogue.tree[root] for root, below in it.tree.items()))
            for it in families
        ]

    def run(self, fields: dict[str, Any]) -> tuple[Outcome, ...]:
        own = {root: fields[root] for root in self.roots if root in fields}
        return tuple(
            [
                run_classifier(family, prune(own, family.tree) if is_narrower else own.copy())
                for family, is_narrower in self._families
            ]
        )


class Classifier:
    def __init__(self, catalogue: Catalogue, names: Iterable[str] | None = None) -> None:
        chosen = set(catalogue.definitions if names is None else names)
        by_roots: dict[tuple[str, ...], list[Family]] = {}
        for family in catalogue.stored:
            if family.name in chosen:
                by_roots.setdefault(tuple(family.tree), []).append(family)
        self.names = [family.name for families in by_roots.values() for family in families]
        self._peers = [_Peers(catalogue, families) for families in by_roots.values()]
        self._convert = catalogue.convert
        self._whole: dict[bytes, tuple[Outcome, ...]] = {}
        self._memo_bytes = 0
        # Until it is set, nobody need look through outcomes for a fault.
        self.has_failed = False

    def fails_on(self, footprint: bytes) -> bool:
        return any(outcome.fault is not None for outcome in self.outcomes(footprint))

    def outcomes(self, footprint: bytes) -> tuple[Outcome, ...]:
        """One outcome for each of `names`."""
        outcomes = self._whole.get(footprint)
        if outcomes is None:
            outcomes = self.classify(bson.decode(footprint, CLASSIFIER_CODEC))
            self._whole[footprint] = outcomes
            self._memo_bytes += len(footprint) + 200
        return outcomes

    def classify(self, fields: dict[str, Any]) -> tuple[Outcome, ...]:
        """The same, for a footprint that CLASSIFIER_CODEC has decoded."""
        if self._memo_bytes > _MEMO_BYTES:
            self._memo_bytes, self._whole = 0, {}
            for peers in self._peers:
                peers.known = {}
        if self._convert:
            try:
                fields = self._convert(fields)
            except Exception as error:  # one document must never stop the stream
                if not fails_again(partial(self._convert, fields), error):
                    raise
                self.has_failed = True
                return (_unclassified(error),) * len(self.names)
        pieces = {root: _exact(value) for root, value in fields.items()}
        outcomes: tuple[Outcome, ...] = ()
        for peers in self._peers:
            key = tuple(map(pieces.get, peers.roots))
            found = peers.known.get(key)
            if found is None:
                found = peers.run(fields)
                for outcome in found:
                    if outcome.fault is not None:
                        self.has_failed = True
                peers.known[key] = found
                counts = sum([len(outcome.counts) + 1 for outcome in found])
                self._memo_bytes += 200 * counts + sum(map(len, filter(None, key)))
            outcomes += found
        return outcomes


def _exact(value: object) -> bytes:
    """A key that keeps apart what Python takes for equal, such as 1 and True."""
    try:
        return bson.encode({"": value}, False, CODEC)
    except InvalidDocument, OverflowError:  # a number that was a Decimal128 or a large double
        return ascii(value).encode()


def run_classifier(family: Family, fields: dict[str, Any]) -> Outcome:
    untouched = fields.copy()
    try:
        return _classified(family, fields)
    except Exception as error:  # one document must never stop the stream
        if not fails_again(partial(_classified, family, untouched), error):
            raise
        return _unclassified(error)


def _unclassified(error: Exception) -> Outcome:
    return Outcome(((UNCLASSIFIED_ROW, "[]", 1),), _fault(error))


def _classified(family: Family, fields: dict[str, Any]) -> Outcome:
    assert family.classify
    return outcome_of(family.classify(fields))


def outcome_of(given: Iterable[Count]) -> Outcome:
    counts, is_signed = [], False
    for bucket, amount, row in given:
        if type(amount) is not int and type(amount := plain_number(amount)) is not int:
            raise Unclassified(f"the amount for {bucket!r} is not an integer")
        if amount < 0:
            is_signed = True
        counts.append(
            ("[]" if row == () else encode_row(_key(row)), encode_key(_key(bucket)), amount)
        )
    if is_signed:
        counts.append((SIGNED_ROW, "[]", 1))
    return Outcome(tuple(counts)) if counts else _NOTHING


def _key(key: Any) -> tuple[Any, ...]:
    if type(key) is tuple and _SCALARS.issuperset(map(type, key)):
        return key
    parts = tuple(key) if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, list | tuple | dict):
            raise Unclassified(f"a {type(part).__name__} cannot be part of a key")
    return parts


def _fault(error: Exception) -> str:
    names_field = isinstance(error, Unclassified | KeyError) and error.args
    return (str(error.args[0]) if names_field else f"{type(error).__name__}: {error}")[:200]
