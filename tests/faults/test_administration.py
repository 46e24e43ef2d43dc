"""Administrative commands on the watched collections and on ours."""

import pytest
from bson import Timestamp

from tests.support import tools
from tests.support.tools import TAPPED, Tap, failing
from tests.support.world import SCREENING, eventually
from truetally.core.errors import NotInitialised, TruetallyError
from truetally.projector import Projector
from truetally.reader import SYSTEM

slow = pytest.mark.slow


def rename_away(collection):
    collection.rename("elsewhere")


def rename_over(collection):
    collection.database.copy.insert_many([{"_id": "filler"}, *collection.find()][:3])
    collection.database.copy.rename(collection.name, dropTarget=True)


def write_out(collection):
    collection.aggregate([{"$match": {"_id": {"$ne": "p1-2"}}}, {"$out": collection.name}])


def cap(collection):
    collection.database.command("convertToCapped", collection.name, size=1 << 20)


def modify(collection):
    collection.database.command("collMod", collection.name, validator={"never": None})


def index(collection):
    collection.create_index("anything")
    collection.drop_indexes()


def drop(collection):
    collection.drop()


COMMANDS = [drop, rename_away, rename_over, write_out, cap, modify, index]
OURS = ["control", "tenants", "rows", "revisions", "ledger", "projector", "jobs"]
IN_CI = {(it, "studies") for it in (drop, rename_away, rename_over, modify)} | {
    (drop, it) for it in (*OURS[:3], "projector")
}
CASES = [
    pytest.param(command, name, marks=() if (command, name) in IN_CI else slow)
    for name in ["studies", "projects", *OURS]
    for command in COMMANDS
    if not (command is cap and name in OURS)
]


def collection_of(world, name):
    return getattr(world.store, name) if name in OURS else world.database[name]


def await_memory(projector, project_id="p1"):
    [restorer] = projector.restorers
    eventually(lambda: restorer.seen and project_id in restorer.seen.allowlist)


@pytest.mark.parametrize(("command", "name"), CASES)
def test_a_command_on_a_collection_gives_no_wrong_answer_and_needs_no_operator(
    make_world, command, name
):
    world = make_world(lease_seconds=1.5)
    project = world.add_project(studies=3)
    with world.projector() as projector:
        await_memory(projector)
        world.stored()
        command(collection_of(world, name))
        world.projects.replace_one({"_id": "p1"}, project, upsert=True)
        world.studies.insert_one({"_id": "new", "project_id": "p1", "search_id": "x2"})
        for reader in (world.reader, world.new_reader()):
            tools.await_recovery(world, reader=reader)
        world.raw_vote("new")
        world.await_fold()
        tools.await_recovery(world)
        assert world.await_stored(reader=world.new_reader())[SCREENING]["started"] == 1


@pytest.mark.parametrize("name", ["rows", *(pytest.param(it, marks=slow) for it in OURS[:2])])
def test_a_capped_collection_of_ours_is_named_with_a_remedy_that_works(make_world, name):
    world = make_world(lease_seconds=1.5)
    world.add_project(studies=3)
    collection = world.store.own(name)
    cap(collection)
    world.raw_vote("p1-0")
    with world.projector() as projector:
        eventually(lambda: f"{collection.name} is capped" in (projector.health.problem or ""))
        assert world.check().read_source == "AuthoritativeFallback"
        collection.aggregate([{"$out": "copy"}])
        world.database.copy.rename(collection.name, dropTarget=True)
        tools.await_recovery(world)


@pytest.mark.parametrize("command", [drop, write_out, cap])
def test_a_command_on_the_source_is_noticed_with_no_projector_running(world, command):
    world.add_project(studies=3)
    world.stored()
    command(world.studies)
    for reader in (world.reader, world.new_reader()):
        assert world.check(reader=reader).fallback_reason == "SourceChanged"
    with world.projector():
        world.await_stored()


def test_a_dropped_database_gets_its_switches_and_allowlist_back(make_world):
    world = make_world(lease_seconds=1.5)
    world.add_project("p1", studies=3)
    world.add_project("p2", studies=1)
    world.admin.disable("p2")
    world.admin.set_switch("tracking", True)
    switches = world.admin.switches()
    with world.projector() as projector:
        await_memory(projector)
        world.stored()
        world.database.client.drop_database(world.database)
        world.add_project("p1", studies=5, enable=False)
        world.add_project("p2", studies=1, enable=False)
        tools.await_recovery(world)
        assert world.await_stored()[SCREENING]["total"] == 5
        assert world.check("p2").fallback_reason == "NotEnabled"
        assert world.admin.switches() == switches


def test_without_the_privilege_to_restore_a_dropped_database_reads_are_refused(make_world):
    world = make_world(lease_seconds=1.5)
    world.add_project(studies=3)
    with Projector(*Tap(world).parts).running() as projector:
        await_memory(projector)
        world.stored()
        with failing(world, TAPPED, ["create", "collMod", "createIndexes"], errorCode=13) as hit:
            world.database.client.drop_database(world.database)
            world.add_project(studies=5, enable=False)
            hit()
            with pytest.raises(NotInitialised, match="truetally init"):
                world.reader.query("p1", caller=SYSTEM)
            eventually(lambda: not projector.health.is_ready)
            world.admin.init()
            tools.await_recovery(world)


def test_a_source_that_lost_its_indexes_is_counted_all_the_same_and_status_says_so(world):
    world.add_project(studies=3)
    with failing(world, TAPPED, ["createIndexes"], errorCode=13):
        world.studies.drop()
        world.studies.insert_one({"_id": "new", "project_id": "p1", "search_id": "x1"})
        with Projector(*Tap(world).parts).running():
            assert world.await_stored()[SCREENING]["total"] == 1
            assert "truetally init" in world.cli("status").output


def test_switching_images_on_or_off_costs_no_recount(world):
    world.add_project(studies=3)
    world.stored()
    before = tools.eras(world)
    for number, enabled in enumerate([True, False]):
        tools.set_images(world, enabled)
        world.studies.delete_one({"_id": f"p1-{number}"})
        world.stored()
    with world.projector():
        world.await_fold()
    assert world.stored(reader=world.new_reader())[SCREENING]["total"] == 1
    assert tools.eras(world) == before


def test_reads_stay_exact_while_indexes_are_built(world):
    world.add_project(studies=50)
    collections = [world.studies, world.projects, world.store.rows, world.store.control]
    with world.projector(), tools.voting(world), tools.meanwhile(lambda n: world.check(live=n % 2)):
        for collection in collections:
            collection.create_index("anything")
    world.await_stored()


def dump(world):
    names = world.database.list_collection_names()
    return {name: world.database[name].find().to_list() for name in names}


def test_a_database_restored_into_another_replica_set_is_recounted(world):
    world.add_project(studies=3)
    with world.projector():
        world.raw_vote("p1-0")
        world.await_fold()
    # A dump is no snapshot: the source is ahead of the rows. The first cluster's clock was too.
    world.raw_vote("p1-1")
    future = Timestamp(2**31, 1)
    world.store.revisions.update_many({}, {"$set": {"projection": future}})
    with tools.own_world() as other:
        for name, documents in dump(world).items():
            other.database[name].delete_many({})
            if documents:
                other.database[name].insert_many(documents)
        assert other.check().read_source == "AuthoritativeFallback"
        with other.projector():
            bundle = other.await_stored()
        assert bundle[SCREENING]["started"] == 2
        assert bundle.projection_revision <= bundle.as_of


def test_rows_restored_beside_a_running_projector_are_not_counted_on_top(world):
    world.add_project(studies=3)
    dumped = dump(world)
    with world.projector():
        world.studies.drop()
        world.store.rows.drop()
        eventually(lambda: world.await_stored()[SCREENING]["total"] == 0)
        world.await_fold()
        world.await_stored()
        for name in (world.store.rows.name, "studies"):
            world.database[name].insert_many(dumped[name])
        world.check()
        world.await_fold()
        assert world.await_stored(reader=world.new_reader())[SCREENING]["total"] == 3


def test_a_view_in_place_of_the_source_is_reported_and_waited_out(world):
    world.add_project(studies=3)
    world.studies.rename("real")
    world.database.command("create", "studies", viewOn="real")
    with world.projector() as projector:
        eventually(lambda: isinstance(projector.trouble, TruetallyError))
        assert "is a view" in projector.health.problem
        assert world.check().read_source == "AuthoritativeFallback"
        world.studies.drop()
        world.database.real.rename("studies", dropTarget=True)
        assert world.await_stored()[SCREENING]["total"] == 3
