import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pymongo import AsyncMongoClient, MongoClient, monitoring

from tests.support.tools import Tap
from tests.support.world import SCREENING
from truetally.core import errors
from truetally.reader import SYSTEM, AsyncReader, Reader
from truetally.review import CATALOGUE


def reads_studies(command):
    """On shards, a find with no filter only takes the time."""
    return command.get("aggregate") == "studies" or (
        command.get("find") == "studies" and "filter" in command
    )


class Commands(monitoring.CommandListener):
    def __init__(self):
        self.sent = []

    def started(self, event):
        self.sent.append(event.command)

    def succeeded(self, event):
        """Only what is sent matters."""

    failed = succeeded

    @property
    def names(self):
        return [next(iter(command)) for command in self.sent]

    @property
    def recounts(self):
        return [it for it in self.counts if "$group" in it.get("pipeline", [{}])[-1]]

    @property
    def counts(self):
        return [it for it in self.sent if reads_studies(it)]


@pytest.fixture
def make_world(make_world):
    def make(**settings):
        world = make_world(**settings)
        world.add_project(studies=4)
        return world

    return make


@pytest.fixture
def watched(world):
    commands = Commands()
    with (
        MongoClient(world.uri, event_listeners=[commands]) as client,
        Reader(client.get_default_database(), CATALOGUE, world.config) as reader,
    ):
        yield reader, commands


def test_a_bundle_has_the_documented_fields(world):
    world.raw_vote("p1-0")
    bundle = world.stored(selections=[SCREENING]).to_dict()
    assert list(bundle) == [
        *("read_source", "fallback_reason", "as_of", "source_revision", "projection_revision"),
        *("mode_epoch", "checkpoint_id", "catalogue_version", "configuration_digest"),
        *("content_digest", "observed_at", "format_version", "trigger", "blocks"),
    ]
    [block] = bundle["blocks"]
    assert (block["metric"], block["scope"], block["lifecycle"]) == (
        "project-screening",
        "project",
        "Fresh",
    )
    assert bundle["content_digest"] == world.check(selections=[SCREENING], live=True).content_digest


def test_duplicates_are_dropped_and_order_is_kept(world):
    asked = [
        "search-population@project",
        SCREENING,
        {"metric": "search-population", "scope": "project"},
    ]
    assert [it.metric for it in world.stored(selections=asked)] == [
        "search-population",
        "project-screening",
    ]


def test_changing_a_bundle_does_not_change_the_next(world):
    world.stored()[SCREENING]["total"] = 99
    assert world.stored()[SCREENING]["total"] == 4


def test_revisions_move_with_changes_and_folds_and_not_with_time(make_world):
    world = make_world(heartbeat_seconds=0.05)

    def revisions(reader):
        bundle = world.stored(reader=reader)
        return bundle.source_revision, bundle.projection_revision

    start = revisions(world.reader)
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"title": "Counts nothing"}})
    assert revisions(world.reader) == start
    world.raw_vote("p1-0")
    written = revisions(world.reader)
    assert written[0] > start[0] and written[1] == start[1]
    with world.projector():
        world.await_fold()
        folded = revisions(world.reader)
        assert folded[0] == written[0] and folded[1] > written[1]
        world.await_fold()
        assert revisions(world.reader) == revisions(world.new_reader()) == folded


def test_a_warm_reader_reads_no_rows_again_and_never_writes(world, watched):
    reader, commands = watched
    world.stored(reader=reader)
    world.check(reader=reader, live=True)
    assert not {"insert", "update", "delete", "findAndModify"} & set(commands.names)
    commands.sent.clear()
    world.raw_vote("p1-0")
    assert world.stored(reader=reader)[SCREENING]["started"] == 1
    assert "getMore" in commands.names
    assert not [it for it in commands.sent if it.get("aggregate") == world.store.rows.name]


@pytest.mark.parametrize(
    ("selections", "error"),
    [
        (["nothing@project"], errors.InvalidSelection),
        (["project-screening@stage:s1"], errors.InvalidSelection),
        (["project-screening@project:p1"], errors.InvalidSelection),
        (["stage-annotation@stage"], errors.InvalidSelection),
        (["project-screening"], errors.InvalidSelection),
        ([{"metric": "project-screening", "scope": {"$ne": ""}}], errors.InvalidSelection),
        ([SCREENING] * 101, errors.StatisticsSelectionCapacityExceeded),
        (["stage-annotation@stage:" + "x" * 65536], errors.StatisticsSelectionCapacityExceeded),
    ],
)
def test_bad_selections_are_refused_before_any_database_call(uri, selections, error):
    commands = Commands()
    with MongoClient(uri, event_listeners=[commands]) as client:
        with pytest.raises(error):
            Reader(client.get_default_database(), CATALOGUE).query("p1", selections, caller=SYSTEM)
        assert commands.sent == []


def test_an_oversized_response_is_refused_and_not_truncated(world):
    with pytest.raises(errors.StatisticsResponseCapacityExceeded):
        world.new_reader(max_response_bytes=100).query("p1", caller=SYSTEM)


@pytest.mark.parametrize("live", [False, True])
def test_unknown_deleted_foreign_and_forbidden_look_alike(world, live):
    world.add_project("gone")
    world.projects.update_one({"_id": "gone"}, {"$currentDate": {"deleted_at": True}})
    world.projects.insert_one({"_id": "broken", "screening": {"min_votes": 0}})
    world.reader.query("p1", "reviewer-screening@membership:m3", caller="u1")
    refusals = set()
    for project, selection, caller in [
        ("nowhere", SCREENING, "u2"),
        ("gone", SCREENING, "u2"),
        ("broken", SCREENING, "u2"),
        ("p1", SCREENING, "stranger"),
        ("p1", "stage-annotation@stage:s9", "u2"),
        ("p1", "reviewer-screening@membership:m3", "u2"),
        ("p1", "reviewer-screening@membership:m9", "u1"),
        ({"$ne": None}, SCREENING, "u1"),
    ]:
        with pytest.raises(errors.StatisticsUnavailable) as refusal:
            world.reader.query(project, selection, caller=caller, live=live)
        refusals.add(str(refusal.value))
    assert len(refusals) == 1


def test_a_removed_member_is_refused_by_the_very_next_read(world):
    assert world.reader.query("p1", caller="u2").read_source == "Materialized"
    world.projects.update_one({"_id": "p1"}, {"$pull": {"members": {"id": "m2"}}})
    with pytest.raises(errors.StatisticsUnavailable):
        world.reader.query("p1", caller="u2")


def test_the_overview_holds_only_what_the_caller_may_see(world):
    world.projects.update_one({"_id": "p1"}, {"$set": {"visibility.screening": "admins"}})
    assert [it.metric for it in world.reader.query("p1", caller="u2")] == ["search-population"]
    assert len(world.reader.query("p1", caller="u1").blocks) == 6


def test_a_caller_must_be_named(world):
    with pytest.raises(errors.Unauthenticated):
        world.reader.query("p1", caller=None)


def test_an_unclassified_study_is_named_to_admins_only_and_heals_by_itself(world):
    world.raw_vote("p1-1", decision="maybe")
    for caller, examples in (
        ("u1", [{"id": "p1-1", "field": "screenings.decision"}]),
        ("u2", None),
    ):
        bundle = world.reader.query("p1", SCREENING, caller=caller)
        assert (bundle.fallback_reason, bundle.blocks[0].lifecycle) == (None, "Incompatible")
        assert (bundle[SCREENING]["total"], bundle[SCREENING]["unclassified"]["count"]) == (3, 1)
        assert bundle[SCREENING]["unclassified"].get("examples") == examples
    world.stored(selections=["search-population@project"])
    world.studies.update_one({"_id": "p1-1"}, {"$set": {"screenings.0.decision": "exclude"}})
    assert world.stored()[SCREENING]["started"] == 1


def test_a_setting_costs_no_rebuild(world, watched):
    reader, commands = watched
    world.raw_vote("p1-0", decision="exclude")
    pool = "derived-summary@stage:s1"
    assert world.stored(reader=reader)[pool]["pool"] == 4
    world.projects.update_one({"_id": "p1"}, {"$set": {"screening.min_votes": 1}})
    assert world.stored(reader=reader)[pool]["pool"] == 3
    world.raw_vote("p1-1", decision="exclude")
    assert world.stored(reader=reader)[pool]["pool"] == 2
    assert commands.recounts == []


def test_a_reader_whose_buffer_overflows_is_live_until_the_projector_catches_up(world):
    small = world.new_reader(max_buffer_bytes=2_000)
    world.stored(reader=small)
    for number in range(12):
        world.raw_vote("p1-0", member=f"m{number}")
        with pytest.raises(errors.StatisticsUnavailable):
            small.query("other", caller=SYSTEM)
    assert world.check(reader=small).fallback_reason == "StreamBehind"
    with world.projector():
        world.await_stored(reader=small)


def test_a_new_reader_that_a_fold_overtakes_still_answers_from_the_rows(world):
    tap = Tap(world)
    with world.projector(), Reader(*tap.parts) as reader:
        has_run = tap.before("aggregate", world.store.projector, world.await_fold)
        world.stored(reader=reader)
        assert has_run.is_set()


def test_threads_that_share_a_reader_each_see_their_own_writes(world):
    def work(number):
        for decision in ("include", "exclude") * 8:
            world.raw_vote(f"p1-{number}", f"m{number + 1}", decision)
            own = f"membership-screening@membership:m{number + 1}"
            assert world.reader.query("p1", own, caller=SYSTEM)[own][decision + "d"] == 1

    with world.projector(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.anyio
async def test_concurrent_async_reads_share_their_work_and_miss_nothing(world):
    commands = Commands()
    async with (
        AsyncMongoClient(world.uri, event_listeners=[commands]) as client,
        AsyncReader(client.get_default_database(), CATALOGUE) as reader,
    ):
        for number, live in enumerate([False, True]):
            world.raw_vote(f"p1-{number}")
            reads = (reader.query("p1", SCREENING, caller=SYSTEM, live=live) for _ in range(50))
            bundles = await asyncio.gather(*reads)
            assert {bundle[SCREENING]["started"] for bundle in bundles} == {number + 1}
    assert sum("$changeStream" in it.get("pipeline", [{}])[0] for it in commands.sent) == 1
    assert 1 <= len(commands.recounts) <= 10
    assert len(commands.counts) - len(commands.recounts) <= 6


@pytest.mark.parametrize(
    ("module", "absent"), [("reader", "truetally.projector"), ("hook", "fastapi")]
)
def test_a_part_loads_only_what_it_needs(module, absent):
    program = f"import sys, truetally.{module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
