"""A second way to recount some families, for documents that are seldom alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from truetally.core.family import Count, Family

FamilyCounts = Iterable[tuple[Family, Iterable[Count]]]


@dataclass(frozen=True)
class Breakdown:
    """Has the server break each document into parts, such as its votes, and group those.

    `parts` is an aggregation expression for an array of arrays. `count(partition, part)` says what
    one adds to each family, and a document's parts must add up to what its classifiers give.

    A document that fails the `selector` counts for nothing, and one that fails `when` is
    classified whole. If `count` raises Unclassified, all documents are. A breakdown runs beside
    those of the families that its own use, and so may leave their fields unchecked.
    """

    families: Sequence[Family]
    _: KW_ONLY
    when: Mapping[str, Any]
    parts: Mapping[str, Any]
    count: Callable[[Any, list[Any]], FamilyCounts]
    selector: Mapping[str, Any] = field(default_factory=dict)
