"""A platform's own numbers, compared with ours."""

import pytest

from tests.support import tools
from tests.support.world import SCREENING
from truetally.core import errors
from truetally.reader import SYSTEM

SEARCHES, STAGE = "search-population@project", "stage-annotation@stage:s1"


def counted(result):
    name = "legacy_comparisons_total"
    return tools.metric(name, family="project-screening", result=result)


def evidence(world):
    return list(world.store.own("mismatches").find())


def test_equal_numbers_are_in_parity_whatever_their_type_and_order(world):
    world.add_project(studies=3)
    world.raw_vote("p1-0")
    profiles = world.stored()[SCREENING]["profiles"][::-1]
    numbers = {SCREENING: {"total": 3.0, "profiles": profiles}, STAGE: {"unexcluded": {"total": 3}}}
    before = counted("InParity")
    found = world.reader.compare("p1", numbers, caller="u1")
    assert (found.result, found.compared, found.differences) == ("InParity", 3, [])
    assert (counted("InParity"), evidence(world)) == (before + 1, [])


def test_differences_are_returned_counted_and_kept(world):
    world.add_project(studies=3)
    world.raw_vote("p1-0")
    numbers = {SCREENING: {"total": 4, "started": True, "$no.such\0": 0}, SEARCHES: {"studies": 3}}
    before = counted("Mismatch")
    found = world.reader.compare("p1", numbers, caller=SYSTEM)
    differences = [("total", 4, 3), ("started", True, 1), ("$no.such\0", 0, None)]
    assert (found.result, [it[2:] for it in found.differences]) == ("Mismatch", differences)
    [kept] = evidence(world)
    assert (kept["against"], kept["family"], kept["as_of"]) == (
        "legacy",
        "project-screening",
        found.as_of,
    )
    assert [(it["field"], it["legacy"], it["ours"]) for it in kept["mismatches"]] == differences
    assert counted("Mismatch") == before + 1


@pytest.mark.parametrize("serve", [True, False])
def test_a_write_while_the_platform_calculates_makes_it_inconclusive(world, serve):
    world.add_project(studies=3)
    world.admin.set_switch("serve", serve)
    since = world.check().as_of
    numbers = {SCREENING: {"started": 0}}
    world.raw_vote("p1-0")
    assert world.reader.compare("p1", numbers, caller=SYSTEM, since=since).result == "Inconclusive"
    assert evidence(world) == []
    since = world.check().as_of
    assert world.reader.compare("p1", numbers, caller=SYSTEM, since=since).result == "Mismatch"


def test_only_an_admin_may_compare_and_only_some_numbers(world):
    world.add_project()
    with pytest.raises(errors.StatisticsUnavailable):
        world.reader.compare("p1", {SCREENING: {"total": 0}}, caller="u2")
    deep = {"n": 1}
    for _ in range(20):
        deep = {"n": deep}
    for numbers in (
        {},
        [],
        {SCREENING: {}},
        {SCREENING: 3},
        {"total": {"n": 1}},
        {SCREENING: deep},
    ):
        with pytest.raises(errors.InvalidSelection):
            world.reader.compare("p1", numbers, caller=SYSTEM)
    with pytest.raises(errors.InvalidSelection, match="`since`"):
        world.reader.compare("p1", {SCREENING: {"total": 0}}, caller=SYSTEM, since="yesterday")
