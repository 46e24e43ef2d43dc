"""Candidate sessions and, with `reconciliation=True`, reconciliation sessions.

`answers` replace the session's answers to current question versions; None leaves them alone.
No command starts a candidate session on a full study.
"""

from typing import Any

from truetally.core import Command, Decision
from truetally.core.errors import InvalidCommand
from truetally.review.commands.answers import Answers, checked_answers, of_session, with_answers
from truetally.review.commands.edits import QUESTIONS, Found, Seat, last, put, without
from truetally.review.commands.slots import THRESHOLDS, require_in_stage, require_slot

_OUTCOMES = {"start": "started", "save": "saved", "complete": "completed", "delete": "deleted"}


def start_session(
    project_id: str,
    study_id: Any,
    member_id: str,
    stage_id: str,
    answers: Answers | None = None,
    *,
    reconciliation: bool = False,
) -> Command:
    """Refuses a member who already has the session."""
    return _write("start", Seat(project_id, study_id, member_id, stage_id), answers, reconciliation)


def save_session(
    project_id: str,
    study_id: Any,
    member_id: str,
    stage_id: str,
    answers: Answers | None = None,
    *,
    reconciliation: bool = False,
) -> Command:
    """Leaves the session in progress: it starts a missing one and reopens a completed one."""
    return _write("save", Seat(project_id, study_id, member_id, stage_id), answers, reconciliation)


def complete_session(
    project_id: str,
    study_id: Any,
    member_id: str,
    stage_id: str,
    answers: Answers | None = None,
    *,
    reconciliation: bool = False,
) -> Command:
    """Leaves the session completed, whether or not it was started."""
    seat = Seat(project_id, study_id, member_id, stage_id)
    return _write("complete", seat, answers, reconciliation)


def delete_session(
    project_id: str, study_id: Any, member_id: str, stage_id: str, *, reconciliation: bool = False
) -> Command:
    """Deletes its answers too, of every version."""
    seat = Seat(project_id, study_id, member_id, stage_id)
    own = of_session(seat, reconciliation)

    def edit(found: Found) -> Decision:
        if not last(found.study, "sessions", own):
            raise seat.lacks("reconciliation session" if reconciliation else "candidate session")
        study = without(without(found.study, "sessions", own), "answers", own)
        return Decision(study, _reason("delete", reconciliation))

    return seat.command("delete-session", {"reconciliation": reconciliation}, edit)


def _reason(verb: str, reconciliation: bool) -> str:
    subject = "domain-reconciliation" if reconciliation else "annotation-session"
    return f"{subject}-{_OUTCOMES[verb]}"


def _write(verb: str, seat: Seat, answers: Answers | None, reconciliation: bool) -> Command:
    own = of_session(seat, reconciliation)
    given = None if answers is None else checked_answers(answers)
    session = {**seat.fields(), "completed": verb == "complete", "reconciliation": reconciliation}

    def edit(found: Found) -> Decision:
        seat.stage(found.project)
        if not last(found.study, "sessions", own):
            require_in_stage(found, seat)
            if not reconciliation:
                require_slot(found, seat)
        elif verb == "start":
            raise InvalidCommand(
                f"Member {seat.member_id!r:.80} has started this session. Save or complete it."
            )
        study = found.study if given is None else with_answers(found, seat, reconciliation, given)
        return Decision(put(study, "sessions", own, session), _reason(verb, reconciliation))

    content = {
        "reconciliation": reconciliation,
        "answers": None if given is None else [answer._asdict() for answer in given],
    }
    wanted = THRESHOLDS if given is None else THRESHOLDS | QUESTIONS
    return seat.command(f"{verb}-session", content, edit, wanted, reads_flags=not reconciliation)
