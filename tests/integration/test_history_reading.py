from datetime import UTC, datetime, timedelta

import orjson
import pytest

from tests.support.history import leading, manifests, take
from tests.support.world import SCREENING
from truetally.core.errors import (
    HistoryCheckpointUnavailable,
    InvalidSelection,
    StatisticsHistoryPageCapacityExceeded,
    StatisticsResponseCapacityExceeded,
    StatisticsUnavailable,
)
from truetally.projector.history import checkpoints
from truetally.reader import SYSTEM

OLD_QUESTION = "question-answers@project-question:q1"
NEW_QUESTION = "question-answers@project-question:q2"
PEER = "membership-screening@membership:m3"


def edit(world, **fields):
    world.projects.update_one({"_id": "p1"}, {"$set": fields})


def test_pages_run_newest_first_and_name_every_day_without_a_checkpoint_once(world):
    world.add_project(studies=4, enable=False)
    now = datetime.now(UTC)

    def ago(days):
        return now - timedelta(days=days)

    with leading(world) as leader:
        for number, days in enumerate((12, 11, 9, 4)):
            world.raw_vote(f"p1-{number}")
            checkpoints._take(leader, "p1", "daily", ago(days), None)
    first = world.reader.history("p1", SCREENING, caller="u2", limit=2)
    second = world.reader.history("p1", SCREENING, caller="u2", limit=2, cursor=first.next_cursor)
    assert [item[SCREENING]["started"] for item in first.items + second.items] == [4, 3, 2, 1]
    assert second.next_cursor is None
    assert first.gaps[0].first == ago(3).date()
    assert first.gaps[1:] == [(ago(8).date(), ago(5).date())]
    day = ago(10).date().isoformat()
    assert orjson.loads(second.to_json())["gaps"] == [{"from": day, "to": day}]


def test_deleted_scopes_stay_readable_and_later_ones_are_not_invented(enabled):
    world = enabled
    edit(world, questions=[{"id": "q2"}], searches=[{"id": "x1", "state": "deleted"}])
    take(world)
    search = "search-population@systematic-search:x1"
    new, old = world.reader.history("p1", [OLD_QUESTION, NEW_QUESTION, search], caller="u2").items
    assert [block.scope for block in new] == ["project-question:q2"]
    assert [block.scope for block in old] == ["project-question:q1", "systematic-search:x1"]
    assert old[search] == {"studies": 6}
    with pytest.raises(StatisticsUnavailable):
        world.reader.checkpoint("p1", old.checkpoint_id, NEW_QUESTION, caller="u2")


def test_history_obeys_todays_permissions(enabled):
    world, read = enabled, enabled.reader
    world.add_project("p2")
    [own], [foreign] = manifests(world, tenant="p1"), manifests(world, tenant="p2")

    def refused(selection, caller):
        with pytest.raises(StatisticsUnavailable):
            read.history("p1", selection, caller=caller)
        with pytest.raises(StatisticsUnavailable):
            read.checkpoint("p1", own["_id"], selection, caller=caller)

    refused(None, "stranger")
    refused(PEER, "u2")
    edit(world, visibility={"screening_leaderboard": "members", "screening": "admins"}, stages=[])
    assert read.checkpoint("p1", own["_id"], PEER, caller="u2")[PEER]
    refused(SCREENING, "u2")
    [overview] = read.history("p1", caller="u2").items
    assert [block.metric for block in overview] == ["search-population"]
    refused("stage-annotation@stage:s1", "u1")
    for unknown in (foreign["_id"], "nothing", {"$ne": ""}, "\ud800"):
        with pytest.raises(StatisticsUnavailable):
            read.checkpoint("p1", unknown, caller="u1")
    edit(world, deleted_at=datetime.now(UTC))
    refused(None, "u1")


def test_the_ids_of_unclassified_studies_are_not_kept(enabled):
    world = enabled
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"screenings": "nonsense"}})
    bundle = world.reader.checkpoint("p1", take(world)["checkpoint_id"], SCREENING, caller="u1")
    assert bundle.blocks[0].lifecycle == "Incompatible"
    assert bundle[SCREENING]["unclassified"] == {"count": 1}


def test_damage_is_marked_in_place_and_does_not_spread_to_new_checkpoints(enabled):
    world = enabled
    world.raw_vote("p1-0")
    take(world)
    old, _ = manifests(world)
    [page] = old["pages"]["project-screening"]
    pages, index = world.store.own("checkpoint_pages"), world.store.own("checkpoints")
    original = pages.find_one({"_id": page})
    for collection, key, change, reason in [
        (pages, page, {"$set": {"data": original["data"][:-1]}}, "damaged"),
        (pages, page, {"$unset": {"data": ""}}, "damaged"),
        (index, old["_id"], {"$set": {"trigger": "daily"}}, "damaged"),
        (index, old["_id"], {"$set": {"pages": 7, "observed_at": None}}, "damaged"),
        (index, old["_id"], {"$set": {"format_version": 3}}, "incompatible"),
    ]:
        whole = collection.find_one_and_update({"_id": key}, change)
        listed = orjson.loads(world.reader.history("p1", SCREENING, caller="u1").to_json())
        good, bad = listed["items"]
        assert good["blocks"][0]["values"]["started"] == 1
        assert bad.pop("observed_at")
        error = "HistoryCheckpointUnavailable"
        assert bad == {"checkpoint_id": old["_id"], "error": error, "reason": reason}
        with pytest.raises(HistoryCheckpointUnavailable, match=reason):
            world.reader.checkpoint("p1", old["_id"], SCREENING, caller="u1")
        collection.replace_one({"_id": key}, whole)
    pages.update_many({}, {"$set": {"data": b"rot"}})
    world.raw_vote("p1-1")
    assert world.reader.export("p1", caller=SYSTEM, checkpoint_id=take(world)["checkpoint_id"])


def test_requests_past_a_limit_or_malformed_are_refused(enabled):
    members = [f"membership-screening@membership:m{n}" for n in range(51)]
    for error, options in [
        (StatisticsHistoryPageCapacityExceeded, {"limit": 51}),
        (StatisticsHistoryPageCapacityExceeded, {"selections": members}),
        (InvalidSelection, {"limit": 0}),
        (InvalidSelection, {"cursor": "é"}),
        (InvalidSelection, {"cursor": "bm90IG91cnM="}),
        (InvalidSelection, {"cursor": 5}),
    ]:
        with pytest.raises(error):
            enabled.reader.history("p1", caller=SYSTEM, **options)
    assert enabled.reader.history("p1", members[:20], caller=SYSTEM, limit=50).items
    with pytest.raises(StatisticsResponseCapacityExceeded):
        enabled.new_reader(max_response_bytes=100).history("p1", caller=SYSTEM)
