"""A second way to recount some families, for documents that are seldom alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from truetally.core.family import Count, Family

FamilyCounts = Iterable[tuple[Family, Iterable[Count]]]


@dataclass(frozen=True)
class Breakdown:
    """Has the server break each document into parts, such as its votes, and group those.

    `parts` is an aggregation expression for an array of arrays. `count(partition, part)` says what
    one adds to each family, and a document's parts must add up to what its classifiers give.

    A document is classified whole unless `when` holds, and if `count` raises Unclassified, all
    are. Where `arrays` are named, one in which they are all missing, null or empty counts for
    nothing. A breakdown runs beside those of the families that its own use, and so may leave
    their fields unchecked.
    """

    families: Sequence[Family]
    _: KW_ONLY
    when: Mapping[str, Any]
    parts: Mapping[str, Any]
    count: Callable[[Any, list[Any]], FamilyCounts]
    arrays: Sequence[str] = ()
