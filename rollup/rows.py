"""Applying a change to a stored row. The fold writes the result; a reader lays it over the rows."""

from collections.abc import Iterator, Mapping
from struct import pack
from typing import Any
from zlib import crc32

from bson import DatetimeMS, Int64
from bson.raw_bson import RawBSONDocument

from truetally.rollup import ranking
from truetally.rollup.deltas import EMPTY, UNPLACED, Change, RowKey
from truetally.rollup.expressions import nested
from truetally.rollup.extremes import EXTREMES, Entry, Extremes, Ordering
from truetally.rollup.layout import UNCOUNTED, Layout
from truetally.rollup.pipelines import RAW, Document
from truetally.rollup.sums import Sum
from truetally.rollup.times import UNBUCKETED_SLOT, start_of

# Members are the entries that must all be kept: those of sets, and values with no known order.
# When they outgrow the row they are spread, by hash, over pages of about a quarter of this weight.
PAGE_WEIGHT = 128 << 10
_MEMBER_OVERHEAD = 100

State = Mapping[str, Any]
Members = dict[Entry, int]


class RowsDamaged(Exception):
    """More was taken from a row than it held."""


class Row:
    """Call `apply`, fetch the pages that it names, and then take `documents`."""

    def __init__(self, layout: Layout, key: RowKey, state: State | None) -> None:
        self.layout, self.key = layout, key
        state = state or {}
        grouping = layout.definition.groupings[key.grouping]
        self._accumulators = () if key.is_uncounted else grouping.accumulators
        stored = state.get("values") or [None] * len(self._accumulators)
        self.count: int = state.get("count", 0)
        self.values: list[Sum | Extremes | None] = [
            _KEEPERS[it.operator](kept) for it, kept in zip(self._accumulators, stored, strict=True)
        ]
        self._pages: int = state.get("pages", 0)
        self._weight: int = state.get("weight", 0)
        self._members = _members_of(state)
        self._changed: Members = {}
        self._next_pages = self._pages
        self._types: tuple[Any, ...] = ()

    @property
    def is_exhausted(self) -> bool:
        return any(isinstance(it, Extremes) and it.is_exhausted for it in self.values)

    def apply(self, change: Change) -> list[bytes]:
        """Returns the ids of the pages that must be read."""
        self.count += change.count
        self._types = change.types
        for accumulator, kept, added in zip(
            self._accumulators, self.values, change.values, strict=True
        ):
            if isinstance(kept, Sum):
                kept.update(added)
            elif isinstance(kept, Extremes):
                self._changed |= kept.apply(added, Ordering(accumulator, self.layout.is_collated))
            else:
                self._changed |= {it: count for it, count in added.items() if count and it != EMPTY}
        if self.count < 0 or not all(it.is_possible for it in self.values if it is not None):
            raise RowsDamaged
        if not self._changed:
            return []
        at_most = self._weight + _weight({it: n for it, n in self._changed.items() if n > 0})
        if at_most > PAGE_WEIGHT * max(self._pages, 1):
            self._next_pages = 4 * at_most // PAGE_WEIGHT
        return [self.key.id(page) for page in self._pages_to_read() if page]

    def take_extremes(self, recounted: Row) -> None:
        for place, kept in enumerate(recounted.values):
            if isinstance(kept, Extremes):
                self.values[place] = kept

    def forget_members(self) -> None:
        self._changed = {}

    def documents(self, pages: Mapping[bytes, State]) -> Iterator[tuple[bytes, Document | None]]:
        """The row and its changed pages by id. None means that one is to be deleted."""
        for page, members in self._changed_pages(pages).items() if self._changed else ():
            if page == 0:
                self._members = members
            elif members:
                yield self._document(page, [], _stored(members))
            else:
                yield self.key.id(page), None
        if self.count:
            yield self._head()
        elif self._weight or any(isinstance(it, Sum) and it for it in self.values):
            raise RowsDamaged
        else:
            yield self.key.id(), None

    def _pages_to_read(self) -> set[int]:
        if self._next_pages != self._pages:
            return set(range(self._pages + 1))
        return {_page_of(entry, self._pages) for entry in self._changed}

    def _changed_pages(self, stored: Mapping[bytes, State]) -> dict[int, Members]:
        read, members = self._pages_to_read(), dict(self._members)
        for page in read - {0}:
            members |= _members_of(stored.get(self.key.id(page), {}))
        self._weight -= _weight(members)
        for entry, change in self._changed.items():
            count = members.pop(entry, 0) + change
            if count < 0:
                raise RowsDamaged
            if count:
                members[entry] = count
        self._weight += _weight(members)
        self._pages = self._next_pages
        pages: dict[int, Members] = {page: {} for page in read}
        for entry, count in members.items():
            pages.setdefault(_page_of(entry, self._pages), {})[entry] = count
        return pages

    def _head(self) -> tuple[bytes, Document]:
        entries: list[Any] = [
            {"uncounted": UNCOUNTED} if self.key.is_uncounted else {"n": self.count}
        ]
        best = []
        for place, (accumulator, kept) in enumerate(
            zip(self._accumulators, self.values, strict=True)
        ):
            if isinstance(kept, Extremes) and kept.kept:
                best.append(RawBSONDocument(next(iter(kept.kept)), RAW))
            elif isinstance(kept, Sum):
                numbers, integers = kept.stand_ins()
                entries += ({} for _ in range(len(numbers) - len(entries)))
                for entry, number in zip(entries, numbers, strict=False):
                    entry[f"v{place}"] = number
                entries[0][f"w{place}"] = integers if accumulator.operator == "$sum" else kept.count
        state = {
            "count": self.count,
            "values": [it.stored() if it is not None else None for it in self.values],
        }
        if self._weight or self._pages:
            state |= {"pages": self._pages, "weight": self._weight, **_stored(self._members)}
        row_id, document = self._document(0, entries + best, state)
        if self.layout.usual_types is not None:
            is_whole = not self._pages and not self.key.is_uncounted
            types = self._types if is_whole else None
            document["rank"] = ranking.rank(self.layout, types, self.count, self.values)
        return row_id, document

    def _document(self, page: int, entries: list[Any], state: Document) -> tuple[bytes, Document]:
        key, row_id = self.key, self.key.id(page)
        if key == UNPLACED:
            return row_id, {"_id": row_id, "state": state}
        document = {
            "_id": row_id,
            "grouping": key.grouping,
            "slot": Int64(key.slot),
            "of": _joined(key.fields, key.key),
            "entries": entries + [RawBSONDocument(it, RAW) for it in state.get("members", ())],
            "state": state,
        }
        if key.slot > UNBUCKETED_SLOT:
            start = DatetimeMS(start_of(key.slot))
            document["time"] = {"v": nested(self.layout.definition.times[0], start)}
        elif key.time:
            document["time"] = RawBSONDocument(key.time, RAW)
        return row_id, document


_KEEPERS: dict[str, Any] = {
    **dict.fromkeys(("$sum", "$avg"), Sum),
    **dict.fromkeys(EXTREMES, Extremes),
    "$addToSet": lambda _: None,
}


def _members_of(state: State) -> Members:
    return dict(zip(state.get("members", ()), state.get("counts", ()), strict=True))


def _stored(members: Members) -> Document:
    return {"members": list(members), "counts": list(members.values())}


def _weight(members: Members) -> int:
    return sum(map(len, members)) + _MEMBER_OVERHEAD * len(members)


def _page_of(entry: Entry, pages: int) -> int:
    """Page 0 is the row itself."""
    return 1 + crc32(entry) % pages if pages else 0


def _joined(first: bytes, second: bytes) -> RawBSONDocument:
    """One BSON document with the fields of both."""
    fields = first[4:-1] + second[4:]
    return RawBSONDocument(pack("<i", 4 + len(fields)) + fields, RAW)
