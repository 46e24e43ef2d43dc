from contextlib import contextmanager
from datetime import datetime

import pytest

from tests.support.world import SCREENING, vote
from truetally.hook.operations import Operations, worker
from truetally.store.operations import claims

POPULATION = "search-population@project"
ANSWER = {"member_id": "m1", "stage_id": "s1", "version": 1, "value": "rat"}


class Crash(BaseException):
    """Like a kill, it gives the operation no chance to abort."""


@contextmanager
def crash_after(commits):
    """Lets this many of an operation's transactions commit. Yields a list of those that did."""
    committed, real = [], worker.transact

    async def counted(*arguments, **options):
        if len(committed) == commits:
            raise Crash
        committed.append(await real(*arguments, **options))
        return committed[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(worker, "transact", counted)
        patch.setattr(claims, "transact", counted)
        yield committed


def crashed(commits, action):
    """Whether the action was stopped before its end."""
    try:
        with crash_after(commits):
            action()
    except Crash:
        return True
    return False


def operations_of(world, **options):
    return Operations(*world.parts, **options)


def add_reviewed_project(world, project="p1", enable=True):
    """Five studies with votes, answers and reservations in x1, and one bare study in x2."""
    world.add_project(project, enable=False)
    world.projects.update_one({"_id": project}, {"$push": {"questions": {"id": "q2"}}})
    reservation = {"member_id": "m2", "stage_id": "s1", "expires_at": datetime(2040, 1, 1)}
    studies = [
        {
            "_id": f"{project}-{n}",
            "project_id": project,
            "search_id": "x1",
            "screenings": [vote("m1", "include"), vote("m2", "exclude" if n % 2 else "include")],
            "answers": [{**ANSWER, "question_id": "q1"}, {**ANSWER, "question_id": "q2"}],
            "reservations": [reservation],
        }
        for n in range(5)
    ]
    other = {"_id": f"{project}-other", "project_id": project, "search_id": "x2"}
    world.studies.insert_many([*studies, other])
    if enable:
        world.admin.enable(project)


def upload(folder, rows=5, tail="", name="upload.csv"):
    path = folder / name
    lines = "".join(f"Study {n},1,{n % 2}\n" for n in range(rows))
    path.write_text("Title,Screener: m1,Screener: m2\n" + lines + tail)
    return path


def total(world, project="p1", **options):
    return world.check(project, [POPULATION, SCREENING], **options).blocks[0].values["studies"]


def reasons(world, project="p1"):
    return [it["reason"] for it in world.admin.ledger(project, 1000)]


def assert_nothing_is_held(world, project="p1"):
    state = world.store.tenants.find_one({"_id": project}) or {}
    assert not state.get("fences")
    assert not state.get("hidden")
    assert not world.store.ledger.find_one({"tenants": project, "pinned": True})
    assert not world.store.own("operations").find_one({"tenant": project, "finished_at": None})


def assert_in_parity(world, project="p1"):
    results = {it["result"] for it in world.admin.audit(project)["families"].values()}
    assert results == {"InParity"}
