"""Breaks studies into votes, seats and questions in the server, for recounts.

Hardly two studies are alike, but their parts are. The expressions are the twins of `review.study`
for a study with no repeated entry. Ids and decisions are checked here, once for each distinct part.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from truetally.core import Breakdown, Count, Unclassified
from truetally.core.breakdown import FamilyCounts
from truetally.review.families.annotation import (
    MEMBERSHIP_STAGE_ANNOTATION,
    STAGE_ANNOTATION,
    count_profile,
    count_reserved,
    count_slot,
)
from truetally.review.families.questions import QUESTION_ANSWERS, count_answers
from truetally.review.families.reconciliation import (
    DOMAIN_RECONCILIATION,
    count_candidate,
    count_reconciler,
    count_started,
)
from truetally.review.families.screening import MEMBERSHIP_SCREENING, PROJECT_SCREENING, count_vote
from truetally.review.families.searches import SEARCH_POPULATION, count_study
from truetally.review.study import checked_decision, identifier

Expression = dict[str, Any]
# Gives an id as the classifiers would get it.
Spelling = Callable[[object], object]

# Sorting entries by stage or by question takes quadratic time, so longer arrays are left whole.
_MOST_ENTRIES = 64


def _entries(array: str) -> Expression:
    return {"$ifNull": [f"${array}", []]}


def _map(array: Any, expression: Any, name: str = "this") -> Expression:
    return {"$map": {"input": array, "as": name, "in": expression}}


def _where(array: Any, condition: Any) -> Expression:
    return {"$filter": {"input": array, "cond": condition}}


def _let(variables: Expression, expression: Any) -> Expression:
    return {"$let": {"vars": variables, "in": expression}}


def _is_array(array: str, *conditions: Any) -> Expression:
    """Unlike `$and`, a `$cond` is sure not to evaluate the conditions for anything else."""
    return {"$cond": [{"$isArray": _entries(array)}, {"$and": list(conditions)}, False]}


def _is_short(array: str) -> Expression:
    return {"$lte": [{"$size": _entries(array)}, _MOST_ENTRIES]}


def _are_distinct(array: str, keys: Any) -> Expression:
    return {"$eq": [{"$size": _entries(array)}, {"$size": {"$setUnion": [keys]}}]}


def _are_flags(path: str) -> Expression:
    return {"$setIsSubset": [_entries(path), [True, False, None]]}


def _is_set(flag: str) -> Expression:
    return {"$eq": [f"$$this.{flag}", True]}


_HAS_PLAIN_VOTES = _is_array(
    "screenings", _are_distinct("screenings", _entries("screenings.member_id"))
)
_TALLY = {
    "includes": {"$size": _where(_entries("screenings.decision"), {"$eq": ["$$this", "include"]})},
    "votes": {"$size": _entries("screenings")},
}
_SCREENING = "$$includes", "$$votes"

_VOTE = [*_SCREENING, "vote", "$$this.member_id", "$$this.decision"]
_VOTE_PARTS = _let(
    _TALLY, {"$concatArrays": [[[*_SCREENING, "study"]], _map(_entries("screenings"), _VOTE)]}
)

_SESSION_KEY = ["$$this.stage_id", "$$this.member_id", _is_set("reconciliation")]
_HAS_PLAIN_SEATS = {
    "$and": [
        _HAS_PLAIN_VOTES,
        _is_array("reservations", _is_short("reservations")),
        _is_array(
            "sessions",
            _is_short("sessions"),
            _are_distinct("sessions", _map(_entries("sessions"), _SESSION_KEY)),
            _are_flags("sessions.completed"),
            _are_flags("sessions.reconciliation"),
        ),
    ]
}


def _seats_in_stage() -> Expression:
    def part(kind: str, *values: Any) -> list[Any]:
        return [*_SCREENING, "$$stage", kind, *values]

    is_here, member = {"$eq": ["$$this.stage_id", "$$stage"]}, "$$this.member_id"
    is_done, is_reconciler = _is_set("completed"), _is_set("reconciliation")
    sessions = {
        "candidates": _where(_entries("sessions"), {"$and": [is_here, {"$not": is_reconciler}]}),
        "reconcilers": _where(_entries("sessions"), {"$and": [is_reconciler, is_here]}),
    }
    holders = _map(_where(_entries("reservations"), is_here), member)
    derived = {
        "waiting": {"$setDifference": [holders, "$$candidates.member_id"]},
        "finished": {"$size": _where("$$candidates", is_done)},
    }
    slots = [{"$size": "$$candidates"}, {"$size": "$$waiting"}]
    # Null if nobody reconciles, and otherwise whether anybody has completed that.
    is_reconciled = {"$max": _map("$$reconcilers", is_done)}
    barred = {
        "$cond": [{"$and": ["$$finished", {"$eq": ["$$reconcilers", []]}]}, "$$candidates", []]
    }
    parts = [
        [part("stage", slots, "$$finished", is_reconciled)],
        _map("$$candidates", part("slot", slots, member, is_done)),
        _map("$$waiting", part("slot", slots, "$$this", None)),
        _map("$$reconcilers", part("reconciler", member, is_done)),
        _map(barred, part("candidate", member, "$$finished")),
    ]
    return _let(sessions, _let(derived, {"$concatArrays": parts}))


_STAGES = {
    "$setUnion": [_map(_entries(it), "$$this.stage_id") for it in ("sessions", "reservations")]
}
_SEAT_PARTS = _let(
    _TALLY,
    {
        "$reduce": {
            "input": _map(_STAGES, _seats_in_stage(), "stage"),
            "initialValue": [],
            "in": {"$concatArrays": ["$$value", "$$this"]},
        }
    },
)

_ANSWER_FIELDS = "question_id", "stage_id", "version", "suppressed"
_ANSWERS = _map(_entries("answers"), [f"$$this.{it}" for it in _ANSWER_FIELDS])
_QUESTION_PARTS = _let(
    {"answers": _ANSWERS},
    _map(
        {"$setUnion": [_map("$$answers", {"$first": "$$this"})]},
        _where("$$answers", {"$eq": [{"$first": "$$this"}, "$$question"]}),
        "question",
    ),
)


def _checked_id(spell: Spelling, value: object) -> str:
    text = identifier(spell(value), "an id")
    # Invalid UTF-8 is decoded with backslashes, so two ids that the server keeps apart may be one.
    if "\\" in text:
        raise Unclassified("an id")
    return text


def _count_vote_part(spell: Spelling, search_id: object, part: list[Any]) -> FamilyCounts:
    includes, votes, kind, *vote = part
    tally = includes, votes - includes
    if kind == "study":
        yield PROJECT_SCREENING, [Count(tally)]
        yield SEARCH_POPULATION, count_study({"search_id": spell(search_id)})
    else:
        member, decision = _checked_id(spell, vote[0]), checked_decision(vote[1])
        yield MEMBERSHIP_SCREENING, [count_vote(tally, member, decision)]


def _count_seat_part(spell: Spelling, search_id: object, part: list[Any]) -> FamilyCounts:
    includes, votes, stage_id, *seat = part
    place = (includes, votes - includes), _checked_id(spell, stage_id)
    match seat:
        case "slot", slots, member, completed:
            count = count_slot(*place, slots, _checked_id(spell, member), completed)
            yield MEMBERSHIP_STAGE_ANNOTATION, [count]
        case "candidate", member, finished:
            count = count_candidate(*place, _checked_id(spell, member), finished)
            yield DOMAIN_RECONCILIATION, [count]
        case "reconciler", member, completed:
            count = count_reconciler(*place, _checked_id(spell, member), completed)
            yield DOMAIN_RECONCILIATION, [count]
        case "stage", (working, waiting), finished, is_reconciled:
            if working:
                yield STAGE_ANNOTATION, [count_profile(*place, working, finished)]
            if waiting:
                yield MEMBERSHIP_STAGE_ANNOTATION, [count_reserved(*place, (working, waiting))]
            if is_reconciled is not None:
                yield DOMAIN_RECONCILIATION, [count_started(*place, is_reconciled, finished)]


def _count_question_part(spell: Spelling, search_id: object, part: list[Any]) -> FamilyCounts:
    answers = [
        dict(zip(_ANSWER_FIELDS, (_checked_id(spell, question), spell(stage), *rest), strict=True))
        for question, stage, *rest in part
    ]
    yield QUESTION_ANSWERS, count_answers({"answers": answers})


def breakdowns(spell: Spelling = lambda value: value) -> list[Breakdown]:
    """The quickest comes first, since they run together and are read in order."""
    return [
        Breakdown(
            [PROJECT_SCREENING, MEMBERSHIP_SCREENING, SEARCH_POPULATION],
            when=_HAS_PLAIN_VOTES,
            parts=_VOTE_PARTS,
            count=partial(_count_vote_part, spell),
        ),
        Breakdown(
            [QUESTION_ANSWERS],
            arrays=["answers"],
            when=_is_array("answers", _is_short("answers")),
            parts=_QUESTION_PARTS,
            count=partial(_count_question_part, spell),
        ),
        Breakdown(
            [STAGE_ANNOTATION, MEMBERSHIP_STAGE_ANNOTATION, DOMAIN_RECONCILIATION],
            arrays=["sessions", "reservations"],
            when=_HAS_PLAIN_SEATS,
            parts=_SEAT_PARTS,
            count=partial(_count_seat_part, spell),
        ),
    ]
