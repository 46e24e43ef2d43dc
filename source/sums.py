"""Lets the server group dates by day and add up amounts, where the families say that it may.

Otherwise every order, with its own time and price, would be a footprint of its own.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from bson import DatetimeMS

from truetally.core.catalogue import Catalogue
from truetally.core.family import Family
from truetally.core.footprint import value_at, with_value_at
from truetally.mongo.queries import Document
from truetally.rollup.times import DAY_MS, LATEST
from truetally.source.footprints import fields_of, image_expression
from truetally.source.stages import already_pruned

# Any other amount stays in its footprint. So a sum is never negative, and fits in 64 bits.
_LARGEST_AMOUNT = 2**32


class Summing:
    def __init__(self, catalogue: Catalogue, families: frozenset[str]) -> None:
        self._catalogue = catalogue
        self._fields = sorted(fields_of(catalogue, families))
        # What `convert` makes of a day or a sum is unknown.
        chosen = [] if catalogue.convert else [catalogue.families[name] for name in families]
        self._days = _agreed(catalogue, chosen, lambda family: family.days)
        self._amounts = _agreed(catalogue, chosen, lambda family: family.amounts)

    def group(self) -> Document:
        """The argument of a $group."""
        leaves = {f"${path}": _day_of(f"${path}") for path in self._days}
        sums = {}
        for number, path in enumerate(self._amounts):
            value = f"${path}"
            leaves[value] = {"$cond": [_is_amount(value), 0, value]}
            sums[f"sum{number}"] = {"$sum": {"$cond": [_is_amount(value), value, 0]}}
        image = image_expression(self._catalogue, self._fields, leaves)
        return {"_id": image, "count": {"$sum": 1}, **sums}

    def footprints(self, fields: Document, group: Document) -> Iterator[tuple[Document, int]]:
        """A group counts as one document with all of its amounts, and the rest with none."""
        whole = fields
        for number, path in enumerate(self._amounts):
            if total := group[f"sum{number}"]:
                whole = with_value_at(whole, path, total)
        if whole is fields:
            yield fields, group["count"]
            return
        yield whole, 1
        if group["count"] > 1:
            yield fields, group["count"] - 1


def _agreed(
    catalogue: Catalogue, families: Sequence[Family], declared: Callable[[Family], Iterable[str]]
) -> list[str]:
    """The paths that are declared by every family that can see them."""
    paths = sorted({path for family in families for path in declared(family)})
    return [
        path
        for path in paths
        if _is_cut_out(catalogue, path)
        and all(path in declared(it) or path.partition(".")[0] not in it.tree for it in families)
    ]


def _is_cut_out(catalogue: Catalogue, path: str) -> bool:
    """Whether an image takes this value by itself, and not within an object or in pieces."""
    root = path.partition(".")[0]
    return value_at(catalogue.tree, path) == {} and root not in already_pruned(catalogue)


def _day_of(value: str) -> Document:
    """Values of other types sort wholly before or after dates."""
    is_date = {"$and": [{"$gte": [value, DatetimeMS(0)]}, {"$lt": [value, DatetimeMS(LATEST)]}]}
    midnight = {"$subtract": [value, {"$mod": [{"$subtract": [value, DatetimeMS(0)]}, DAY_MS]}]}
    return {"$cond": [is_date, midnight, value]}


def _is_amount(value: str) -> Any:
    is_whole = {"$or": [{"$eq": [{"$type": value}, name]} for name in ("int", "long")]}
    return {"$and": [is_whole, {"$gte": [value, 0]}, {"$lt": [value, _LARGEST_AMOUNT]}]}
