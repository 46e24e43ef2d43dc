"""A generated project, and simulated reviewers who can work on it or on an imported one."""

from collections.abc import Iterator
from random import Random
from typing import Any

from truetally.core import Command
from truetally.core.command import Document
from truetally.review import commands
from truetally.review.families.scopes import existing
from truetally.review.project import Project, Stage
from truetally.review.study import Study, sessions, tally, votes

REVIEWERS = {f"simulated-{it.lower()}": f"Simulated reviewer {it}" for it in "ABCDEF"}
# The first of them owns the project. A member's id is also its investigator id.
OWNER = next(iter(REVIEWERS))

_PACES = (9, 7, 6, 4, 3, 2)
_SEARCHES = {"first": "Main search", "second": "Second database", "update": "Search update"}
_QUESTIONS = {"species": "Which species?", "randomised": "Was allocation randomised?"}
_VALUES = {"species": ("rat", "mouse", "rabbit"), "randomised": ("yes", "no", "unclear")}
_STAGES = {"design": "Study design", "outcomes": "Outcome data"}


def members() -> list[Document]:
    return [
        {
            "id": it,
            "investigator_id": it,
            "name": name,
            "role": "owner" if it == OWNER else "reviewer",
        }
        for it, name in REVIEWERS.items()
    ]


def settings() -> Document:
    """The fields of the generated project's document."""
    return {
        "members": members(),
        "searches": [{"id": it, "name": name} for it, name in _SEARCHES.items()],
        "questions": [{"id": it, "version": 1, "text": text} for it, text in _QUESTIONS.items()],
        "stages": [
            {"id": it, "name": name, "questions": list(_QUESTIONS)} for it, name in _STAGES.items()
        ],
    }


def studies(project_id: str, count: int, rng: Random) -> Iterator[Document]:
    """Studies of the generated project, part of the way through their review."""
    project = Project(settings())
    for number in range(count):
        study = new_study(project_id, number, rng.choices(list(_SEARCHES), (6, 3, 1))[0])
        for _ in range(rng.choice((0, 0, 0, 1, 1, 1, 1, 2, 4, 7, 10, 18))):
            if vote := _next_vote(project, study, rng):
                study["screenings"].append(vote)
            elif session := _next_session(project, study, rng):
                _save(study, session)
        yield study


def new_study(project_id: str, number: int, search_id: str = "update") -> Document:
    return {
        "_id": f"{project_id}-{number}",
        "project_id": project_id,
        "search_id": search_id,
        "title": f"Generated study {number + 1}",
        "screenings": [],
        "sessions": [],
    }


def next_command(project: Project, study: Study, rng: Random) -> Command | None:
    """What a simulated reviewer does next to a study. A decided study gets no further vote."""
    place = study["project_id"], study["_id"]
    if vote := _next_vote(project, study, rng):
        return commands.submit_vote(*place, vote["member_id"], vote["stage_id"], vote["decision"])
    if session := _next_session(project, study, rng):
        asked = [
            it
            for it in existing(project.stages.get(session["stage_id"])).questions
            if it in _VALUES
        ]
        write = commands.complete_session if session["completed"] else commands.start_session
        return write(
            *place,
            session["member_id"],
            session["stage_id"],
            [commands.Answer(it, rng.choice(_VALUES[it])) for it in asked],
            reconciliation=session["reconciliation"],
        )
    return None


def _next_vote(project: Project, study: Study, rng: Random) -> Document | None:
    cast = votes(study)
    if project.thresholds.sufficient(*tally(cast)) or not (member := _someone(rng, cast)):
        return None
    # Reviewers mostly agree, because the study itself is relevant or is not.
    is_relevant = Random(str(study["_id"])).random() < 0.4
    decision = "include" if is_relevant == (rng.random() < 0.88) else "exclude"
    return {"member_id": member, "stage_id": next(iter(project.stages)), "decision": decision}


def _next_session(project: Project, study: Study, rng: Random) -> Document | None:
    if project.thresholds.outcome(*tally(votes(study))) != "included":
        return None
    steps = (_stage_step(project, it, study, rng) for it in project.stages.values())
    return next(filter(None, steps), None)


def _stage_step(project: Project, stage: Stage, study: Study, rng: Random) -> Document | None:
    """Candidate sessions up to the target, then one reconciliation, each started and completed."""
    candidates, reconcilers = (it.get(stage.id, {}) for it in sessions(study))
    for reconciliation, held, wanted in (
        (False, candidates, project.target(stage)),
        (True, reconcilers, 1),
    ):
        place = {"stage_id": stage.id, "reconciliation": reconciliation}
        if unfinished := [
            it for it, completed in held.items() if not completed and it in REVIEWERS
        ]:
            return {**place, "member_id": unfinished[0], "completed": True}
        if len(held) < wanted and (member := _someone(rng, candidates)):
            return {**place, "member_id": member, "completed": False}
    return None


def _someone(rng: Random, busy: dict[str, Any]) -> str | None:
    free = {it: pace for it, pace in zip(REVIEWERS, _PACES, strict=True) if it not in busy}
    return rng.choices(list(free), list(free.values()))[0] if free else None


def _save(study: Document, session: Document) -> None:
    started = {**session, "completed": False}
    study["sessions"] = [*(it for it in study["sessions"] if it != started), session]
