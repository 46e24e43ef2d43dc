"""Screening progress, of the project and of each member."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from truetally.core import Count, Family, View
from truetally.core.keys import Key
from truetally.review.families.scopes import ProjectContext, each_member, existing, the_project
from truetally.review.permissions import SCREENING_ROWS, SCREENING_TOTALS
from truetally.review.project import Project, Stage
from truetally.review.study import VOTE_FIELDS, Study, Tally, tally, votes


def count_vote(screening: Tally, member: str, decision: str) -> Count:
    return Count((*screening, decision), row=(member,))


def _count_study(study: Study) -> Iterator[Count]:
    yield Count(tally(votes(study)))


def _count_voters(study: Study) -> Iterator[Count]:
    decisions = votes(study)
    screening = tally(decisions)
    for member, decision in decisions.items():
        yield count_vote(screening, member, decision)


def project_screening(context: ProjectContext) -> dict[str, Any]:
    return context.of(PROJECT_SCREENING).derive(_screening_progress)


def _screening_progress(profiles: Counter[Key], project: Project) -> dict[str, Any]:
    thresholds = project.thresholds
    outcomes: Counter[str] = Counter()
    overscreened: Counter[str] = Counter()
    conflicted = 0
    for (includes, excludes), studies in profiles.items():
        outcome = thresholds.outcome(includes, excludes)
        outcomes[outcome] += studies
        if thresholds.overscreened(includes, excludes):
            overscreened[outcome] += studies
        if outcome == "undecided" and includes and excludes:
            conflicted += studies
    return {
        "total": profiles.total(),
        "started": profiles.total() - profiles[0, 0],
        "not_started": profiles[0, 0],
        "sufficient": outcomes["included"] + outcomes["excluded"],
        "insufficient": outcomes["undecided"],
        "included": outcomes["included"],
        "excluded": outcomes["excluded"],
        "conflicted": conflicted,
        "overscreened": overscreened.total(),
        "overscreened_included": overscreened["included"],
        "overscreened_excluded": overscreened["excluded"],
        "overscreened_undecided": overscreened["undecided"],
        "profiles": list_profiles(profiles, "includes", "excludes"),
    }


def list_profiles(studies: Counter[Any], *names: str) -> list[dict[str, Any]]:
    return [
        dict(zip(names, key, strict=True), studies=count)
        for key, count in sorted(studies.items())
        if count
    ]


def _by_class(row: Counter[Key], project: Project) -> dict[str, Counter[Key]]:
    """Splits a row by the (includes, excludes) that its buckets start with, and drops those."""
    classes: dict[str, Counter[Key]] = {"unexcluded": Counter(), "excluded": Counter()}
    for bucket, studies in row.items():
        classes[project.class_of(bucket[0], bucket[1])][bucket[2:]] += studies
    return classes


def _included_by_class(row: Counter[Key], project: Project) -> dict[str, Counter[Key]]:
    outcome = project.thresholds.outcome
    included = {bucket: n for bucket, n in row.items() if outcome(*bucket[:2]) == "included"}
    return _by_class(Counter(included), project)


def classes_in(context: ProjectContext, stage: Stage, *row: str) -> dict[str, Counter[Key]]:
    """A row by class, over the studies that the stage takes."""
    return context.derive(_included_by_class if stage.included_only else _by_class, *row)


def class_totals(context: ProjectContext, stage: Stage) -> dict[str, int]:
    return {name: it[()] for name, it in classes_in(context.of(PROJECT_SCREENING), stage).items()}


def _reviewer_screening(context: ProjectContext, member_id: str) -> dict[str, Any]:
    member = existing(context.settings.members.get(member_id))
    sufficient = context.settings.thresholds.sufficient
    everything = context.of(PROJECT_SCREENING).row()
    screened = context.of(MEMBERSHIP_SCREENING).row(member_id)
    decided, decided_and_screened = (
        sum(studies for bucket, studies in row.items() if sufficient(*bucket[:2]))
        for row in (everything, screened)
    )
    unavailable = decided - decided_and_screened
    return {
        "investigator_id": member.investigator_id,
        "total": everything.total(),
        "screened": screened.total(),
        "available": everything.total() - screened.total() - unavailable,
        "unavailable": unavailable,
    }


def _membership_screening(context: ProjectContext, member_id: str) -> dict[str, Any]:
    min_votes = context.settings.thresholds.min_votes
    decisions: Counter[str] = Counter()
    profiles: Counter[tuple[str, bool]] = Counter()
    for (includes, excludes, decision), studies in context.row(member_id).items():
        decisions[decision] += studies
        profiles[decision, includes + excludes >= min_votes] += studies
    return {
        **_reviewer_screening(context, member_id),
        "included": decisions["include"],
        "excluded": decisions["exclude"],
        "profiles": list_profiles(profiles, "decision", "enough_votes"),
    }


PROJECT_SCREENING: Family = Family(
    "project-screening",
    footprint=VOTE_FIELDS,
    classify=_count_study,
    views={
        "project": View(
            project_screening,
            scopes=the_project,
            meaning="Studies by screening outcome and by their numbers of votes",
            permission=SCREENING_TOTALS,
        )
    },
)

MEMBERSHIP_SCREENING: Family = Family(
    "membership-screening",
    footprint=VOTE_FIELDS,
    classify=_count_voters,
    uses=[PROJECT_SCREENING],
    views={
        "membership:M": View(
            _membership_screening,
            scopes=each_member,
            meaning="A member's screening progress, with the member's own decisions",
            permission=SCREENING_ROWS,
        )
    },
)

REVIEWER_SCREENING = Family(
    "reviewer-screening",
    uses=[PROJECT_SCREENING, MEMBERSHIP_SCREENING],
    views={
        "membership:M": View(
            _reviewer_screening,
            scopes=each_member,
            meaning="Studies that a member has screened, can still screen, or need not",
            permission=SCREENING_ROWS,
        )
    },
)
