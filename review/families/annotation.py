"""Annotation progress, of a stage and of each member in it.

Every bucket starts with the study's (includes, excludes), from which a view derives its class.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from truetally.core import Count, Family, View
from truetally.core.keys import Key
from truetally.review.families.scopes import (
    ProjectContext,
    each_member_and_stage,
    each_stage,
    existing,
)
from truetally.review.families.screening import (
    PROJECT_SCREENING,
    class_totals,
    classes_in,
    list_profiles,
)
from truetally.review.permissions import STAGE_ROWS, STAGE_TOTALS
from truetally.review.project import Stage
from truetally.review.study import (
    RESERVATION_FIELDS,
    SESSION_FIELDS,
    VOTE_FIELDS,
    Study,
    Tally,
    reservations,
    sessions,
    tally,
    votes,
)

# By whether a member's session is completed, or None for a reservation alone.
STATES = {True: "completed", False: "in_progress", None: "reserved"}
# (members with a session, members with only a reservation)
Slots = tuple[int, int]


def count_profile(screening: Tally, stage: str, working: int, completed: int) -> Count:
    return Count((*screening, completed, working - completed), row=(stage,))


def count_reserved(screening: Tally, stage: str, slots: Slots) -> Count:
    """Only for a study with a reservation alone. `stage-annotation` has the rest."""
    return Count((*screening, *slots), row=(stage,))


def count_slot(
    screening: Tally, stage: str, slots: Slots, member: str, completed: bool | None
) -> Count:
    return Count((*screening, *slots, STATES[completed]), row=(stage, member))


def _count_sessions(study: Study) -> Iterator[Count]:
    candidates, _ = sessions(study)
    if not candidates:
        return
    screening = tally(votes(study))
    for stage, members in candidates.items():
        yield count_profile(screening, stage, len(members), sum(members.values()))


def _count_slots(study: Study) -> Iterator[Count]:
    candidates, _ = sessions(study)
    holders = reservations(study)
    if not (candidates or holders):
        return
    screening = tally(votes(study))
    for stage in candidates | holders:
        working = candidates.get(stage, {})
        waiting = [member for member in holders.get(stage, ()) if member not in working]
        slots = len(working), len(waiting)
        if waiting:
            yield count_reserved(screening, stage, slots)
        for member in waiting:
            yield count_slot(screening, stage, slots, member, None)
        for member, completed in working.items():
            yield count_slot(screening, stage, slots, member, completed)


def of_class(context: ProjectContext, study_class: str, stage: Stage, *member: str) -> Counter[Key]:
    """One class's buckets in the stage's row or a member's, without (includes, excludes)."""
    return classes_in(context, stage, stage.id, *member)[study_class]


def annotated(context: ProjectContext, stage: Stage, study_class: str) -> int:
    """The studies whose completed candidate sessions have reached the target."""
    target = context.settings.target(stage)
    profiles = of_class(context.of(STAGE_ANNOTATION), study_class, stage)
    return sum(studies for (completed, _), studies in profiles.items() if completed >= target)


def _stage_annotation(context: ProjectContext, stage_id: str) -> dict[str, Any]:
    stage = existing(context.settings.stages.get(stage_id))
    target = context.settings.target(stage)
    values: dict[str, Any] = {"target": target}
    for study_class, total in class_totals(context, stage).items():
        profiles = of_class(context, study_class, stage).copy()
        started, completed = profiles.total(), annotated(context, stage, study_class)
        profiles[0, 0] = total - started
        values[study_class] = {
            "total": total,
            "not_started": total - started,
            "in_progress": started - completed,
            "completed": completed,
            "over_annotated": sum(n for profile, n in profiles.items() if sum(profile) > target),
            "profiles": list_profiles(profiles, "completed", "in_progress"),
        }
    return values


def _full(context: ProjectContext, stage: Stage, study_class: str) -> int:
    """The studies with no free slot."""
    target = context.settings.target(stage)
    profiles = of_class(context.of(STAGE_ANNOTATION), study_class, stage)
    full = sum(studies for profile, studies in profiles.items() if sum(profile) >= target)
    if "tracking" in context.flags:
        for (working, waiting), studies in of_class(context, study_class, stage).items():
            if working < target <= working + waiting:
                full += studies
    return full


def _member_class(
    context: ProjectContext, member_id: str, stage: Stage, study_class: str, total: int
) -> dict[str, int]:
    target, tracking = context.settings.target(stage), "tracking" in context.flags
    available = total - _full(context, stage, study_class)
    states: Counter[str] = Counter()
    touched = of_class(context, study_class, stage, member_id)
    for (working, waiting, state), studies in touched.items():
        states[state] += studies
        has_room = working + (waiting if tracking else 0) < target
        if state != "reserved" and has_room:
            available -= studies
        elif state == "reserved" and tracking and not has_room:
            available += studies
    return member_progress(total, states, available if stage.offers(study_class) else 0)


def member_progress(total: int, states: Counter[str], available: int) -> dict[str, int]:
    return {
        "total": total,
        "completed": states["completed"],
        "in_progress": states["in_progress"],
        "available": available,
        "unavailable": total - states["completed"] - states["in_progress"] - available,
    }


def _member_annotation(context: ProjectContext, member_id: str, stage_id: str) -> dict[str, Any]:
    member = existing(context.settings.members.get(member_id))
    stage = existing(context.settings.stages.get(stage_id))
    values: dict[str, Any] = {"investigator_id": member.investigator_id}
    for study_class, total in class_totals(context, stage).items():
        values[study_class] = _member_class(context, member_id, stage, study_class, total)
    return values


def _reviewer_annotation(context: ProjectContext, member_id: str, stage_id: str) -> dict[str, Any]:
    split = _member_annotation(context.of(MEMBERSHIP_STAGE_ANNOTATION), member_id, stage_id)
    stage = existing(context.settings.stages.get(stage_id))
    merged, excluded = Counter(split["unexcluded"]), split["excluded"]
    if stage.excluded_grouping == "with_unexcluded":
        merged.update(excluded)
    elif stage.excluded_grouping == "unavailable":
        merged.update(total=excluded["total"], unavailable=excluded["total"])
    limit = stage.max_in_progress
    return {
        "investigator_id": split["investigator_id"],
        **merged,
        "excluded": excluded if stage.excluded_grouping == "separate" else None,
        "at_capacity": limit is not None and merged["in_progress"] >= limit,
    }


STAGE_ANNOTATION: Family = Family(
    "stage-annotation",
    footprint=VOTE_FIELDS + SESSION_FIELDS,
    classify=_count_sessions,
    uses=[PROJECT_SCREENING],
    views={
        "stage:S": View(
            _stage_annotation,
            scopes=each_stage,
            meaning="Studies of each class by their candidate sessions in a stage",
            permission=STAGE_TOTALS,
        )
    },
)

MEMBERSHIP_STAGE_ANNOTATION: Family = Family(
    "membership-stage-annotation",
    footprint=VOTE_FIELDS + SESSION_FIELDS + RESERVATION_FIELDS,
    classify=_count_slots,
    uses=[PROJECT_SCREENING, STAGE_ANNOTATION],
    views={
        "membership-stage:M:S": View(
            _member_annotation,
            scopes=each_member_and_stage,
            meaning="Studies of each class that a member has annotated, or can, in a stage",
            permission=STAGE_ROWS,
        )
    },
)

REVIEWER_ANNOTATION = Family(
    "reviewer-annotation",
    uses=[PROJECT_SCREENING, STAGE_ANNOTATION, MEMBERSHIP_STAGE_ANNOTATION],
    views={
        "membership-stage:M:S": View(
            _reviewer_annotation,
            scopes=each_member_and_stage,
            meaning="A member's annotation progress, with the classes merged as the stage says",
            permission=STAGE_ROWS,
        )
    },
)
