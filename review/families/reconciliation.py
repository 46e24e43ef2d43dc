"""Reconciliation progress, of a stage and of each member in it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from truetally.core import Count, Family, View
from truetally.review.families.annotation import (
    STAGE_ANNOTATION,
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
from truetally.review.study import SESSION_FIELDS, VOTE_FIELDS, Study, sessions, tally, votes


def _count_reconciliations(study: Study) -> Iterator[Count]:
    """Buckets are (includes, excludes, state, completed candidate sessions).

    A member's row also has the state "candidate": the member annotated a study that may be
    waiting for reconciliation, and so may be barred from it.
    """
    candidates, reconcilers = sessions(study)
    screening = tally(votes(study)) if candidates or reconcilers else ()
    for stage, members in reconcilers.items():
        finished = sum(candidates.get(stage, {}).values())
        state = "completed" if any(members.values()) else "in_progress"
        yield Count((*screening, state, finished), row=(stage,))
        for member, completed in members.items():
            state = "completed" if completed else "in_progress"
            yield Count((*screening, state, 0), row=(stage, member))
    for stage, members in candidates.items():
        if stage not in reconcilers and (finished := sum(members.values())):
            for member in members:
                yield Count((*screening, "candidate", finished), row=(stage, member))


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
