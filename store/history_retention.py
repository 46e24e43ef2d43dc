"""Which checkpoints to keep. Pure: it knows nothing of the database or of the clock."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import datetime, timedelta
from enum import IntEnum
from typing import NamedTuple

DAYS_KEPT = timedelta(days=90)
WEEKS_KEPT = timedelta(days=365)
MONTHS_KEPT = timedelta(days=5 * 365 + 2)


class Mark(NamedTuple):
    id: str
    # In UTC.
    observed_at: datetime
    is_daily: bool
    is_readable: bool = True


class _Rank(IntEnum):
    """At the cap, the lowest go first."""

    UNSCHEDULED = 0
    DAY = 1
    WEEK = 2
    MONTH = 3
    NEWEST = 4


def retained(marks: Iterable[Mark], now: datetime, cap: int) -> list[Mark]:
    """Oldest first. The newest is always kept, since it still describes an idle tenant."""
    ordered = sorted(marks, key=lambda mark: mark.observed_at)
    readable = [mark for mark in ordered if mark.is_readable]
    # A day's own daily stands for it. Where it has none, its last checkpoint does.
    by_preference = sorted(readable, key=lambda mark: mark.is_daily)
    tiers = [
        (_Rank.UNSCHEDULED, DAYS_KEPT, ordered),
        (_Rank.DAY, DAYS_KEPT, _last_of_each(by_preference, lambda at: at.date())),
        (_Rank.WEEK, WEEKS_KEPT, _last_of_each(readable, lambda at: at.isocalendar()[:2])),
        (_Rank.MONTH, MONTHS_KEPT, _last_of_each(readable, lambda at: (at.year, at.month))),
        (_Rank.NEWEST, timedelta.max, readable[-1:]),
    ]
    ranks = {
        mark: rank
        for rank, span, members in tiers
        for mark in members
        if now - mark.observed_at < span
    }
    kept = set(sorted(ranks, key=lambda mark: (ranks[mark], mark.observed_at))[-cap:])
    return [mark for mark in ordered if mark in kept]


def next_review(kept: Iterable[Mark], now: datetime) -> datetime | None:
    """Before then, the passing of time alone cannot drop one of them."""
    spans = (DAYS_KEPT, WEEKS_KEPT, MONTHS_KEPT)
    ends = (mark.observed_at + span for mark in kept for span in spans)
    return min((end for end in ends if end > now), default=None)


def _last_of_each(marks: Sequence[Mark], period: Callable[[datetime], Hashable]) -> list[Mark]:
    return list({period(mark.observed_at): mark for mark in marks}.values())
