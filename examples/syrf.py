"""The review's statistics over a platform in .NET: PascalCase, legacy GUIDs, numeric enums."""

from uuid import UUID

from truetally.core import Tenant
from truetally.review.platform import each, platform_catalogue


def named(number, *names):
    """An enum's name. A number that has none is passed on, and so is never guessed at."""
    cases = [{"case": {"$eq": [number, it]}, "then": name} for it, name in enumerate(names)]
    return {"$switch": {"branches": cases, "default": number}}


WHO_AND_WHERE = {"member_id": "$$this.MemberId", "stage_id": "$$this.StageId"}

STUDY = {
    "search_id": "$SystematicSearchId",
    "screenings": each(
        "$ScreeningInfo.Screenings",
        member_id="$$this.MemberId",
        decision=named("$$this.Decision", "exclude", "include"),
    ),
    "sessions": each(
        "$ExtractionInfo.Sessions",
        **WHO_AND_WHERE,
        completed=named("$$this.Status", False, True),
        reconciliation="$$this.Reconciliation",
    ),
    "reservations": each("$Reservations", **WHO_AND_WHERE),
    "answers": each(
        "$ExtractionInfo.Annotations",
        stage_id="$$this.StageId",
        question_id="$$this.QuestionId",
        version="$$this.QuestionVersion",
        suppressed="$$this.Suppressed",
    ),
}

PROJECT = {
    "name": "$Name",
    "deleted_at": "$DeletedAt",
    "screening.min_votes": "$AgreementThreshold.NumberScreened",
    "screening.min_agreement": "$AgreementThreshold.Ratio",
    "members": each(
        "$Memberships",
        id="$$this._id",
        investigator_id="$$this.InvestigatorId",
        name="$$this.Name",
        role=named("$$this.Role", "reviewer", "admin", "owner"),
        active="$$this.Active",
    ),
    "searches": each(
        "$SystematicSearches",
        id="$$this._id",
        name="$$this.Name",
        state=named("$$this.State", "visible", "importing", "deleted"),
    ),
    "questions": each(
        "$AnnotationQuestions", id="$$this._id", text="$$this.Question", version="$$this.Version"
    ),
    "stages": each(
        "$Stages",
        id="$$this._id",
        name="$$this.Name",
        active="$$this.Active",
        mode=named("$$this.ReviewMode", "both", "screening", "annotation"),
        session_target="$$this.SessionCountTarget",
        hide_excluded="$$this.HideExcluded",
        questions="$$this.AnnotationQuestions",
    ),
}

SYRF = platform_catalogue(
    "syrf",
    studies="pmStudy",
    projects="pmProject",
    project_id=Tenant("ProjectId", UUID, uuid_representation="csharpLegacy"),
    study_stages=[{"$project": STUDY}],
    project_stages=[{"$project": PROJECT}],
)
