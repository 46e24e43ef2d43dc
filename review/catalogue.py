"""The catalogue's one declaration."""

from collections.abc import Iterator
from pathlib import Path

from truetally.core import Catalogue, Selection, Settings, Tenant, scope_of
from truetally.review.breakdowns import breakdowns
from truetally.review.families.annotation import (
    MEMBERSHIP_STAGE_ANNOTATION,
    REVIEWER_ANNOTATION,
    STAGE_ANNOTATION,
)
from truetally.review.families.questions import QUESTION_ANSWERS
from truetally.review.families.reconciliation import DOMAIN_RECONCILIATION
from truetally.review.families.screening import (
    MEMBERSHIP_SCREENING,
    PROJECT_SCREENING,
    REVIEWER_SCREENING,
)
from truetally.review.families.searches import SEARCH_POPULATION
from truetally.review.families.summary import DERIVED_SUMMARY
from truetally.review.permissions import authorize
from truetally.review.project import Project
from truetally.review.recovery import OPERATIONS
from truetally.review.references import REFERENCES


def overview(project: Project) -> Iterator[Selection]:
    for family in (DERIVED_SUMMARY, PROJECT_SCREENING, SEARCH_POPULATION):
        yield Selection(family.name, "project")
    for stage_id in project.stages:
        for family in (STAGE_ANNOTATION, DOMAIN_RECONCILIATION, DERIVED_SUMMARY):
            yield Selection(family.name, scope_of("stage", [stage_id]))


CATALOGUE = Catalogue(
    "review",
    collection="studies",
    tenant=Tenant("project_id", noun="project", holding_key="deleted_from"),
    partition="search_id",
    settings=Settings(
        "projects",
        Project,
        hidden=lambda project: project.hidden_searches,
        deleted=lambda project: project.deleted,
        labels=Project.labels,
        references=REFERENCES,
    ),
    families=[
        PROJECT_SCREENING,
        REVIEWER_SCREENING,
        MEMBERSHIP_SCREENING,
        STAGE_ANNOTATION,
        MEMBERSHIP_STAGE_ANNOTATION,
        REVIEWER_ANNOTATION,
        DOMAIN_RECONCILIATION,
        QUESTION_ANSWERS,
        SEARCH_POPULATION,
        DERIVED_SUMMARY,
    ],
    breakdowns=breakdowns(),
    authorize=authorize,
    flags=("tracking",),
    overview=overview,
    page=Path(__file__).with_name("dashboard.js"),
    operations=OPERATIONS,
)
