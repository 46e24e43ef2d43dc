"""Covering a time filter with whole buckets and ragged edges. Times are UTC milliseconds.

A filter on a date can change its verdict only at the dates that it names. So a bucket with none
of them inside matches as a whole or not at all, and MongoDB can judge it by its first instant.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from bson import DatetimeMS

from truetally.rollup.conditions import is_date, tests_in
from truetally.rollup.pipelines import Document, children

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS
MAX_INSTANTS = 100

# Only dates in this range are bucketed. Rows keep any other value as it is, like a dimension.
EARLIEST = int(DatetimeMS(datetime(1000, 1, 1)))
LATEST = int(DatetimeMS(datetime(9000, 1, 1)))

# A row's slot is its grain and bucket as one number, so that one index serves all grains.
UNDATED_SLOT = 0  # it has no time, or a value that no range of dates can match
UNBUCKETED_SLOT = 1  # an array, or a date out of range

_EPOCH = datetime(1970, 1, 1)

Interval = tuple[int, int]  # from the first, up to but not including the second


class Grain(IntEnum):
    HOUR = 1
    DAY = 2
    MONTH = 3

    @property
    def milliseconds(self) -> int:
        """Its greatest length."""
        return (HOUR_MS, DAY_MS, 31 * DAY_MS)[self - 1]

    def floor(self, time: int) -> int:
        if self is Grain.MONTH:
            return _month_of(time // DAY_MS)
        return time - time % self.milliseconds

    def ceiling(self, time: int) -> int:
        start = self.floor(time)
        return start if start == time else self.floor(start + self.milliseconds)

    def slot(self, time: int) -> int:
        return (self << 50) + time - EARLIEST


def start_of(slot: int) -> int:
    return slot % (1 << 50) + EARLIEST


def end_of(slot: int) -> int:
    return Grain(slot >> 50).ceiling(start_of(slot) + 1)


class Cover(NamedTuple):
    slots: list[Interval]  # of the rows to read
    edges: list[Interval]  # of the times to read from the source


def cover(conditions: list[Document], path: str, grains: Sequence[Grain]) -> Cover:
    """`grains` run from fine to coarse."""
    bounds = _bounds(conditions, path)
    low, high = bounds or (EARLIEST, LATEST)
    found = Cover([(UNBUCKETED_SLOT if bounds else UNDATED_SLOT, UNBUCKETED_SLOT + 1)], [])
    if low < high:
        inside = sorted(it for it in instants(conditions, path) if low < it < high)
        for start, end in pairwise([low, *inside, high]):
            _fill(found, start, end, grains)
    return Cover(_merged(found.slots), _merged(found.edges))


def ragged_days(conditions: list[Document], path: str) -> list[int]:
    """The days that the filter cuts through."""
    inside = (it for it in instants(conditions, path) if EARLIEST < it < LATEST and it % DAY_MS)
    return sorted(set(map(Grain.DAY.floor, inside)))


def instants(conditions: list[Document], path: str) -> set[int]:
    """The times at which the verdict on `path` can differ from that a millisecond before."""
    found = set()
    for test in (test for condition in conditions for test in tests_in(condition)):
        for time in _dates_in(test.operand) if test.path == path else ():
            if test.operator not in ("$gt", "$lte"):
                found.add(time)
            if test.operator not in ("$gte", "$lt"):
                found.add(time + 1)
    return found


def is_bound(condition: Document, path: str) -> bool:
    """It says nothing but that `path` is before or after some dates."""
    operators = condition.get(path)
    return (
        isinstance(operators, dict)
        and bool(operators)
        and all(it in ("$gt", "$gte", "$lt", "$lte") for it in operators)
        and all(map(is_date, operators.values()))
    )


def _bounds(conditions: list[Document], path: str) -> Interval | None:
    lows: list[int] = []
    highs: list[int] = []
    for condition in conditions:
        for operator, date in condition[path].items() if is_bound(condition, path) else ():
            time = _milliseconds(date) + (operator in ("$gt", "$lte"))
            (lows if operator in ("$gt", "$gte") else highs).append(time)
    return (max([EARLIEST, *lows]), min([LATEST, *highs])) if lows or highs else None


def _fill(found: Cover, start: int, end: int, grains: Sequence[Grain]) -> None:
    if start == end:
        return
    if not grains:
        found.edges.append((start, end))
        return
    *finer, grain = grains
    first, last = grain.ceiling(start), grain.floor(end)
    if first < last:
        found.slots.append((grain.slot(first), grain.slot(last)))
        _fill(found, start, first, finer)
        _fill(found, last, end, finer)
    else:
        _fill(found, start, end, finer)


def _merged(intervals: list[Interval]) -> list[Interval]:
    merged: list[Interval] = []
    for start, end in sorted(intervals):
        if merged and merged[-1][1] == start:
            start = merged.pop()[0]
        merged.append((start, end))
    return merged


def _dates_in(value: Any) -> Iterator[int]:
    if is_date(value):
        yield _milliseconds(value)
    for child in children(value):
        yield from _dates_in(child)


def _milliseconds(date: datetime | DatetimeMS) -> int:
    return int(date if isinstance(date, DatetimeMS) else DatetimeMS(date))


@lru_cache(maxsize=4096)
def _month_of(day: int) -> int:
    return ((_EPOCH + timedelta(days=day)).replace(day=1) - _EPOCH).days * DAY_MS
