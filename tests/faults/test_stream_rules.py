"""Rules about MongoDB's streams and snapshots. Breaking one gives wrong counts or stalls."""

import time

import pytest
from bson import Timestamp
from pymongo import MongoClient, WriteConcern

from tests.support import servers, tools
from tests.support.tools import Tap
from tests.support.world import SCREENING, eventually, fail_point, vote
from truetally.core.errors import StatisticsUnavailable
from truetally.core.times import from_timestamp, parse_time
from truetally.mongo.cursor import Cursor
from truetally.mongo.driver import run_sync
from truetally.mongo.watches import Watch
from truetally.projector import Projector
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
from truetally.store.tenants import invalidate, transition

VOTE = {"$push": {"screenings": vote("m1", "include")}}


@pytest.fixture(scope="module")
def server_uri():
    with servers.single_member() as deployment:
        yield deployment.uri


@pytest.fixture(scope="module")
def client(server_uri):
    with MongoClient(server_uri) as client:
        yield client


def drain(world, after, limit):
    """The position and the number of events after each poll."""
    topology = run_sync(world.store.topology())
    cursor, polls = Cursor(world.database, topology, [Watch("studies")], after), []
    run_sync(cursor.open())
    while not cursor.is_drained:
        events = run_sync(cursor.poll(limit=limit))
        polls.append((cursor.through, len(events)))
    run_sync(cursor.close())
    return polls


def test_a_position_is_a_whole_past_cluster_time_and_never_a_token_inside_one(world):
    world.add_project(studies=20)
    start = run_sync(world.store.now())
    committed = from_timestamp(
        tools.in_transaction(world, lambda it: world.studies.update_many({}, VOTE, session=it))
    )
    polls = drain(world, start, limit=3)
    assert len(polls) > 6
    assert [count for through, count in polls if count or through >= committed] == [20]
    assert sum(count for _, count in drain(world, committed, limit=3)) == 0

    future = Timestamp(int(time.time()) + 3600, 1)
    moved = {"$set": {f"times.{world.store.prefix}": future}}
    world.store.projector.update_one({"_id": "position"}, moved)
    world.raw_vote("p1-0", "m2")
    assert world.check(reader=world.new_reader()).read_source == "AuthoritativeFallback"
    with world.projector():
        eventually(lambda: tools.cause(world) == "foreign-position")
        world.await_stored()


def test_an_audit_compares_the_newest_rows_with_the_source_at_their_position(world):
    world.add_project(studies=3)
    with world.projector(), tools.voting(world):
        for _ in range(3):
            tools.assert_in_parity(world)


def test_a_reconcile_that_was_overtaken_under_the_same_lease_applies_nothing(world):
    world.add_project(studies=3)
    store, tap = world.store, Tap(world)

    def overtake():
        run_sync(invalidate(store, None, {"_id": "p1"}, "test"))
        world.raw_vote("p1-0")
        world.await_fold()
        store.tenants.update_one({"_id": "p1"}, transition("claim", CATALOGUE.definitions))

    run_sync(invalidate(store, None, {"_id": "p1"}, "test"))
    overtaken = tap.before("aggregate", world.studies, overtake)
    with Projector(*tap.parts).running():
        assert overtaken.wait(60)
        assert world.await_stored()[SCREENING]["started"] == 1


def test_a_move_to_or_from_a_project_that_is_enabled_later_counts_once(world):
    world.add_project("p1", studies=3)
    world.add_project("p2", studies=3, enable=False)
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"project_id": "p2"}})
    world.admin.enable("p2")
    world.studies.update_many({"_id": {"$in": ["p2-0", "p2-1"]}}, {"$set": {"project_id": "p1"}})

    def totals():
        reader = world.new_reader()
        return [world.stored(it, reader=reader)[SCREENING]["total"] for it in ("p1", "p2")]

    assert totals() == [4, 2]
    with world.projector():
        world.await_fold()
    assert totals() == [4, 2]


def test_a_skip_settles_the_entries_it_passes_over_and_no_later_one(world):
    world.add_project(studies=3)
    world.hook.update("p1-0", VOTE, operation="before")
    tap = Tap(world)
    pending = []

    def note_pending():
        pending.extend(world.store.ledger.distinct("_id", {"pending": "p1"}))

    tap.before(
        "aggregate", world.store.ledger, lambda: world.hook.update("p1-1", VOTE, operation="after")
    )
    settled = tap.before("update", world.store.revisions, note_pending)
    world.store.projector.update_one({"_id": "position"}, {"$unset": {"times": ""}})
    with Projector(*tap.parts).running():
        assert settled.wait(60)
    assert pending == ["after"]
    with world.projector():
        bundle = world.await_stored(reader=world.new_reader(writers="declared"))
    assert bundle[SCREENING]["started"] == 2


def test_a_reader_adds_only_the_events_between_the_position_and_its_snapshot(world):
    world.add_project(studies=30)
    world.add_project("p2")
    tap = Tap(world)
    reader = world.exits.enter_context(Reader(*tap.parts))
    world.stored(reader=reader)
    world.raw_vote("p1-0")
    with world.projector():
        world.await_fold()

    def let_another_request_read_further():
        world.raw_vote("p1-1")
        # The cursor is shared. A request for p1 would wait for the rows that are being read.
        world.stored("p2", reader=reader)

    world.projects.update_one({"_id": "p1"}, {"$set": {"name": "Rows are read again"}})
    overtaken = tap.before("aggregate", world.store.rows, let_another_request_read_further)
    assert world.stored(reader=reader)[SCREENING]["started"] == 1
    assert overtaken.is_set()

    forgetful = world.new_reader(max_buffer_bytes=2_000)
    for number in range(2, 12):
        world.hook.update(f"p1-{number}", VOTE)
        world.check(reader=forgetful)
    world.projects.update_one({"_id": "p1"}, {"$set": {"name": "And again"}})
    assert world.check(reader=forgetful).fallback_reason == "StreamBehind"


def test_an_answer_is_reused_only_after_a_new_proof_that_nothing_it_needs_has_changed(world):
    world.add_project(studies=3)
    tap = Tap(world)
    reader = world.exits.enter_context(Reader(*tap.parts))

    def read(caller=SYSTEM):
        return reader.query("p1", [SCREENING], caller=caller)

    read("u2")
    tap.commands.clear()
    read("u2")
    assert {name for name, _ in tap.commands} <= {"hello", "getMore"} and tap.commands

    world.raw_vote("p1-0")
    assert read()[SCREENING]["started"] == 1
    world.projects.update_one({"_id": "p1"}, {"$set": {"screening.min_votes": 1}})
    assert read("u2")[SCREENING]["included"] == 1
    world.projects.update_one({"_id": "p1"}, {"$pull": {"members": {"id": "m2"}}})
    with pytest.raises(StatisticsUnavailable):
        read("u2")
    run_sync(invalidate(world.store, None, {"_id": "p1"}, "test"))
    assert read().fallback_reason == "Stale"
    world.admin.rebuild("p1")
    assert read().fallback_reason is None
    world.admin.set_switch("serve", False)
    assert read().fallback_reason == "ServeSwitchOff"


def test_a_successor_ends_the_transaction_that_the_leader_was_killed_in(make_world, client):
    world = make_world(lease_seconds=2)
    world.add_project(studies=3)
    # The server would otherwise end it by itself before this test gave up.
    with tools.server_parameter(client, "transactionLifetimeLimitSeconds", 120):
        process = tools.await_leader(world, world.spawn("run"))
        world.await_fold()
        rows = world.store.rows
        with tools.failing(world, tools.PROCESS, ["find"], on=rows, **tools.blocked(1)) as hit:
            world.raw_vote("p1-0")
            hit()
            process.kill()
            process.wait()
        abandoned = [{"$currentOp": {"idleSessions": True}}, {"$match": {"type": "idleSession"}}]
        assert eventually(lambda: client.admin.aggregate(abandoned).to_list())
        with world.projector():
            world.await_fold()
            tools.assert_in_parity(world)


def test_an_idle_projector_commits_on_its_heartbeat_and_not_for_every_token(make_world):
    world = make_world(heartbeat_seconds=0.5)
    world.add_project(studies=1)
    tap, positions = Tap(world), set()
    with Projector(*tap.parts).running():
        world.await_fold()
        started, commits = time.monotonic(), tap.count("commitTransaction")
        with tools.meanwhile(lambda n: world.database.unwatched.insert_one({})):
            eventually(lambda: positions.add(world.position()) or len(positions) > 3)
        heartbeats = (time.monotonic() - started) / 0.5
        assert len(positions) - 1 <= heartbeats + 1
        assert tap.count("commitTransaction") - commits <= heartbeats + 4


def test_readers_and_projector_notice_a_collection_renamed_over_the_source(world):
    world.add_project(studies=3)
    world.stored()
    world.database.create_collection("other")
    world.database.other.insert_one({"_id": "new", "project_id": "p1", "search_id": "x1"})
    world.database.other.rename("studies", dropTarget=True)
    for reader in (world.reader, world.new_reader()):
        bundle = world.check(reader=reader)
        assert (bundle.fallback_reason, bundle[SCREENING]["total"]) == ("SourceChanged", 1)
    with world.projector():
        assert world.await_stored()[SCREENING]["total"] == 1


def test_huge_and_empty_documents_are_folded(world):
    world.add_project("p1", studies=3)
    world.add_project("p2", studies=1)
    eras = tools.eras(world)
    world.raw_vote("p1-0", decision="x" * 9_000_000)
    world.raw_vote("p1-0")
    world.studies.insert_one({"_id": "bare"})
    world.studies.delete_one({"_id": "bare"})
    with world.projector():
        world.await_fold()
    assert world.await_stored(selections=[SCREENING])[SCREENING]["started"] == 1
    assert tools.eras(world) == eras


def test_a_snapshot_is_never_ahead_of_the_stream_and_every_event_of_a_study_counts(world, client):
    world.add_project(studies=3)

    def change_one_study_thrice(session):
        for member in ("m1", "m2", "m3"):
            world.raw_vote("p1-0", member, session=session)

    tools.in_transaction(world, change_one_study_thrice)
    world.stored()
    # A transaction's snapshot would hold this write, which no stream has yet.
    with fail_point(client, "disableSnapshotting", "alwaysOn"), client.start_session() as session:
        unconfirmed = world.studies.with_options(write_concern=WriteConcern(w=1))
        unconfirmed.update_one({"_id": "p1-1"}, VOTE, session=session)
        for live in (False, True):
            bundle = world.check(reader=world.new_reader(), live=live)
            assert parse_time(bundle.as_of) < from_timestamp(session.operation_time)
            assert bundle.fallback_reason == ("LiveRequested" if live else None)
    with world.projector():
        world.await_fold()
    profiles = world.stored(reader=world.new_reader())[SCREENING]["profiles"]
    assert [it["includes"] for it in profiles] == [0, 1, 3]


def test_a_field_that_an_update_moves_inside_an_array_counts_with_its_new_value(world):
    world.add_project(studies=1)
    # The long note makes the server log a diff, and not a replacement.
    first = {"note": "x" * 200, "decision": "exclude", "member_id": "m1"}
    second = {"note": "x" * 200, "member_id": "m1", "stage_id": "s1", "decision": "include"}
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"screenings": [first]}})
    world.stored()
    world.studies.update_one({"_id": "p1-0"}, [{"$set": {"screenings": [second]}}])
    assert world.stored()[SCREENING]["profiles"] == [{"includes": 1, "excludes": 0, "studies": 1}]
    reports = world.admin.audit("p1")["families"].values()
    assert {report["result"] for report in reports} == {"InParity"}
