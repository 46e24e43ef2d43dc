import pytest

from tests.soak.plan import Plan
from tests.soak.reading import fault_in, source_at
from tests.soak.report import MIB, is_flat, lost_or_doubled
from tests.soak.run import soak
from tests.support.world import SCREENING
from truetally.core.times import parse_time, to_timestamp


@pytest.mark.parametrize(
    "plan",
    [
        Plan(reads=1_000, writes=500, faults=4, deployment="single", minutes=4),
        pytest.param(Plan(reads=10_000, writes=5_000, faults=27), marks=pytest.mark.slow),
        pytest.param(
            Plan(reads=3_000, writes=1_500, faults=27, deployment="sharded"), marks=pytest.mark.slow
        ),
    ],
    ids=["one member", "three members", "shards"],
)
def test_a_short_soak_finds_nothing(plan):
    report = soak(plan, print)
    assert report.failures == [], str(report)
    assert report.total("answers") >= plan.reads
    assert report.total("faults") >= plan.faults
    assert report.counts["accidents", "fork"] and report.counts["accidents", "interrupted write"]


def test_the_soak_reports_a_wrong_and_a_stale_answer(world):
    world.add_project(studies=1)

    def source_of(bundle):
        return source_at(world.store, world.database, "p1", to_timestamp(parse_time(bundle.as_of)))

    old = world.stored(selections=[SCREENING])
    world.raw_vote("p1-0")
    new = world.stored(selections=[SCREENING])
    assert fault_in(old, (SCREENING,), source_of(old), parse_time(old.as_of)) is None
    assert fault_in(old, (SCREENING,), source_of(old), parse_time(new.as_of)).startswith("STALE")
    assert fault_in(old, (SCREENING,), source_of(new), 0).startswith("WRONG")


def test_the_soak_reports_a_lost_and_a_doubled_write():
    expected = {("a", "w"): (2, 3), ("b", "w"): (1, 1), ("c", "w"): (1, 1)}
    found = lost_or_doubled(expected, [{"_id": "a", "w": 3}, {"_id": "c", "w": 2}])
    assert [it.split()[0] for it in found] == ["LOST", "DOUBLED"]


def test_memory_that_fills_and_stays_is_flat_and_a_steady_rise_is_not():
    assert is_flat([min(60 + 2 * step, 100) * MIB for step in range(90)])
    assert not is_flat([(60 + step / 2) * MIB for step in range(90)])
