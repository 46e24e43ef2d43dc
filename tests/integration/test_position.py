import json
import threading
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from tests.support.world import SCREENING, eventually, vote
from truetally.core.times import SECOND, from_timestamp, parse_time
from truetally.projector import reconcile
from truetally.projector.administration import repositioning
from truetally.projector.tailer import Tailer


def controls(world):
    return list(world.store.control.find())


def hooked_vote(world, study):
    world.hook.update(study, {"$set": {"screenings": [vote("m1", "include")]}})


@contextmanager
def checked_writes(world, hooked):
    """Writes, and checks a read after each write, for as long as the block runs."""
    stop, failures, rounds = threading.Event(), [], count()

    def work():
        try:
            while not stop.is_set():
                study = {"_id": f"new-{next(rounds)}", "project_id": "p1", "search_id": "x1"}
                study["screenings"] = [vote("m2", "exclude")]
                world.hook.insert(study) if hooked else world.studies.insert_one(study)
                world.check(selections=[SCREENING])
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if failures:
        raise failures[0]
    assert next(rounds) > 1


def place(world, shown):
    """Only on shards may a position have a time alone."""
    assert shown["token"] or world.database.client.is_mongos
    return shown["token"] or shown["time"]


def test_show_and_verify_report_the_stored_position(world):
    assert world.cli_json("token", "show")["time"] is None
    assert world.cli_json("token", "verify", exit_code=1)["cause"] == "no-position"
    world.add_project(studies=2)
    shown, stored = world.cli_json("token", "show"), world.position()
    assert shown["time"] == f"{stored.time:010d}.{stored.inc:010d}"
    assert shown["age_seconds"] >= 0
    assert place(world, shown) in world.cli("token", "show").stdout
    assert world.cli_json("token", "verify")["resumable"]


def test_verify_notices_a_replaced_collection_and_reset_mends_it(world):
    world.add_project(studies=3)
    world.database.other.insert_one({"_id": "only", "project_id": "p1", "search_id": "x1"})
    world.database.other.rename("studies", dropTarget=True)
    assert world.cli_json("token", "verify", exit_code=1)["cause"] == "source-changed"
    world.cli_json("token", "reset", "--yes")
    assert world.cli_json("token", "verify")["resumable"]
    world.await_stored()


@pytest.mark.parametrize("writers", ["any", "declared"])
@pytest.mark.parametrize("daemon", [True, False], ids=["daemon", "no-daemon"])
def test_no_move_yields_a_wrong_count_under_writes(make_world, writers, daemon):
    world = make_world(writers=writers)
    world.add_project(studies=3)
    early = world.cli_json("token", "show")
    with world.projector() if daemon else nullcontext():
        with checked_writes(world, hooked=writers == "declared"):
            hooked_vote(world, "p1-0")
            for target in (world.now(), place(world, early), None):
                move = ("set", target) if target else ("reset",)
                assert world.cli_json("token", *move, "--yes")["lifecycles"]["Fresh"] == 1
        families = world.cli_json("audit", "p1")["families"]
    assert {family["result"] for family in families.values()} == {"InParity"}
    world.stored()


def test_a_jump_past_pending_entries_does_not_count_them_twice(make_world):
    world = make_world(writers="declared")
    world.add_project(studies=2)
    hooked_vote(world, "p1-0")
    hooked_vote(world, "p1-1")
    world.cli_json("token", "set", world.now(), "--yes")
    assert world.cli_json("status")["pending_entries"] == 0
    world.stored()


def test_a_move_back_serves_nothing_until_it_is_past_the_entries_that_it_settled(
    make_world, monkeypatch
):
    def only_when_wanted(tailer, *_):
        return tailer._term.position < tailer._term.wanted

    world = make_world(writers="declared")
    world.add_project(studies=2)
    early = world.now()
    hooked_vote(world, "p1-0")
    monkeypatch.setattr(Tailer, "_is_due", only_when_wanted)
    monkeypatch.setattr(reconcile, "_RECENT", 60 * SECOND)
    # A checkpoint would fold to the present, and hide the gap.
    monkeypatch.setattr(reconcile, "request_checkpoint", lambda *_: None)
    repositioning.move(world.store, parse_time(early))
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1


def test_a_dry_run_and_a_refused_question_change_nothing(world):
    world.add_project(studies=1)
    before, second = controls(world), datetime.now(UTC).replace(microsecond=0)
    plan = world.cli_json("token", "set", second.isoformat(), "--dry-run")
    assert plan["dry_run"] and plan["projects_to_recount"] == 1
    assert "Would move" in world.cli("token", "reset", "--dry-run").stdout
    for answer in ("n\n", ""):
        refused = world.cli("token", "reset", input=answer)
        assert refused.exit_code == 1 and "--yes" in refused.stderr
    assert controls(world) == before
    assert world.cli("token", "reset", input="y\n").exit_code == 0
    assert controls(world) != before


def test_future_times_and_bad_tokens_are_refused(world, client):
    world.add_project(studies=1)
    elsewhere = client[world.database.name + "_other"]
    with elsewhere.watch() as stream:
        elsewhere.things.insert_one({})
        foreign = eventually(stream.try_next)["_id"]["_data"]
    client.drop_database(elsewhere)
    with world.database.watch() as stream:
        stream.try_next()
        own = stream.resume_token["_data"]
    # A stream that is opened now has the time of the next write.
    world.raw_vote("p1-0")
    before = controls(world)
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    refusals = {
        tomorrow.isoformat(): "future",
        f"{int(tomorrow.timestamp())}.1": "future",
        "82F0000000" + own[10:]: "future",
        foreign: "another database",
        own[:18] + "FFFFFF": "damaged",
        "yesterday": "neither",
        '{"_data": 7}': "neither",
        "9999999999.1": "neither",
        "0001-01-01": "neither",
        "": "neither",
    }
    for target, why in refusals.items():
        error = world.cli_json("token", "set", target, "--yes", exit_code=1)
        assert error["error"] == "InvalidCommand" and why in error["message"], target
    assert controls(world) == before


def test_the_token_of_an_event_in_this_database_is_taken(world):
    world.add_project(studies=1)
    with world.studies.watch() as stream:
        world.raw_vote("p1-0")
        event = eventually(stream.try_next)
    moved = world.cli_json("token", "set", json.dumps(event["_id"]), "--yes")
    assert parse_time(moved["to"]["time"]) == from_timestamp(event["clusterTime"])
    world.stored()
