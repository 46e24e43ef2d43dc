"""How one build of a rollup lays out its rows.

A row stands in for the documents that share its dimensions, time bucket and group key:

    grouping   its place in the definition
    slot       its grain and bucket
    of         d0, d1: the dimensions; t1, day1: further times; k0, k1: the parts of the key
    time       {v: the bucket's first instant}
    entries    a few small documents. Grouped, they give what the source's documents would.
               n is a count; v0 is a value for the first accumulator, and w0 a fact about it
    rank       see `ranking`
    state      what is needed to take a document out again

The edges that come from the source are given the same shape, and one $group merges both.
"""

from dataclasses import dataclass

from truetally.rollup.definition import Definition
from truetally.rollup.times import Grain

# A document that MongoDB cannot evaluate is counted in a row with this entry. An answer that
# reaches one fails with this text, and is then left to MongoDB.
UNCOUNTED = "truetally: uncounted document"


@dataclass(frozen=True, eq=False)
class Layout:
    definition: Definition
    grains: tuple[Grain, ...] = tuple(Grain)
    is_collated: bool = False
    usual_types: tuple[str, ...] | None = None  # of dimensions and key, if rows are ranked

    def row_path(self, path: str) -> str:
        """Where rows keep a path of the source that a $match may test."""
        definition, (_, dot, rest) = self.definition, path.partition(".")
        if path in definition.times:
            place = definition.times.index(path)
            return (f"of.t{place}" if place else "time.v") + dot + rest
        return f"of.d{definition.dimension_of(path)}{dot}{rest}"
