"""Headline figures, derived from the other families' rows."""

from typing import Any

from truetally.core import Family, View
from truetally.review.families.annotation import STAGE_ANNOTATION, annotated
from truetally.review.families.reconciliation import DOMAIN_RECONCILIATION, stage_reconciliation
from truetally.review.families.scopes import ProjectContext, each_stage, existing, the_project
from truetally.review.families.screening import PROJECT_SCREENING, project_screening
from truetally.review.permissions import SCREENING_TOTALS, STAGE_TOTALS


def _percent(part: int, whole: int) -> float | None:
    """Rounded down, so that 100.0 means all."""
    return 1000 * part // whole / 10 if whole else None


def _project_summary(context: ProjectContext) -> dict[str, Any]:
    screening = project_screening(context)
    return {
        "studies": screening["total"],
        "searches": len(context.settings.visible_searches),
        "members": len(context.settings.members),
        "included": screening["included"],
        "excluded": screening["excluded"],
        "screening_percent": _percent(screening["sufficient"], screening["total"]),
    }


def _stage_summary(context: ProjectContext, stage_id: str) -> dict[str, Any]:
    stage = existing(context.settings.stages.get(stage_id))
    pool = stage_reconciliation(context.of(DOMAIN_RECONCILIATION), stage_id)["unexcluded"]
    return {
        "pool": pool["total"],
        "annotation_percent": _percent(annotated(context, stage, "unexcluded"), pool["total"]),
        "reconciliation_percent": _percent(pool["completed"], pool["total"]),
    }


DERIVED_SUMMARY = Family(
    "derived-summary",
    uses=[PROJECT_SCREENING, STAGE_ANNOTATION, DOMAIN_RECONCILIATION],
    views={
        "project": View(
            _project_summary,
            scopes=the_project,
            meaning="The project's size and how much of it is screened",
            permission=SCREENING_TOTALS,
        ),
        "stage:S": View(
            _stage_summary,
            scopes=each_stage,
            meaning="How much of a stage's unexcluded pool is annotated and reconciled",
            permission=STAGE_TOTALS,
        ),
    },
)
