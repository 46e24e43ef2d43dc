"""Operations that the first release left unfinished are ended by this one."""

import pytest

from tests.support.operations import (
    add_reviewed_project,
    assert_nothing_is_held,
    operations_of,
    total,
)
from tests.support.release import FORMAT_1, Release
from tests.support.world import World

# Stops one operation in each project, after its first batch or, for the import, its seal.
LEAVE_UNFINISHED = """
import os
from contextlib import suppress
from pymongo import MongoClient
from truetally.hook.operations import Operations
from truetally.projector import Admin
from truetally.review import CATALOGUE, operations as review
from truetally.store.config import Config

class Crash(BaseException):
    pass

def crash(operation):
    if operation["batches"] and (operation["kind"] != "import" or operation["state"] == "sealed"):
        raise Crash

database = MongoClient(os.environ["TRUETALLY_URI"]).get_default_database()
parts = database, CATALOGUE, Config(batch_documents=2)
Admin(*parts).init()
review.delete_search(Operations(*parts), "restore", "x1")
stopping = Operations(*parts, on_progress=crash)
for start in (
    lambda: review.delete_search(stopping, "delete", "x1"),
    lambda: review.restore_search(stopping, "restore", "x1"),
    lambda: review.delete_question(stopping, "question", "q1"),
    lambda: stopping.bulk_update("update", {}, {"$inc": {"n": 1}}),
    lambda: stopping.import_documents("import", "new", [{}, {}, {}]),
):
    with suppress(Crash):
        start()
"""
# By project: its studies if the operation is resumed, and if it is aborted.
STUDIES = {
    "delete": (1, 6),
    "restore": (6, 1),
    "question": (6, 6),
    "update": (6, 6),
    "import": (9, 9),
}


@pytest.mark.parametrize("ending", ["resume", "abort"])
def test_an_unfinished_operation_is_resumed_or_aborted(database, uri, tmp_path, ending):
    world, is_aborted = World(database, uri, init=False), ending == "abort"
    with world.exits:
        for project in STUDIES:
            add_reviewed_project(world, project, enable=False)
        Release(FORMAT_1, tmp_path).run(uri, "-c", LEAVE_UNFINISHED)
        world.admin.init()
        operations = operations_of(world)
        for project, studies in STUDIES.items():
            [left] = operations.list_operations(project, unfinished_only=True)
            getattr(operations, ending)(left["id"])
            assert_nothing_is_held(world, project)
            stored = world.studies.count_documents({"project_id": project})
            assert total(world, project) == stored == studies[is_aborted]
        answered = {"project_id": "question", "answers.question_id": "q1"}
        assert world.studies.count_documents(answered) == (3 if is_aborted else 0)
        assert world.studies.count_documents({"n": 1}) == (2 if is_aborted else 6)
