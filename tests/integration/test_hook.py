import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import bson
import pytest
from bson import Binary
from pymongo import AsyncMongoClient, MongoClient

from tests.support.world import SCREENING, eventually, fail_point, vote
from truetally.core import errors
from truetally.hook import AsyncHook, Hook, Operation
from truetally.review import CATALOGUE

PUSH = {"$push": {"screenings": vote("m1", "include")}}


@pytest.fixture
def make_world(make_world):
    def make(**settings):
        world = make_world(**settings)
        world.add_project(studies=3)
        return world

    return make


def votes_on(world, key="p1-0"):
    return len(world.studies.find_one({"_id": key}).get("screenings", []))


def test_each_kind_of_write_is_counted_from_its_ledger_entry_alone(world):
    declared, hook = world.new_reader(writers="declared"), world.hook
    inserted = hook.insert({"project_id": "p1", "search_id": "x2"}).document_id
    writes = [
        lambda: hook.update(inserted, PUSH),
        lambda: hook.update("p1-0", [{"$set": {"screenings": [vote("m2", "exclude")]}}]),
        lambda: hook.update(
            "p1-0",
            {"$set": {"screenings.$[it].decision": "include"}},
            array_filters=[{"it.member_id": "m2"}],
        ),
        lambda: hook.replace("p1-1", {"project_id": "p1", "screenings": [vote("m3", "exclude")]}),
        lambda: hook.delete(inserted),
    ]
    seen = {world.stored(reader=declared).content_digest}
    for write in writes:
        write()
        seen.add(world.stored(reader=declared).content_digest)
    assert len(seen) == 6
    with world.projector():
        world.await_fold()
    assert not any(entry["pending"] for entry in world.admin.ledger("p1"))
    assert world.stored(reader=declared)[SCREENING]["started"] == 2


def test_a_repeat_returns_the_first_receipt_and_changes_nothing(world):
    first = world.hook.update("p1-0", PUSH, operation="once")
    world.admin.disable("p1")
    reordered = {"$push": {"screenings": dict(reversed(vote("m1", "include").items()))}}
    again = world.hook.update("p1-0", reordered, operation="once")
    assert (again, again.replayed, first.replayed) == (first, True, False)
    assert votes_on(world) == 1


def test_a_repeat_is_answered_after_its_document_is_gone(world):
    document = {"project_id": "p1", "created_at": datetime.now(UTC)}
    inserted = world.hook.insert(document, operation="add")
    deleted = world.hook.delete(inserted.document_id, operation="remove")
    assert world.hook.delete(inserted.document_id, operation="remove") == deleted
    assert (
        world.hook.insert({**document, "created_at": datetime.now(UTC)}, operation="add")
        == inserted
    )
    assert world.studies.count_documents({}) == 3


def test_the_same_id_with_other_content_is_refused_and_recorded(world):
    world.hook.update("p1-0", {"$set": {"answers_seen": ["a", "b"]}}, operation="id")
    with pytest.raises(errors.OperationConflict):
        world.hook.update("p1-0", {"$set": {"answers_seen": ["b", "a"]}}, operation="id")
    assert world.studies.find_one({"_id": "p1-0"})["answers_seen"] == ["a", "b"]
    reasons = {entry["reason"] for entry in world.admin.ledger("p1")}
    assert reasons == {"operation-conflict", "document-updated"}


def test_compare_and_set_notices_another_programs_write(world):
    revision = world.hook.revision_of(world.studies.find_one({"_id": "p1-0"}))
    receipt = world.hook.update("p1-0", PUSH, operation=Operation(expected_revision=revision))
    assert receipt.revision_before == revision
    assert receipt.revision == world.hook.revision_of(world.studies.find_one({"_id": "p1-0"}))
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"title": "Changed elsewhere"}})
    with pytest.raises(errors.RevisionConflict):
        world.hook.delete("p1-0", operation=Operation(expected_revision=receipt.revision))
    assert votes_on(world) == 1


def test_the_callers_transaction_holds_both_the_write_and_its_entry(world, client):
    world.database.create_collection("audit_trail")
    with client.start_session() as session:
        session.start_transaction()
        world.hook.update("p1-0", PUSH, operation="inside", session=session)
        session.abort_transaction()
        assert (votes_on(world), world.admin.ledger("p1")) == (0, [])
        for _ in range(2):
            with session.start_transaction():
                world.hook.update("p1-0", PUSH, operation="inside", session=session)
                world.database.audit_trail.insert_one({}, session=session)
    assert (votes_on(world), len(world.admin.ledger("p1"))) == (1, 1)
    assert world.database.audit_trail.count_documents({}) == 2


def test_writers_of_one_study_reload_and_reclassify(world):
    def cast(number):
        world.hook.update("p1-0", {"$push": {"screenings": vote(f"m{number}", "include")}})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(cast, range(18)))
    profiles = world.stored(reader=world.new_reader(writers="declared"))[SCREENING]["profiles"]
    assert profiles[-1] == {"includes": 18, "excludes": 0, "studies": 1}


def test_open_transactions_on_different_studies_never_conflict(world, client):
    with client.start_session() as one, client.start_session() as other:
        for session, key in ((one, "p1-0"), (other, "p1-1")):
            session.start_transaction()
            world.hook.update(key, PUSH, session=session)
        other.commit_transaction()
        one.commit_transaction()
    assert world.stored()[SCREENING]["started"] == 2


def test_racing_repeats_of_one_operation_take_effect_once(world):
    with ThreadPoolExecutor(6) as pool:
        receipts = list(
            pool.map(lambda _: world.hook.update("p1-0", PUSH, operation="race"), range(6))
        )
    assert sorted(receipt.replayed for receipt in receipts) == [False] + [True] * 5
    assert votes_on(world) == 1


def test_an_unknown_commit_is_settled_by_repeating_the_operation(world, client):
    name = uuid.uuid4().hex
    timed_out = {"code": 64, "errmsg": "waiting for replication", "errInfo": {"wtimeout": True}}
    impatient = world.config.model_copy(update={"transaction_retry_seconds": 0.2})
    with MongoClient(world.uri, appname=name) as own:
        hook = Hook(own.get_default_database(), CATALOGUE, impatient)
        trouble = {
            "failCommands": ["commitTransaction"],
            "appName": name,
            "writeConcernError": timed_out,
        }
        with (
            fail_point(client, "failCommand", "alwaysOn", **trouble),
            pytest.raises(errors.CommitUnknown),
        ):
            hook.update("p1-0", PUSH, operation="unsure")
        assert hook.update("p1-0", PUSH, operation="unsure").replayed
    assert votes_on(world) == 1


def test_an_operation_older_than_the_oldest_receipt_is_refused(make_world):
    world = make_world(receipt_days=1e-9, min_receipt_seconds=0, retention_seconds=0.1)
    old = Operation(created_at=datetime.now(UTC) - timedelta(hours=1))
    world.hook.update("p1-0", PUSH, operation=old)
    world.hook.update("p1-1", PUSH)
    with world.projector():
        eventually(lambda: not world.store.ledger.find_one({"_id": old.id}))
    with pytest.raises(errors.OperationTooOld):
        world.hook.update("p1-0", PUSH, operation=old)
    assert votes_on(world) == 1


@pytest.mark.parametrize("limit", ["max_entry_moves", "max_entry_rows", "max_entry_bytes"])
def test_an_oversized_write_commits_and_declared_reads_are_live_until_its_fold(make_world, limit):
    world = make_world(writers="declared", **{limit: 1})
    world.hook.update("p1-0", PUSH)
    assert world.check().fallback_reason == "PendingWrites"
    with world.projector():
        assert world.await_stored()[SCREENING]["started"] == 1


def test_a_stopped_projector_never_blocks_a_write(make_world):
    world = make_world(writers="declared", max_pending_entries=2)
    reasons = []
    for key in ("p1-0", "p1-1", "p1-2"):
        world.hook.update(key, PUSH)
        reasons.append(world.check().fallback_reason)
    assert reasons == [None, None, "PendingWrites"]


def test_bad_requests_get_typed_errors_and_write_nothing(world):
    for error, attempt in [
        (errors.DocumentNotFound, lambda: world.hook.update({"$ne": None}, PUSH)),
        (errors.DocumentExists, lambda: world.hook.insert({"_id": "p1-0"})),
        (errors.InvalidCommand, lambda: world.hook.update("p1-0", {"$set": {"it": object()}})),
        (errors.InvalidCommand, lambda: world.hook.update("p1-0", {"title": "no operator"})),
        (errors.InvalidCommand, lambda: world.hook.update("p1-0", {"$inc": {"project_id": 1}})),
        (errors.InvalidCommand, lambda: world.hook.insert({"text": "x" * (17 << 20)})),
        (errors.InvalidCommand, lambda: world.hook.delete("p1-0", operation="")),
        (errors.NotInitialised, lambda: Hook(world.database.client.none, CATALOGUE).delete(1)),
    ]:
        with pytest.raises(error):
            attempt()
    assert (world.studies.count_documents({"screenings": None}), world.admin.ledger("p1")) == (
        3,
        [],
    )


def test_a_document_of_the_largest_size_is_written_with_its_entry(world):
    votes = [vote(f"m{n}" * 50, "include") for n in range(90)]
    document = {"_id": "large", "project_id": "p1", "screenings": votes, "text": ""}
    document["text"] = "x" * ((16 << 20) - len(bson.encode(document)))
    world.hook.insert(document)
    assert world.stored(reader=world.new_reader(writers="declared"))[SCREENING]["started"] == 1


def test_the_servers_refusal_of_a_write_is_typed_and_leaves_no_entry(world):
    if world.database.client.is_mongos:
        pytest.skip("a unique index on shards must start with the shard key")
    world.studies.create_index("doi", unique=True, partialFilterExpression={"doi": {"$gt": ""}})
    world.database.command("collMod", "studies", validator={"year": {"$not": {"$lt": 0}}})
    world.studies.update_one({"_id": "p1-0"}, {"$set": {"doi": "taken"}})
    with pytest.raises(errors.DocumentExists):
        world.hook.insert({"project_id": "p1", "doi": "taken"})
    with pytest.raises(errors.InvalidCommand):
        world.hook.replace("p1-1", {"project_id": "p1", "year": -1})
    assert world.admin.ledger("p1") == []


def test_racing_replacements_of_one_document_all_commit(world):
    def write(number):
        fields = {"project_id": "p1", "screenings": [vote(f"m{number}", "include")]}
        return world.hook.replace("p1-0", fields)

    with ThreadPoolExecutor(6) as pool:
        assert len({it.revision_before for it in pool.map(write, range(30))}) == 30


def test_the_callers_uuid_representation_is_kept(world):
    key = uuid.uuid4()
    with MongoClient(world.uri, uuidRepresentation="pythonLegacy") as legacy:
        hook = Hook(legacy.get_default_database(), CATALOGUE)
        assert hook.insert({"_id": key, "project_id": "p1"}).document_id == key
        hook.update(key, PUSH)
    assert votes_on(world, Binary(key.bytes, 3)) == 1


@pytest.mark.anyio
async def test_the_async_hook_shares_receipts_and_joins_transactions(world):
    first = world.hook.update("p1-0", PUSH, operation="shared")
    async with AsyncMongoClient(world.uri) as client:
        hook = AsyncHook(client.get_default_database(), CATALOGUE)
        assert await hook.update("p1-0", PUSH, operation="shared") == first
        await hook.delete("p1-2")
        async with client.start_session() as session:
            await session.with_transaction(lambda it: hook.update("p1-1", PUSH, session=it))
    values = world.stored(reader=world.new_reader(writers="declared"))[SCREENING]
    assert (values["total"], values["started"]) == (2, 2)
