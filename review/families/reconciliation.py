"""Reconciliation progress, of a stage and of each member in it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from truetally.core import Count, Family, View
from truetally.review.families.annotation import (
    STAGE_ANNOTATION,
    STATES,
    annotated,
    member_progress,
    of_class,
)
from truetally.review.families.scopes import (
    ProjectContext,
    each_member_and_stage,
    each_stage,
    existing,
)
from truetally.review.families.screening import PROJECT_SCREENING, class_totals
from truetally.review.permissions import STAGE_ROWS, STAGE_TOTALS
from truetally.review.project import Stage
from truetally.review.study import SESSION_FIELDS, VOTE_FIELDS, Study, Tally, sessions, tally, votes


def count_started(screening: Tally, stage: str, completed: bool, finished: int) -> Count:
    """Buckets are (includes, excludes, state, completed candidate sessions)."""
    return Count((*screening, STATES[completed], finished), row=(stage,))


def count_reconciler(screening: Tally, stage: str, member: str, completed: bool) -> Count:
    return Count((*screening, STATES[completed], 0), row=(stage, member))


def count_candidate(screening: Tally, stage: str, member: str, finished: int) -> Count:
    """The member annotated a study that may await reconciliation, and may be barred from that."""
    return Count((*screening, "candidate", finished), row=(stage, member))


def _count_reconciliations(study: Study) -> Iterator[Count]:
    candidates, reconcilers = sessions(study)
    if not (candidates or reconcilers):
        return
    screening = tally(votes(study))
    for stage, members in reconcilers.items():
        finished = sum(candidates.get(stage, {}).values())
        yield count_started(screening, stage, any(members.values()), finished)
        for member, completed in members.items():
            yield count_reconciler(screening, stage, member, completed)
    for stage, members in candidates.items():
        if stage not in reconcilers and (finished := sum(members.values())):
            for member in members:
                yield count_candidate(screening, stage, member, finished)


def _stage_class(
    context: ProjectContext, stage: Stage, study_class: str, total: int
) -> dict[str, int]:
    target = context.settings.target(stage)
    available = annotated(context, stage, study_class)
    started: Counter[str] = Counter()
    for (state, finished), studies in of_class(context, study_class, stage).items():
        started[state] += studies
        if finished >= target:
            available -= studies
    return {
        "total": total,
        "not_ready": total - available - started.total(),
        "available": available,
        "in_progress": started["in_progress"],
        "completed": started["completed"],
        "started": started.total(),
    }


def stage_reconciliation(context: ProjectContext, stage_id: str) -> dict[str, dict[str, int]]:
    stage = existing(context.settings.stages.get(stage_id))
    return {
        study_class: _stage_class(context, stage, study_class, total)
        for study_class, total in class_totals(context, stage).items()
    }


def _member_reconciliation(
    context: ProjectContext, member_id: str, stage_id: str
) -> dict[str, Any]:
    member = existing(context.settings.members.get(member_id))
    stage = existing(context.settings.stages.get(stage_id))
    target = context.settings.target(stage)
    values: dict[str, Any] = {"investigator_id": member.investigator_id}
    for study_class, in_stage in stage_reconciliation(context, stage_id).items():
        available = in_stage["available"]
        states: Counter[str] = Counter()
        touched = of_class(context, study_class, stage, member_id)
        for (state, finished), studies in touched.items():
            states[state] += studies
            if state == "candidate" and finished >= target and not stage.self_reconciliation:
                available -= studies
        values[study_class] = member_progress(in_stage["total"], states, available)
    return values


DOMAIN_RECONCILIATION = Family(
    "domain-reconciliation",
    footprint=VOTE_FIELDS + SESSION_FIELDS,
    classify=_count_reconciliations,
    uses=[PROJECT_SCREENING, STAGE_ANNOTATION],
    views={
        "stage:S": View(
            stage_reconciliation,
            scopes=each_stage,
            meaning="Studies of each class by how far their reconciliation in a stage has come",
            permission=STAGE_TOTALS,
        ),
        "membership-stage:M:S": View(
            _member_reconciliation,
            scopes=each_member_and_stage,
            meaning="Studies of each class that a member has reconciled, or can, in a stage",
            permission=STAGE_ROWS,
        ),
    },
)
