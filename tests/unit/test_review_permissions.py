import pytest

from tests.support.pure import resolve
from truetally.core import Access, Principal
from truetally.review import CATALOGUE

CLOSED = {"screening": "admins", "annotation": "admins"}
BOARDS = {"screening_leaderboard": "members", "annotation_leaderboard": "members"}
SELECTIONS = {
    "screening": ["project-screening@project", "derived-summary@project"],
    "stage": [
        "stage-annotation@stage:s",
        "domain-reconciliation@stage:s",
        "derived-summary@stage:s",
    ],
    "peer-screening": ["reviewer-screening@membership:o", "membership-screening@membership:o"],
    "peer-stage": [
        "reviewer-annotation@membership-stage:o:s",
        "membership-stage-annotation@membership-stage:o:s",
        "domain-reconciliation@membership-stage:o:s",
    ],
    "always": [
        "membership-screening@membership:r",
        "reviewer-annotation@membership-stage:r:s",
        "domain-reconciliation@membership-stage:r:s",
        "search-population@project",
        "search-population@systematic-search:deleted-since",
        "question-answers@project-question:deleted-since",
        "question-answers@stage-question-version:s:deleted-since:1",
    ],
}


def project(visibility=None, override=None):
    return {
        "members": [
            {"id": "o", "investigator_id": "owner", "role": "owner"},
            {"id": "a", "investigator_id": "admin", "role": "admin"},
            {"id": "r", "investigator_id": "reviewer"},
            {"id": "t", "investigator_id": "misspelt", "role": "Admin"},
            {"id": "imported"},
        ],
        "stages": [{"id": "s", "visibility": override}],
        "visibility": visibility,
    }


def allows(document, subject, action, selection=None):
    question = ()
    if selection:
        target = resolve(selection)
        question = (target.metric.family.name, target.metric.kind, target.arguments)
    settings = CATALOGUE.settings.parse(document)
    return CATALOGUE.authorize(Access(Principal(subject), "p", settings, action, *question))


@pytest.mark.parametrize(
    ("visibility", "override", "readable"),
    [
        (None, None, "screening stage"),
        (CLOSED, None, ""),
        ({"screening": "admins"}, None, ""),
        ({"annotation": "admins"}, None, "screening"),
        ({"screening_leaderboard": "members"}, {}, "screening stage peer-screening"),
        ({**CLOSED, "annotation_leaderboard": "members"}, {}, "peer-stage"),
        (None, {"screening": "admins"}, "screening"),
        (CLOSED, {"annotation": "members"}, ""),
        (CLOSED, {"screening": "members", "annotation": "members"}, "stage"),
        (CLOSED, BOARDS, "peer-stage"),
        (BOARDS, {"annotation_leaderboard": "admins"}, "screening stage peer-screening"),
        (CLOSED, {"screening": None, "annotation": None}, ""),
        ({"screening": "Members", "screening_leaderboard": True}, None, ""),
        (BOARDS, {"annotation": "", "annotation_leaderboard": 0}, "screening peer-screening"),
    ],
)
def test_who_reads_what(visibility, override, readable):
    document = project(visibility, override)
    for group, selections in SELECTIONS.items():
        for selection in selections:
            wanted = group in ("always", *readable.split())
            assert allows(document, "reviewer", "read", selection) is wanted, selection
            assert allows(document, "admin", "read", selection) is True
            assert allows(document, "stranger", "read", selection) is False


@pytest.mark.parametrize(
    ("subject", "enters", "administers"),
    [
        ("owner", True, True),
        ("admin", True, True),
        ("reviewer", True, False),
        ("misspelt", True, False),
        ("r", False, False),
        ("", False, False),
        (None, False, False),
    ],
)
def test_members_enter_and_admins_administer(subject, enters, administers):
    assert allows(project(), subject, "enter") is enters
    assert allows(project(), subject, "administer") is administers


@pytest.mark.parametrize("subject", ["owner", "reviewer"])
@pytest.mark.parametrize(
    "selection",
    [
        "stage-annotation@stage:gone",
        "reviewer-annotation@membership-stage:r:gone",
        "question-answers@stage-question-version:gone:q:1",
    ],
)
def test_a_deleted_stage_is_refused(subject, selection):
    assert allows(project(BOARDS), subject, "read", selection) is False


def test_nobody_enters_a_project_whose_members_cannot_be_read():
    assert allows({"members": "owner"}, "owner", "enter") is False
