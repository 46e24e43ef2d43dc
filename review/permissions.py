"""Who may read what. History asks with today's settings, about scopes that may be gone."""

from truetally.core import Access
from truetally.core.errors import InvalidSettings
from truetally.review.project import Project

MEMBERSHIP = "Any member"
SCREENING_TOTALS = "visibility.screening"
STAGE_TOTALS = "visibility.screening and visibility.annotation, as the stage overrides them"
SCREENING_ROWS = "The member; for others, visibility.screening_leaderboard"
STAGE_ROWS = "The member; for others, visibility.annotation_leaderboard, as the stage overrides it"

# By kind of scope, the settings that must all say "members".
_NEEDS = {
    "project": ("screening",),
    "stage": ("screening", "annotation"),
    "membership": ("screening_leaderboard",),
    "membership-stage": ("annotation_leaderboard",),
}
_NEEDS_ONLY_MEMBERSHIP = ("question-answers", "search-population")
_STAGE_ARGUMENT = {"stage": 0, "membership-stage": 1, "stage-question-version": 0}


def authorize(access: Access[Project]) -> bool:
    is_for_audit = access.action == "enter" or access.task == "audit"
    if is_for_audit and access.principal.claims.get("platform_admin") is True:
        return True
    try:
        standing = access.settings.standing(access.principal.subject)
    except InvalidSettings:
        # Naming the fault would tell a stranger that the project exists.
        return False
    if standing is None:
        return False
    if access.action == "read":
        return _may_read(access, standing.is_admin, standing.member_ids)
    if access.task == "export" and access.settings.shows_members("export"):
        return True
    return standing.is_admin or access.action == "enter"


def _may_read(access: Access[Project], is_admin: bool, own_ids: list[str]) -> bool:
    project, kind, stage = access.settings, access.kind, None
    if kind in _STAGE_ARGUMENT:
        stage = project.stages.get(access.arguments[_STAGE_ARGUMENT[kind]])
        if stage is None:
            # Its overrides went with it.
            return False
    if is_admin or access.metric in _NEEDS_ONLY_MEMBERSHIP:
        return True
    if kind in ("membership", "membership-stage") and access.arguments[0] in own_ids:
        return True
    return kind in _NEEDS and all(project.shows_members(it, stage) for it in _NEEDS[kind])
