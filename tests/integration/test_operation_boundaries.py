"""Stops each operation after each of its transactions, then resumes or aborts it."""

from itertools import count

import pytest

from tests.support.operations import (
    add_reviewed_project,
    assert_in_parity,
    assert_nothing_is_held,
    crashed,
    operations_of,
    total,
    upload,
)
from tests.support.world import eventually
from truetally.core.errors import StatisticsInclusionRecalculationInProgress
from truetally.review import operations as review


class Case:
    """Each project starts with six studies. `totals` are all that an answer may ever show."""

    totals = (6,)

    def __init__(self, world, project, folder):
        self.world, self.project, self.folder = world, project, folder
        self.operations = operations_of(world)

    def count(self, **selector):
        return self.world.studies.count_documents({"project_id": self.project, **selector})

    def searches(self):
        found = self.world.projects.find_one({"_id": self.project})["searches"]
        return {it["id"]: it.get("state", "visible") for it in found}

    def parked(self):
        return self.world.studies.count_documents({"project_id": review.holding_id(self.project)})

    def prepare(self):
        pass

    def check_stopped(self):
        assert total(self.world, self.project) in self.totals


class Import(Case):
    totals = (6, 11)

    def run(self):
        review.import_search(self.operations, self.project, upload(self.folder), search_id="new")

    def check_end(self, ended, completed):
        assert self.count(search_id="new") == (5 if completed else 0)
        assert self.searches().get("new") == ("visible" if completed else None)
        assert total(self.world, self.project) == self.count()


class FailingImport(Import):
    """The boundaries of the rollback itself."""

    totals = (6,)

    def run(self):
        self.world.database.command("collMod", "studies", validator={"title": {"$ne": "Bad"}})
        path = upload(self.folder, rows=6, tail="Bad,0,1\n")
        result = self.world.cli("import", self.project, path, "--search", "new")
        assert "MongoDB refused" in result.stderr


class BulkUpdate(Case):
    def run(self):
        update = {"$inc": {"n": 1}, "$set": {"screenings": []}}
        self.operations.bulk_update(self.project, {"search_id": "x1"}, update)

    def check_end(self, ended, completed):
        assert self.count(n=1) == ended["documents"] == self.count(n={"$exists": True})
        if completed:
            assert ended["documents"] == 5
        elif ended["documents"]:
            assert ended["error"]["error"] == "BulkSourceIncomplete"
            assert f"after {ended['documents']} of 5" in ended["error"]["message"]


class FileUpdate(BulkUpdate):
    def run(self):
        path = self.folder / "update.csv"
        path.write_text("studyId,m3\n" + "".join(f"{self.project}-{n},0\n" for n in range(5)))
        review.update_studies(self.operations, self.project, path)

    def check_end(self, ended, completed):
        assert self.count(screenings={"$size": 3}) == ended["documents"]
        assert not completed or ended["documents"] == 5


class BulkDelete(Case):
    totals = (6, 3, 1)

    def run(self):
        self.operations.bulk_delete(self.project, {"search_id": "x1"})

    def check_end(self, ended, completed):
        assert self.count() == 6 - ended["documents"]
        assert not completed or ended["documents"] == 5


class SearchDelete(Case):
    totals = (1,)

    def run(self):
        review.delete_search(self.operations, self.project, "x1")

    def check_end(self, ended, is_deleted):
        assert (self.count(), self.parked()) == ((1, 5) if is_deleted else (6, 0))
        assert self.searches()["x1"] == ("deleted" if is_deleted else "visible")
        assert total(self.world, self.project) == self.count()


class SearchRestore(SearchDelete):
    """After a change of settings and the deletion of a question."""

    def prepare(self):
        review.delete_search(self.operations, self.project, "x1")
        change = {"$set": {"screening.min_votes": 1}}
        self.world.projects.update_one({"_id": self.project}, change)
        review.delete_question(self.operations, self.project, "q1")

    def run(self):
        review.restore_search(self.operations, self.project, "x1")

    def check_end(self, ended, completed):
        super().check_end(ended, not completed)
        assert self.count(**{"answers.question_id": "q1"}) == 0
        assert self.count(**{"answers.question_id": "q2"}) == (5 if completed else 0)


class SecondDelete(SearchDelete):
    def prepare(self):
        SearchRestore.prepare(self)
        SearchRestore.run(self)


class QuestionDelete(Case):
    def run(self):
        review.delete_question(self.operations, self.project, "q1")

    def check_stopped(self):
        super().check_stopped()
        for live in (False, True):
            with pytest.raises(StatisticsInclusionRecalculationInProgress):
                self.world.check(self.project, live=live)

    def check_end(self, ended, completed):
        project = self.world.projects.find_one({"_id": self.project})
        assert [it["id"] for it in project["questions"]] == (["q2"] if completed else ["q1", "q2"])
        assert project["stages"][0]["questions"] == ([] if completed else ["q1"])
        assert self.count(**{"answers.question_id": "q1"}) == 5 - ended["documents"]
        assert self.count(**{"answers.question_id": "q2"}) == 5


CASES = [
    *(Import, FailingImport, BulkUpdate, FileUpdate, BulkDelete),
    *(SearchDelete, SearchRestore, SecondDelete, QuestionDelete),
]
IN_CI = {
    *((it, "resume", "on") for it in (Import, BulkUpdate, SearchRestore, QuestionDelete)),
    *((it, "abort", "off") for it in (Import, FileUpdate, SearchDelete, BulkDelete)),
}


@pytest.mark.parametrize(
    ("kind", "ending", "statistics"),
    [
        pytest.param(*it, marks=() if it in IN_CI else pytest.mark.slow)
        for kind in CASES
        for ending in ("resume", "abort")
        for it in ((kind, ending, mode) for mode in ("on", "off", "declared"))
    ],
)
def test_an_operation_stopped_anywhere_ends_cleanly(make_world, tmp_path, kind, ending, statistics):
    writers = "declared" if statistics == "declared" else "any"
    # The daemon looks for abandoned operations once, at its start, and so leaves these alone.
    world = make_world(batch_documents=3, writers=writers, operation_lease_seconds=3600)
    with world.projector():
        eventually(world.position)
        for commits in count(1):
            case = kind(world, f"p{commits}", tmp_path)
            add_reviewed_project(world, case.project, enable=statistics != "off")
            case.prepare()
            if not crashed(commits, case.run):
                break
            case.check_stopped()
            [stopped] = case.operations.list_operations(case.project, unfinished_only=True)
            ended = getattr(case.operations, ending)(stopped["id"])
            assert ended["state"] == expected_end(kind, ending, stopped["state"])
            case.check_end(ended, ended["state"] == "completed")
            assert_nothing_is_held(world, case.project)
            world.check(case.project)
            if statistics == "off":
                world.admin.enable(case.project)
            assert_in_parity(world, case.project)
    assert commits > 4


def expected_end(kind, ending, state):
    if issubclass(kind, Import):
        return "completed" if state == "sealed" else "aborted"
    lost_its_file = kind is FileUpdate and state == "running"
    return "aborted" if ending == "abort" or lost_its_file else "completed"
