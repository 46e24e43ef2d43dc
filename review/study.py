"""Reads the arrays of a study, and refuses what fits no bucket.

This is classifier code: editing a function rebuilds the families that reach it.
"""

from collections.abc import Mapping
from typing import Any

from truetally.core import Unclassified

Study = Mapping[str, Any]
# By stage, then by member: whether the session is completed.
Sessions = dict[str, dict[str, bool]]
# (includes, excludes)
Tally = tuple[int, int]

VOTE_FIELDS = ("screenings.member_id", "screenings.decision")
SESSION_FIELDS = (
    "sessions.member_id",
    "sessions.stage_id",
    "sessions.completed",
    "sessions.reconciliation",
)
RESERVATION_FIELDS = ("reservations.member_id", "reservations.stage_id")
ANSWER_FIELDS = ("answers.stage_id", "answers.question_id", "answers.version", "answers.suppressed")
DECISIONS = ("include", "exclude")


def entries(study: Study, array: str) -> list[dict[str, Any]]:
    found = study.get(array)
    if found is None:
        return []
    if not isinstance(found, list):
        raise Unclassified(array)
    for entry in found:
        if not isinstance(entry, dict):
            raise Unclassified(array)
    return found


def identifier(value: object, field: str) -> str:
    if type(value) is not str:
        raise Unclassified(field)
    return value


def flag(value: object, field: str) -> bool:
    if value is not None and type(value) is not bool:
        raise Unclassified(field)
    return value is True


def checked_decision(value: object) -> str:
    if type(value) is not str or value not in DECISIONS:
        raise Unclassified("screenings.decision")
    return value


def votes(study: Study) -> dict[str, Any]:
    """Each member's last decision."""
    decisions = {}
    for vote in entries(study, "screenings"):
        decisions[identifier(vote.get("member_id"), "screenings.member_id")] = vote.get("decision")
    for decision in decisions.values():
        checked_decision(decision)
    return decisions


def tally(decisions: Mapping[str, str]) -> Tally:
    includes = list(decisions.values()).count("include")
    return includes, len(decisions) - includes


def sessions(study: Study) -> tuple[Sessions, Sessions]:
    """The candidate sessions and the reconciliation sessions. Of repeats, the last counts."""
    kinds: tuple[Sessions, Sessions] = {}, {}
    is_plain = True
    for session in entries(study, "sessions"):
        kind = kinds[flag(session.get("reconciliation"), "sessions.reconciliation")]
        members = kind.setdefault(identifier(session.get("stage_id"), "sessions.stage_id"), {})
        completed: Any = session.get("completed")
        members[identifier(session.get("member_id"), "sessions.member_id")] = completed
        is_plain = is_plain and type(completed) is bool
    for members in () if is_plain else (*kinds[0].values(), *kinds[1].values()):
        members.update({it: flag(done, "sessions.completed") for it, done in members.items()})
    return kinds


def reservations(study: Study) -> dict[str, list[str]]:
    """By stage, the distinct members who hold one, sorted."""
    holders: dict[str, set[str]] = {}
    for reservation in entries(study, "reservations"):
        stage = identifier(reservation.get("stage_id"), "reservations.stage_id")
        member = identifier(reservation.get("member_id"), "reservations.member_id")
        holders.setdefault(stage, set()).add(member)
    return {stage: sorted(members) for stage, members in holders.items()}
