import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.support.operations import (
    assert_in_parity,
    assert_nothing_is_held,
    crashed,
    operations_of,
    reasons,
    total,
    upload,
)
from tests.support.world import SCREENING, eventually
from truetally.core import Catalogue, Family, Tenant
from truetally.core.errors import (
    DocumentExists,
    FamilyFenced,
    InvalidCommand,
    LeaseLost,
    OperationConflict,
    UnreadableFile,
)
from truetally.reader import SYSTEM
from truetally.review.commands import submit_vote
from truetally.review.operations import delete_search, import_search

# file: (studies, votes, included, excluded)
PUBLISHED = {
    "syrf-screening-2021.csv": (100, 237, 54, 46),
    "syrf-screening-wide.csv": (189, 13, 0, 1),
    "syrf-screening-long.csv": (12, 13, 0, 1),
    "syrf-upload.csv": (189, 0, 0, 0),
    **dict.fromkeys(["endnote.ris", "scopus.ris", "zotero.ris", "endnote.xml"], (10, 0, 0, 0)),
}


OTHER = Catalogue(
    "other",
    collection="studies",
    tenant=Tenant("project_id"),
    partition="search_id",
    families=[Family("all", footprint=[], classify=lambda study: [], views={"all": lambda _: {}})],
)
AWKWARD = Path(__file__).parents[1] / "support" / "samples" / "awkward"
READABLE = {
    "syrf-reconciled-column.csv": (1, 2, 1, 0),
    "flag-in-screening-export.csv": (2, 3, 0, 0),
    "scopus-article-number.csv": (2, 0, 0, 0),
    "mongoexport-far-date.jsonl": (1, 0, 0, 0),
    "ris-joined-with-wos.ris": (2, 0, 0, 0),
    "ris-nbsp-record.ris": (3, 0, 0, 0),
    "ris-without-ty.ris": (2, 0, 0, 0),
    "wos-plain-text.txt": (1, 0, 0, 0),
    "ovid-tag-headings.csv": (1, 0, 0, 0),
    **dict.fromkeys(["excel-cp1252.csv", "excel-utf16.txt", "excel-workbook.xlsx"], (2, 4, 1, 1)),
}
REFUSED = {
    "flag-becomes-screener.csv": "'Ann', 'Ben', 'Mouse'. Name each screener's column, as in --scr",
    "mongoexport-as-csv.csv": "Export JSON Lines",
    "syrf-annotation-long.csv": "this is SyRF's annotation export",
}


def imported(world, path, *options):
    world.cli_json("import", path.name, path, "--create", *options)
    values = world.reader.query(path.name, [SCREENING], caller=SYSTEM).blocks[0].values
    votes = sum((it["includes"] + it["excludes"]) * it["studies"] for it in values["profiles"])
    return values["total"], votes, values["included"], values["excluded"]


def contents(world):
    return {it: list(world.database[it].find()) for it in world.database.list_collection_names()}


def test_published_files_give_their_known_results(world, shared_data):
    assert {name: imported(world, shared_data / name) for name in PUBLISHED} == PUBLISHED
    assert len(world.projects.find_one({"_id": "syrf-screening-2021.csv"})["members"]) == 4


def test_awkward_files_give_their_known_results(world):
    assert {name: imported(world, AWKWARD / name) for name in READABLE} == READABLE
    assert len(world.projects.find_one({"_id": "flag-in-screening-export.csv"})["members"]) == 2
    titles = world.studies.distinct("title", {"project_id": {"$regex": "^excel"}})
    assert titles == ["Café noise and recall", "Dose of 5 µg in rats"]
    for name, expected in REFUSED.items():
        error = world.cli_json("import", name, AWKWARD / name, "--create", exit_code=1)
        assert expected in error["message"]


def test_a_screener_is_named_by_an_option_or_is_a_member(world):
    path = AWKWARD / "flag-becomes-screener.csv"
    assert imported(world, path, "--screener", "Ann", "--screener", "Ben") == (2, 3, 0, 0)
    assert imported(world, path, "--again", "--not-screener", "Mouse") == (4, 6, 0, 0)
    assert [it["name"] for it in world.projects.find_one()["members"]] == ["Ann", "Ben"]


def test_a_dry_run_gives_the_report_of_the_import_and_writes_nothing(world, tmp_path):
    before, path = contents(world), tmp_path / "upload.csv"
    path.write_text("My review\nTitle,Reviewer 1,Why,DateTimeCreated\nA,1,age,today\n")
    first, *report = world.cli("import", "p", path, "--create", "--dry-run").stdout.splitlines()
    assert "--create" in world.cli("import", "p", path, "--dry-run").stderr
    assert contents(world) == before
    assert first == "Would import 1 study into p. Nothing was written."
    assert report == [
        "Read as: table, utf-8",
        "Fields: Title",
        "Kept as extra data: Why",
        "Votes: Reviewer 1 (1)",
        "Left out: column DateTimeCreated",
        "Left out: text above the header, on line 1",
        "New members, from the file's votes: Reviewer 1.",
    ]
    assert world.cli("import", "p", path, "--create").stdout.splitlines()[1:] == report
    assert "--again" in world.cli("import", "p", path, "--dry-run").stderr


def test_a_dry_run_serves_any_catalogue_and_checks_the_ids(world, tmp_path):
    world.add_project(studies=1, enable=False)
    path, catalogue = tmp_path / "studies.jsonl", ("--catalogue", f"{__name__}:OTHER")
    world.cli_json("init", *catalogue)
    for ids, expected in [("1, 1", "repeats the _id 1"), ('"p1-0"', "exists"), ("[1]", "an id")]:
        path.write_text("".join(f'{{"_id": {it}}}\n' for it in ids.split(", ")))
        for options in ((), catalogue):
            assert expected in world.cli("import", "p1", path, "--dry-run", *options).stderr
    path.write_text('{"_id": 1}\n')
    assert world.cli_json("import", "p1", path, "--dry-run", *catalogue)["documents"] == 1
    assert world.studies.count_documents({}) == 1


def test_an_unreadable_file_creates_nothing(make_world, tmp_path):
    world = make_world(batch_documents=2)
    before = contents(world)
    path = upload(tmp_path, rows=7, tail="Last,Exluded,1\n")
    error = world.cli_json("import", "new", path, "--create", exit_code=1)
    assert error["error"] == "UnreadableFile"
    assert "line 9, column 'Screener: m1': 'Exluded'" in error["message"]
    assert contents(world) == before


def bad_last_line(operations, folder):
    import_search(operations, "p1", upload(folder, rows=7, tail="Last,Exluded,1\n"))


def clashing_last_id(operations, folder):
    operations.import_documents("p1", "x9", [*[{}] * 7, {"_id": "p1-0"}])


def repeated_last_id(operations, folder):
    operations.import_documents("p1", "x9", [{"_id": n % 7} for n in range(8)])


def failing_generator(operations, folder):
    operations.import_documents("p1", "x9", ({"n": 1 / n} for n in range(7, -1, -1)))


@pytest.mark.parametrize(
    "run", [bad_last_line, clashing_last_id, repeated_last_id, failing_generator]
)
def test_bad_input_shows_the_application_no_study(make_world, tmp_path, run):
    world = make_world(batch_documents=2)
    world.add_project(studies=1, enable=False)
    seen = set()
    operations = operations_of(
        world, on_progress=lambda _: seen.add(world.studies.count_documents({}))
    )
    with pytest.raises((UnreadableFile, DocumentExists, ZeroDivisionError)):
        run(operations, tmp_path)
    assert seen == {1}


@pytest.mark.parametrize("writers", ["any", "declared"])
def test_an_aborted_import_keeps_the_studies_that_others_wrote_to(make_world, tmp_path, writers):
    world = make_world(batch_documents=2, writers=writers)
    world.add_project()
    operations, path = operations_of(world), upload(tmp_path, rows=7)
    assert crashed(4, lambda: import_search(operations, "p1", path, search_id="new"))
    world.raw_vote(world.studies.find_one({"title": "Study 3"})["_id"], "m3")
    world.studies.insert_one({"project_id": "p1", "search_id": "new", "title": "Theirs"})
    [stopped] = operations.list_operations(unfinished_only=True)
    ended = operations.abort(stopped["id"])
    votes = {it["title"]: len(it.get("screenings", ())) for it in world.studies.find()}
    assert votes == {"Study 3": 3, "Theirs": 0}
    assert ended["error"] == operations.list_operations()[0]["error"]
    assert (ended["state"], ended["error"]["kept"], total(world)) == ("aborted", 2, 2)
    assert world.projects.find_one()["searches"][-1]["name"] == "upload.csv (aborted)"
    assert_nothing_is_held(world)
    import_search(operations, "p1", path)
    with world.projector():
        world.await_stored()
        assert total(world) == 9


def test_deleting_a_search_also_hides_what_its_cancelled_import_kept(make_world, tmp_path):
    world = make_world(batch_documents=2)
    world.add_project()
    operations, path = operations_of(world), upload(tmp_path, rows=7)
    assert crashed(4, lambda: import_search(operations, "p1", path, search_id="new"))
    world.raw_vote(world.studies.find_one({"title": "Study 3"})["_id"], "m3")
    assert world.cli_json("search", "delete", "p1", "new")["documents"] == 1
    assert total(world) == 0


def test_a_library_import_that_mongodb_refuses_erases_no_other_write(make_world):
    world = make_world(batch_documents=2)
    world.add_project(enable=False)
    world.database.command("collMod", "studies", validator={"n": {"$lt": 5}})

    def edit(operation):
        # No family counts this field.
        world.studies.update_one({"n": 1}, {"$set": {"note": "theirs"}})

    studies = [{"_id": {"key": n}, "n": n} for n in range(6)]
    with pytest.raises(InvalidCommand, match="MongoDB refused"):
        operations_of(world, on_progress=edit).import_documents("p1", "x9", studies)
    assert [(it["n"], it["note"]) for it in world.studies.find()] == [(1, "theirs")]
    assert_nothing_is_held(world)


def test_refusals_name_their_remedy(world, tmp_path):
    world.add_project(enable=False)
    path, strangers = upload(tmp_path), tmp_path / "strangers.csv"
    strangers.write_text("Title,Screener: Zoe\nA study,1\n")
    for arguments, remedy in [
        (("nowhere", path), "--create"),
        (("p1", strangers), "line 2: 'Zoe' is not a member"),
        (("p1", path, "--search", "x1"), "Choose another id"),
        (("p1", path, "--stage", "s9"), "no stage 's9'"),
        (("p1", tmp_path / "absent.csv"), "Check the path"),
        (("p1", tmp_path), "Name a file"),
        (("p1", path, "--name", "not UTF-8 \udcff"), "cannot store"),
    ]:
        assert remedy in world.cli_json("import", *arguments, exit_code=1)["message"]
    assert total(world) == world.studies.count_documents({}) == 0
    assert len(world.projects.find_one()["searches"]) == 2
    assert "source-import-aborted" in reasons(world)


def test_a_repeated_file_needs_a_flag_in_the_same_project_only(world, tmp_path):
    path = upload(tmp_path)
    world.cli_json("import", "a", path, "--create")
    world.cli_json("import", "b", path, "--create")
    renamed = path.rename(tmp_path / "renamed.csv")
    assert "--again" in world.cli_json("import", "a", renamed, exit_code=1)["message"]
    world.cli_json("import", "a", renamed, "--again")
    assert (total(world, "a"), total(world, "b")) == (10, 5)
    assert reasons(world, "a").count("studies-imported") == 2


def test_namesakes_with_different_ids_are_two_members(world, tmp_path):
    path = tmp_path / "long.csv"
    header = "StudyId,Title,InvestigatorId,InvestigatorName,ScreeningDecision\n"
    path.write_text(header + "s,A,u1,Sam,Included\ns,A,u2,Sam,Included\n")
    world.cli_json("import", "p", path, "--create")
    members = world.projects.find_one()["members"]
    assert [(it["investigator_id"], it["name"]) for it in members] == [("u1", "Sam"), ("u2", "Sam")]
    assert world.check("p", [SCREENING]).blocks[0].values["included"] == 1


def test_a_clashing_id_rolls_back_and_spares_the_existing_study(make_world, tmp_path):
    world = make_world(batch_documents=2)
    world.add_project(studies=2, enable=False)
    before, path = list(world.studies.find(sort={"_id": 1})), tmp_path / "studies.jsonl"
    path.write_text("".join(f'{{"_id": "{it}", "title": "T"}}\n' for it in (*"abc", "p1-1")))
    with pytest.raises(DocumentExists, match="p1-1"):
        import_search(operations_of(world), "p1", path)
    assert list(world.studies.find(sort={"_id": 1})) == before
    assert_nothing_is_held(world)


@pytest.mark.parametrize("writers", ["any", "declared"])
def test_reads_stay_stored_while_reviewers_vote_during_an_import(make_world, tmp_path, writers):
    world = make_world(batch_documents=2, writers=writers, catch_up_seconds=30)
    world.add_project(studies=10)
    seen = []

    def between_batches(operation):
        world.hook.apply(submit_vote("p1", f"p1-{len(seen)}", "m1", "s1", "include"))
        values = world.stored(selections=[SCREENING]).blocks[0].values
        visible = world.studies.count_documents(operations.visible_filter("p1"))
        seen.append((values["total"], visible, values["started"]))
        # The import stays hidden even without its entry.
        world.projects.update_one({}, {"$pull": {"searches": {"state": "importing"}}})

    operations = operations_of(world, on_progress=between_batches)
    import_search(operations, "p1", upload(tmp_path))
    assert seen == [(10, 10, votes) for votes in (1, 2, 3, 4)]
    assert total(world) == 15
    with world.projector():
        world.await_stored()
        assert_in_parity(world)


def test_the_same_id_resumes_an_import_and_another_is_fenced(make_world, tmp_path):
    world = make_world(batch_documents=2)
    operations, path = operations_of(world), upload(tmp_path)

    def run(operation_id="mine", file=path):
        return import_search(operations, "p1", file, create=True, operation_id=operation_id)

    assert crashed(2, run)
    with pytest.raises(FamilyFenced):
        run("other")
    with pytest.raises(OperationConflict):
        run(file=upload(tmp_path, rows=6, name="longer.csv"))
    assert run()["documents"] == run()["documents"] == 5
    assert sorted(it["title"] for it in world.studies.find()) == [f"Study {n}" for n in range(5)]
    assert len(world.projects.find_one()["members"]) == 2


def test_a_superseded_worker_writes_nothing_more(make_world):
    world = make_world(batch_documents=2)
    world.add_project(enable=False)
    operations = operations_of(world)
    studies = [{"_id": n} for n in range(9)]

    def overtake(operation):
        if operation["documents"] == 4:
            operations.import_documents("p1", "x9", studies, operation_id="same")

    first = operations_of(world, on_progress=overtake)
    late = [*studies[:4], *({"_id": f"late-{n}"} for n in range(4))]
    with pytest.raises(LeaseLost):
        first.import_documents("p1", "x9", late, operation_id="same")
    assert world.studies.distinct("_id") == list(range(9))
    assert total(world) == 9


def test_slow_input_keeps_its_lease(make_world):
    world = make_world(operation_lease_seconds=2)
    world.add_project(enable=False)
    operations = operations_of(world)

    def slowly():
        yield {}
        time.sleep(2.5)
        with pytest.raises(FamilyFenced, match="alive"):
            operations.resume("slow")
        yield {}

    with world.projector():
        assert (
            operations.import_documents("p1", "x9", slowly(), operation_id="slow")["documents"] == 2
        )


def test_batches_are_bounded_by_bytes(make_world):
    world = make_world(batch_bytes=25_000)
    world.add_project(enable=False)
    studies = [{"abstract": "x" * 10_000}] * 6
    assert operations_of(world).import_documents("p1", "x9", studies)["batches"] == 3


def test_deleting_a_search_cancels_its_import(make_world, tmp_path):
    world = make_world(batch_documents=2)
    world.add_project(enable=False)
    operations = operations_of(world)
    assert crashed(2, lambda: import_search(operations, "p1", upload(tmp_path), search_id="new"))
    assert delete_search(operations, "p1", "new")["state"] == "aborted"
    assert world.studies.count_documents({}) == 0
    assert_nothing_is_held(world)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_an_importing_process_that_is_stopped_leaves_no_study(make_world, tmp_path, number):
    world = make_world(batch_documents=5, operation_lease_seconds=2)
    world.add_project(studies=3)
    process = world.spawn("import", "p1", upload(tmp_path, rows=50_000), stderr=subprocess.PIPE)
    eventually(lambda: world.studies.count_documents({}) > 10)
    process.send_signal(number)
    assert b"Traceback" not in process.communicate()[1]
    operations = operations_of(world)
    assert len(operations.list_operations(unfinished_only=True)) == (number == signal.SIGKILL)
    assert total(world) == 3
    with world.projector():
        eventually(lambda: not operations.list_operations(unfinished_only=True))
        assert_in_parity(world)
    assert total(world) == world.studies.count_documents({}) == 3
    assert reasons(world)[0] == "source-import-aborted"
    assert_nothing_is_held(world)
