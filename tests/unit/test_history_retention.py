import random
from datetime import UTC, datetime, timedelta

import pytest

from truetally.store.history_retention import Mark, next_review, retained

START = datetime(2027, 1, 1, 0, 1, tzinfo=UTC)
DAY = timedelta(days=1)
DAYS = 5 * 365 + 200


def simulate(marks_of_day, cap=256):
    """Compacts every day, as the projector does. Returns all ever taken, the kept, and the end."""
    taken, kept = [], []
    for number in range(DAYS):
        new = marks_of_day(START + number * DAY)
        now = START + number * DAY + timedelta(hours=23)
        taken += new
        kept = retained(kept + new, now, cap)
        assert len(kept) <= cap
        assert kept[-1:] == taken[-1:]
    return taken, kept, now


def daily(at):
    return Mark(at.isoformat(), at, True)


def requested(at):
    return Mark(at.isoformat(), at, False)


def test_five_years_of_dailies_thin_to_days_then_sundays_then_month_ends():
    taken, kept, now = simulate(lambda at: [daily(at)])

    def is_due(at):
        age = (now - at).days
        is_month_end = (at + DAY).day == 1
        return age < 90 or (age < 365 and at.weekday() == 6) or (age < 1827 and is_month_end)

    assert kept == [mark for mark in taken if is_due(mark.observed_at)]
    assert 170 < len(kept) < 200


def test_at_the_cap_requests_go_before_any_scheduled_checkpoint():
    def busy(at):
        return [daily(at), *(requested(at + timedelta(hours=hour)) for hour in (1, 2, 3))]

    taken, kept, now = simulate(busy)
    assert len(kept) == 256
    assert {it for it in taken if it.is_daily and now - it.observed_at < 90 * DAY} <= set(kept)
    assert len({(it.observed_at.year, it.observed_at.month) for it in kept}) == 61
    assert set(taken[-40:]) <= set(kept)


def test_a_seldom_changed_project_keeps_the_last_of_each_month():
    rng = random.Random(5)
    taken, kept, now = simulate(lambda at: [requested(at)] if rng.random() < 0.05 else [])
    last = {(it.observed_at.year, it.observed_at.month): it for it in taken}
    assert {it for it in last.values() if now - it.observed_at < 1825 * DAY} <= set(kept)
    assert {it for it in kept if now - it.observed_at > 365 * DAY} <= set(last.values())


def test_an_idle_project_keeps_its_newest_for_ever():
    marks = [daily(START), daily(START + DAY)]
    assert retained(marks, START + 4000 * DAY, 256) == marks[1:]


def test_a_damaged_checkpoint_does_not_displace_a_readable_month_end():
    good, newest = daily(START), daily(START + 400 * DAY)
    damaged = Mark("damaged", START + DAY, True, is_readable=False)
    assert retained([good, damaged, newest], newest.observed_at, 256) == [good, newest]


@pytest.mark.parametrize("age", [100, 200, 400, 1000])
def test_nothing_expires_before_the_next_review(age):
    now = START + age * DAY
    kept = retained([daily(START + n * DAY) for n in range(0, 100, 3)], now, 256)
    review = next_review(kept, now)
    assert review > now
    assert retained(kept, review - timedelta(seconds=1), 256) == kept
