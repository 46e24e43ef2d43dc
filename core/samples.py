"""Footprints with what a classifier made of them, by which another process can test its own.

No digest of Python code is complete. A classifier that reads a file or calls an upgraded library
can change under the same definition, and its deltas would then corrupt the other's rows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import bson

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Image
from truetally.core.footprint import CODEC, prune
from truetally.core.keys import Buckets, add_buckets, digest, to_json

MAX_SAMPLES = 256
# One tenant's first documents leave room for what later ones bring.
SAMPLES_AT_ONCE = 128
_MAX_BYTES = 512 << 10
_MAX_FOOTPRINT_BYTES = 64 << 10


class Sample(NamedTuple):
    tenant: str
    footprint: bytes
    outcome: str


def agrees(catalogue: Catalogue, family: str, samples: Iterable[Sample]) -> bool:
    classifier = Classifier(catalogue, [family])
    return all(_outcome(classifier, it.footprint) == it.outcome for it in samples)


def new_samples(
    catalogue: Catalogue, family: str, known: Sequence[Sample], images: Iterable[Image]
) -> list[Sample]:
    """Of the images whose footprints are not known yet, as many as there is room for."""
    classifier, tree = Classifier(catalogue, [family]), catalogue.families[family].tree
    footprints = {it.footprint for it in known}
    room = _MAX_BYTES - sum(map(len, footprints))
    most, added = min(MAX_SAMPLES - len(known), SAMPLES_AT_ONCE), list[Sample]()
    for image in images:
        if len(added) >= most:
            break
        own = prune(bson.decode(image.footprint, CODEC), tree) if tree else {}
        footprint = bson.encode(own, False, CODEC)
        if footprint not in footprints and len(footprint) <= min(room, _MAX_FOOTPRINT_BYTES):
            footprints.add(footprint)
            room -= len(footprint)
            added.append(Sample(image.tenant, footprint, _outcome(classifier, footprint)))
    return added


def _outcome(classifier: Classifier, footprint: bytes) -> str:
    """Summed and sorted, because a classifier may yield in the order of a set."""
    [outcome] = classifier.outcomes(footprint)
    sums: Buckets = {}
    for row, bucket, amount in outcome.counts:
        add_buckets(sums, {row + bucket: amount})
    return digest(to_json(sorted(sums.items())))
