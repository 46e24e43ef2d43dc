"""A family is one definition of some statistics: a footprint, a classifier and its views."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple

from truetally.core.errors import InvalidCatalogue
from truetally.core.footprint import Tree, tree_of
from truetally.core.keys import Key, encode_row

Values = Mapping[str, Any]

_MAX_DERIVED = 16
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,62}")


class Count(NamedTuple):
    """Adds `amount` to one bucket. A row is what a view loads at once."""

    bucket: Key
    amount: int = 1
    row: Key = ()


class Unclassified(Exception):
    """Raised by a classifier for a document that fits no bucket."""

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field


class DecodedRow(NamedTuple):
    buckets: Counter[Key]
    derived: dict[Callable[..., Any], Any]


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@dataclass(slots=True)
class Context[S]:
    """What a view sees: one tenant's rows, settings and flags, all from one snapshot."""

    settings: S
    flags: frozenset[str]
    _family: Family
    _read: Callable[[str, str], DecodedRow]
    _clock: Callable[[], datetime] = utc_now

    @property
    def now(self) -> datetime:
        """The time of the answer, naive and in UTC like a document's dates.

        An answer that read it is never reused. One that read any other clock would go stale.
        """
        return self._clock()

    def row(self, *key: object) -> Counter[Key]:
        """The visible buckets of one row, in a fixed order."""
        return self._read(self._family.name, encode_row(key)).buckets.copy()

    def derive[T](self, function: Callable[[Counter[Key], S], T], *key: object) -> T:
        """`function(row, settings)`, run once until either changes. Do not change the result."""
        buckets, derived = self._read(self._family.name, encode_row(key))
        result: T = (
            derived[function] if function in derived else function(buckets.copy(), self.settings)
        )
        # A view that makes a new function each time must not fill the memory.
        if len(derived) < _MAX_DERIVED:
            derived[function] = result
        return result

    def of(self, family: Family) -> Context[S]:
        """The context of a family that this one `uses`."""
        if family is not self._family and family not in self._family.uses:
            raise InvalidCatalogue(f"Add {family.name} to the `uses` of {self._family.name}.")
        return Context(self.settings, self.flags, family, self._read, self._clock)


@dataclass(frozen=True)
class View:
    """`render(context, *arguments)` is pure. It raises StatisticsUnavailable for an unknown scope.

    `scopes` lists the arguments that exist, for checkpoints, exports and the dashboard.
    """

    render: Callable[..., Values]
    _: KW_ONLY
    scopes: Callable[[Context[Any]], Iterable[Sequence[object]]] | None = None
    meaning: str = ""
    permission: str = ""


@dataclass(frozen=True, eq=False)
class Family:
    """`views` is keyed by scope pattern, such as "shop" or "day:DAY".

    A family with no `classify` stores nothing and reads the rows of those it `uses`. Change
    `version` when the classifier's behaviour changes and its own code does not.

    `days` and `amounts` name fields of the footprint, and speed up recounts. Of the first the
    classifier reads only the day, and the second it only gives as a Count's amount.
    """

    name: str
    _: KW_ONLY
    views: Mapping[str, View | Callable[..., Values]]
    footprint: Sequence[str] = ()
    classify: Callable[[dict[str, Any]], Iterable[Count]] | None = None
    uses: Sequence[Family] = ()
    version: int | str = 1
    days: Sequence[str] = ()
    amounts: Sequence[str] = ()
    tree: Tree = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in (self.name, *(pattern.partition(":")[0] for pattern in self.views)):
            check_name(name)
        if isinstance(self.footprint, str):
            raise InvalidCatalogue(f"The footprint of {self.name} must be a list of field paths.")
        if self.classify is None and not self.uses:
            raise InvalidCatalogue(f"Give {self.name} a `classify` function or some `uses`.")
        for path in (*self.days, *self.amounts):
            if path not in self.footprint or (path in self.days and path in self.amounts):
                raise InvalidCatalogue(
                    f"The `days` and `amounts` of {self.name} must list different paths of its "
                    f"footprint. Correct {path!r}."
                )
        object.__setattr__(self, "tree", tree_of(self.footprint))

    @cached_property
    def closure(self) -> frozenset[str]:
        """The stored families that its views can read."""
        own = {self.name} if self.classify else set()
        return frozenset(own.union(*(used.closure for used in self.uses)))


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidCatalogue(
            f"{name!r} cannot be a name. Start with a letter, then use letters, digits, - and _."
        )
