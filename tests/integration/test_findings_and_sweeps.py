"""What a catalogue's procedures tell `doctor` and `uninstall`, and their work in the daemon."""

from datetime import datetime

from tests.support import tools
from tests.support.operations import add_reviewed_project, operations_of, reasons, total, upload
from tests.support.world import eventually
from truetally.projector.sweeps import Sweeps
from truetally.review import CATALOGUE
from truetally.review.operations import delete_project, import_search, restore_project
from truetally.store.config import Config
from truetally.store.store import Store

STRAY = {"_id": "stray", "project_id": "p1", "search_id": "x1"}
EXPIRED = {"member_id": "m3", "stage_id": "s1", "expires_at": datetime(2020, 1, 1)}


def faults(world):
    checks = world.admin.doctor()
    return " ".join(f"{it['detail']} {it['remedy']}" for it in checks if it["result"] == "finding")


def sweep(world, **settings):
    with tools.term(Store(world.database, CATALOGUE, Config(**settings))) as leader:
        Sweeps(leader)()


def test_uninstall_refuses_while_a_deleted_search_has_studies(world):
    add_reviewed_project(world, enable=False)
    world.cli_json("search", "delete", "p1", "x1")
    refused = world.cli("uninstall", "--yes")
    assert refused.exit_code == 1
    assert "truetally search restore p1 x1" in refused.stderr
    assert faults(world) == ""
    world.cli_json("search", "restore", "p1", "x1")
    world.cli_json("uninstall", "--yes")
    assert world.studies.count_documents({"project_id": "p1"}) == 6


def test_doctor_names_what_an_old_copy_of_the_project_has_stranded(world, tmp_path):
    add_reviewed_project(world, enable=False)
    copies = []
    copying = operations_of(world, on_progress=lambda it: copies.append(world.projects.find_one()))
    import_search(copying, "p1", upload(tmp_path), search_id="new")
    world.cli_json("search", "delete", "p1", "x1")
    world.projects.replace_one({}, copies[0])
    assert "5 studies" in faults(world)
    for search in ("x1", "new"):
        assert f"truetally search restore p1 {search}" in faults(world)
        world.cli_json("search", "restore", "p1", search)
    assert (faults(world), total(world)) == ("", 11)


def test_a_study_added_to_a_deleted_search_is_set_aside_with_the_rest(world):
    add_reviewed_project(world, enable=False)
    world.cli_json("search", "delete", "p1", "x1")
    world.studies.insert_one(STRAY)
    assert "truetally search delete p1 x1" in faults(world)
    assert world.cli_json("search", "delete", "p1", "x1")["documents"] == 1
    assert "deleted already" in world.cli("search", "delete", "p1", "x1").stderr
    world.studies.insert_one({**STRAY, "_id": "later"})
    with world.projector():
        eventually(lambda: world.studies.count_documents({"project_id": "p1"}) == total(world))
        eventually(lambda: not operations_of(world).list_operations(unfinished_only=True))
    assert world.cli_json("search", "restore", "p1", "x1")["documents"] == 7


def test_a_sweep_moves_no_search_that_it_was_not_told_to_delete(world):
    add_reviewed_project(world, enable=False)
    world.cli_json("search", "delete", "p1", "x1")
    old = world.projects.find_one()
    world.cli_json("search", "restore", "p1", "x1")
    old["searches"][1]["state"] = "deleted"
    world.projects.replace_one({}, old)
    sweep(world)
    assert world.studies.count_documents({"project_id": "p1"}) == 6
    assert "'x1'" in faults(world) and "'x2'" not in faults(world)


def test_expired_reservations_are_swept_also_after_a_project_is_restored(world):
    def expired(project):
        selector = {"project_id": project, "reservations": {"$elemMatch": EXPIRED}}
        return world.studies.count_documents(selector)

    for project in ("p1", "p2"):
        add_reviewed_project(world, project)
    world.studies.update_many({}, {"$push": {"reservations": EXPIRED}})
    world.studies.insert_one({"_id": 0, "project_id": "p1", "reservations": [EXPIRED, "damaged"]})
    world.hook.apply(delete_project("p2"))
    sweep(world, sweep=False)
    assert expired("p1") == 7
    sweep(world)
    assert (expired("p1"), expired("p2")) == (1, 6)
    assert reasons(world).count("annotation-reservation-expired") == 6
    world.hook.apply(restore_project("p2"))
    with world.projector():
        eventually(lambda: expired("p2") == 0)
        world.await_stored("p2")
    assert world.studies.count_documents({"reservations.member_id": "m2"}) == 10
