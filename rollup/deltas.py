"""What counted documents add to rows, or take from them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from hashlib import blake2b
from struct import pack
from typing import Any, NamedTuple

import bson
from bson.raw_bson import RawBSONDocument

from truetally.rollup.extremes import Entry
from truetally.rollup.layout import Layout
from truetally.rollup.pipelines import RAW
from truetally.rollup.shape import Grouping
from truetally.rollup.sums import Sum
from truetally.rollup.times import EARLIEST, UNBUCKETED_SLOT, UNDATED_SLOT, start_of

# A larger or deeper value could make a row that MongoDB refuses. Its document goes uncounted.
MAX_VALUE_BYTES = 64 << 10
MAX_VALUE_DEPTH = 100
_ENTRY_OVERHEAD = 100

Counted = Mapping[str, Any]  # a result, with its inner documents undecoded

EMPTY = bson.encode({})


class ValueTooLarge(Exception):
    pass


class RowKey(NamedTuple):
    grouping: int
    slot: int
    fields: bytes  # the dimensions, as a BSON document
    key: bytes
    time: bytes = b""  # a value that is not bucketed
    is_uncounted: bool = False

    def id(self, page: int = 0) -> bytes:
        """A row's pages sort next to it."""
        numbers = pack(">iq?", self.grouping, self.slot, self.is_uncounted)
        content = b"".join((self.fields, self.key, self.time))
        return (
            numbers[4:12] + blake2b(numbers + content, digest_size=16).digest() + pack(">I", page)
        )


# Counts the documents whose very dimensions cannot be stored. Any answer might reach them.
UNPLACED = RowKey(0, UNDATED_SLOT, b"", b"", is_uncounted=True)


class Partial(NamedTuple):
    """Some documents of one row: their types and number, and each accumulator's values."""

    key: RowKey
    types: tuple[Any, ...]
    documents: int
    values: list[list[Any]]


class Change:
    """By accumulator: a Sum, or how many times each entry is added."""

    __slots__ = ("count", "types", "values")

    def __init__(self, grouping: Grouping | None, types: tuple[Any, ...] = ()) -> None:
        self.count, self.types = 0, types
        self.values: list[Any] = [
            Sum() if it.operator in ("$sum", "$avg") else Counter()
            for it in (grouping.accumulators if grouping else ())
        ]

    def __bool__(self) -> bool:
        return bool(self.count) or any(
            any(it.values()) if isinstance(it, Counter) else it for it in self.values
        )

    def merge(self, other: Change) -> None:
        self.count += other.count
        for mine, theirs in zip(self.values, other.values, strict=True):
            mine.update(theirs)


class Delta:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._finest: dict[RowKey, Change] = {}
        self.bytes = 0  # roughly the most that its keys and entries hold

    def __len__(self) -> int:
        """At least this many rows may change."""
        return len(self._finest)

    def add(self, partials: Iterable[Partial], sign: int = 1) -> None:
        groupings = self.layout.definition.groupings
        for key, types, count, values in partials:
            change = self._finest.get(key)
            if change is None:
                grouping = None if key.is_uncounted else groupings[key.grouping]
                change = self._finest[key] = Change(grouping, types)
                self.bytes += len(key.fields) + len(key.key) + len(key.time)
            change.count += sign * count
            for total, added in zip(change.values, values, strict=True):
                if type(total) is Sum:
                    total.add_values(added, sign)
                    continue
                self.bytes += sum(map(len, added)) + _ENTRY_OVERHEAD * len(added)
                if sign > 0:
                    total.update(added)
                else:
                    total.subtract(added)

    def changes(self) -> Iterator[tuple[RowKey, Change]]:
        """Those that are not zero, at every grain."""
        groupings, coarser = self.layout.definition.groupings, self.layout.grains[1:]
        totals: dict[RowKey, Change] = {}
        for key, change in self._finest.items():
            if not change:
                continue
            yield key, change
            for grain in coarser if key.slot > UNBUCKETED_SLOT else ():
                wider = RowKey(key.grouping, grain.slot(grain.floor(start_of(key.slot))), *key[2:])
                total = totals.get(wider)
                if total is None:
                    grouping = None if key.is_uncounted else groupings[key.grouping]
                    total = totals[wider] = Change(grouping)
                total.merge(change)
        yield from ((key, total) for key, total in totals.items() if total)


def partials_of(layout: Layout, place: int, groups: Iterable[Counted]) -> list[Partial]:
    """From the results of `counting`. Raises ValueTooLarge."""
    accumulators = layout.definition.groupings[place].accumulators
    fields = [(f"v{n}", it.operator in ("$sum", "$avg")) for n, it in enumerate(accumulators)]
    partials = []
    for group in groups:
        found = dict(group.items())
        values = [found[name] if is_summed else _entries(found[name]) for name, is_summed in fields]
        partials.append(Partial(*_locate(layout, place, found["_id"]), found["n"], values))
    return partials


def uncounted_of(layout: Layout, place: int, groups: Iterable[Counted]) -> list[Partial]:
    """From the results of `placing`. Raises ValueTooLarge."""
    located = ((_locate(layout, place, it["_id"])[0], it["n"]) for it in groups)
    return [Partial(key._replace(is_uncounted=True), (), count, []) for key, count in located]


def _locate(layout: Layout, place: int, identity: Counted) -> tuple[RowKey, tuple[Any, ...]]:
    found = dict(identity.items())
    fields = _checked(found["fields"].raw) if "fields" in found else EMPTY
    time, slot, kept = found.get("time"), UNDATED_SLOT, b""
    if type(time) is RawBSONDocument:
        kept = _checked(time["value"].raw)
        slot = UNBUCKETED_SLOT if time["type"] in ("array", "date") else UNDATED_SLOT
    elif time is not None:
        finest = layout.grains[0]
        slot = finest.slot(EARLIEST + int(time) * finest.milliseconds)
    types = (*found.get("types", ()), *found.get("key_types", ()))
    return RowKey(place, slot, fields, _checked(found["key"].raw), kept), types


def _entries(pushed: list[RawBSONDocument]) -> list[Entry]:
    entries = [bytes(it.raw) for it in pushed]
    if max(map(len, entries)) > 5 * MAX_VALUE_DEPTH:
        for entry in entries:
            _checked(entry)
    return entries


def _checked(raw: bytes | memoryview) -> bytes:
    document = bytes(raw)
    if len(document) > MAX_VALUE_BYTES:
        raise ValueTooLarge
    if len(document) > 5 * MAX_VALUE_DEPTH:  # a level takes more than five bytes
        level: list[Any] = [RawBSONDocument(document, RAW)]
        for _ in range(MAX_VALUE_DEPTH):
            inner = (it.values() if isinstance(it, RawBSONDocument) else it for it in level)
            level = [it for each in inner for it in each if isinstance(it, RawBSONDocument | list)]
            if not level:
                return document
        raise ValueTooLarge
    return document
