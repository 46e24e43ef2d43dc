"""The best few values of a row, so that deleting the best seldom needs a look at the source.

MongoDB picks the winner among rows. Here values are ordered only to know which can be dropped,
and one whose place is not certain, such as a collated string, is never dropped.
"""

from collections.abc import Callable, Mapping
from typing import Any

import bson
from bson import CodecOptions, DatetimeConversion, DatetimeMS, Decimal128, Int64, ObjectId
from bson.errors import InvalidBSON

from truetally.rollup.shape import Accumulator

KEPT = 32
EXTREMES = ("$min", "$max", "$top", "$bottom", "$first", "$last")
KEPT_BYTES = 128 << 10

Entry = bytes  # a BSON document of one field
Order = tuple[Any, ...]

_CODEC: CodecOptions[dict[str, Any]] = CodecOptions(
    datetime_conversion=DatetimeConversion.DATETIME_MS
)
_NULL, _NUMBER, _STRING, _OBJECT, _ARRAY, _OBJECT_ID, _BOOLEAN, _DATE = range(8)
_UNDEFINED_TYPE, _NULL_TYPE = 0x06, 0x0A


class Unordered(Exception):
    pass


class Extremes:
    """Every value that is only counted in `others` is worse than every one in `kept`."""

    __slots__ = ("kept", "others")

    def __init__(self, stored: list[Any] | None = None) -> None:
        entries, counts, others = stored or ((), (), 0)
        self.kept: dict[Entry, int] = dict(zip(entries, counts, strict=True))  # best first
        self.others: int = others

    def stored(self) -> list[Any]:
        return [list(self.kept), list(self.kept.values()), self.others]

    @property
    def is_exhausted(self) -> bool:
        """The best value is one that was not kept."""
        return not self.kept and self.others > 0

    @property
    def is_possible(self) -> bool:
        return self.others >= 0 and all(count > 0 for count in self.kept.values())

    def apply(self, changes: Mapping[Entry, int], ordering: Ordering) -> dict[Entry, int]:
        """Returns the changes to values that it cannot order, which the row must keep in full."""
        kept, unordered = self.kept, {}
        worst = ordering.place(next(reversed(kept))) if self.others and kept else None
        entering: list[tuple[Order, Entry]] = []
        for entry, count in changes.items():
            if not count or entry in kept or ordering.ignores(entry):
                continue
            try:
                place = ordering.place(entry)
            except Unordered:
                unordered[entry] = count
                continue
            if worst and (place < worst if ordering.descends else place > worst):
                self.others += count
            else:
                entering.append(place)
        counts = {entry: count + changes.get(entry, 0) for entry, count in kept.items()}
        self.kept = {entry: count for entry, count in counts.items() if count}
        if entering:
            self._admit(entering, changes, ordering)
        return unordered

    def _admit(
        self,
        entering: list[tuple[Order, Entry]],
        changes: Mapping[Entry, int],
        ordering: Ordering,
    ) -> None:
        had, size = self.kept, 0
        self.kept = {}
        for _, entry in sorted([*entering, *map(ordering.place, had)], reverse=ordering.descends):
            count = had.get(entry) or changes[entry]
            if len(self.kept) < KEPT and size < KEPT_BYTES:
                self.kept[entry] = count
                size += len(entry)
            else:
                self.others += count


class Ordering:
    """MongoDB's order of one accumulator's entries."""

    def __init__(self, accumulator: Accumulator, is_collated: bool) -> None:
        self._is_collated = is_collated
        takes_last = accumulator.operator in ("$max", "$bottom", "$last")
        leading = accumulator.sort[0][1] if accumulator.sort else 1
        self.descends = takes_last == (leading == 1)
        self._keys = [
            (f"s{number}", direction != leading)
            for number, (_, direction) in enumerate(accumulator.sort)
        ]

    def ignores(self, entry: Entry) -> bool:
        """$min and $max pass over null and missing values."""
        return entry[4] in (0, _NULL_TYPE, _UNDEFINED_TYPE)

    def place(self, entry: Entry) -> tuple[Order, Entry]:
        """The entry's bytes break ties, so that no two entries have one place."""
        try:
            document = bson.decode(entry, _CODEC)
        except InvalidBSON:
            raise Unordered from None
        [value] = document.values()
        # Decoding turns the deprecated types into others, which sort elsewhere.
        if isinstance(value, dict | list) and bson.encode(document) != entry:
            raise Unordered
        if not self._keys:
            return self._order(value), entry
        orders = ((self._order(_sort_value(value.get(name))), flips) for name, flips in self._keys)
        return tuple(_Reversed(order) if flips else order for order, flips in orders), entry

    def _order(self, value: Any) -> Order:
        if simple := _SIMPLE.get(type(value)):
            return simple(value)
        if type(value) is str and not self._is_collated:
            return _STRING, value
        if type(value) is list:
            return _ARRAY, *map(self._order, value)
        if type(value) is dict:
            fields = ((name, self._order(item)) for name, item in value.items())
            return _OBJECT, *((order[0], name, order) for name, order in fields)
        raise Unordered


class _Reversed(tuple[Any, ...]):
    __slots__ = ()
    __lt__, __gt__ = tuple.__gt__, tuple.__lt__


def _sort_value(value: Any) -> Any:
    if type(value) is list:  # it sorts by one of its elements
        raise Unordered
    return value


def _number(value: Any) -> Order:
    return (_NUMBER, value) if value == value else (_NUMBER,)


_SIMPLE: dict[type, Callable[[Any], Order]] = {
    type(None): lambda _: (_NULL,),
    int: _number,
    Int64: _number,
    float: _number,
    Decimal128: lambda it: (_NUMBER,) if it.to_decimal().is_nan() else (_NUMBER, it.to_decimal()),
    ObjectId: lambda it: (_OBJECT_ID, it.binary),
    bool: lambda it: (_BOOLEAN, it),
    DatetimeMS: lambda it: (_DATE, int(it)),
}
