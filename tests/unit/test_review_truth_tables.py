"""The rules at their boundaries, with literal answers that the oracle must give too."""

import pytest

from tests.support import oracle, pure
from truetally.core.classifier import Classifier, image_of
from truetally.core.deltas import Change, Deltas
from truetally.core.errors import StatisticsUnavailable
from truetally.review import CATALOGUE


def project(screening=None, **stage):
    return {
        "_id": "p",
        "screening": screening,
        "members": [{"id": it, "investigator_id": f"u-{it}"} for it in "abc"],
        "searches": [{"id": "x"}, {"id": "gone", "state": "deleted"}],
        "questions": [{"id": "q", "version": 2}],
        "stages": [{"id": "s", "questions": ["q"], **stage}, {"id": "t"}],
    }


def study(votes="", done="", open="", reserved="", reconciled="", reconciling="", **fields):
    """`votes` is like "iie", cast by a, b, c, .... The others list members of stage s."""

    def entries(members, **flags):
        return [{"member_id": it, "stage_id": "s", **flags} for it in members]

    decisions = [{"i": "include", "e": "exclude"}[it] for it in votes]
    return {
        "project_id": "p",
        "search_id": "x",
        "screenings": [
            {"member_id": member, "decision": it}
            for member, it in zip("abcdefgh", decisions, strict=False)
        ],
        "sessions": entries(done, completed=True)
        + entries(open)
        + entries(reconciled, completed=True, reconciliation=True)
        + entries(reconciling, reconciliation=True),
        "reservations": entries(reserved),
        **fields,
    }


def block(settings, studies, selection, tracking=False):
    values = pure.block(settings, studies, selection, tracking)
    assert values == oracle.expected(settings, studies, selection, tracking)
    return values


def state(counts):
    """The one field, besides totals, under which a lone study is counted."""
    (name,) = [it for it, count in counts.items() if count == 1 and it not in ("total", "started")]
    return name


def progress(total, completed, in_progress, available, unavailable):
    return dict(locals())


@pytest.mark.parametrize(
    ("min_votes", "agreement", "votes", "fields"),
    [
        (2, [1, 3], "", "not_started insufficient"),
        (2, [1, 3], "i", "started insufficient"),
        (2, [1, 3], "ie", "started insufficient conflicted"),
        (2, [1, 3], "ii", "started sufficient included"),
        (2, [1, 3], "iie", "started sufficient included"),
        (2, [1, 3], "iee", "started sufficient excluded"),
        (2, [334, 1000], "iie", "started insufficient conflicted"),
        (2, [1, 3], "iii", "started sufficient included overscreened overscreened_included"),
        (2, [1, 3], "eeei", "started sufficient excluded overscreened overscreened_excluded"),
        (2, [0, 1], "iiee", "started insufficient conflicted overscreened overscreened_undecided"),
        (3, [1, 2], "iiie", "started sufficient included overscreened overscreened_included"),
        (5, [1, 3], "iiii", "started insufficient"),
        (5, [1, 3], "iiie", "started insufficient conflicted"),
        (5, [3, 5], "iiiie", "started sufficient included"),
        (1, [1, 1], "e", "started sufficient excluded"),
    ],
)
def test_screening_outcome(min_votes, agreement, votes, fields):
    settings = project({"min_votes": min_votes, "min_agreement": agreement})
    values = block(settings, [study(votes)], "project-screening@project")
    assert {name for name, count in values.items() if count == 1} == {"total", *fields.split()}


def test_a_members_profiles_do_not_show_whether_a_peer_agreed():
    studies = [study("ii"), study("ie"), study("e"), study()]
    assert block(project(), studies, "membership-screening@membership:a") == {
        "investigator_id": "u-a",
        "total": 4,
        "screened": 3,
        "available": 1,
        "unavailable": 0,
        "included": 2,
        "excluded": 1,
        "profiles": [
            {"decision": "exclude", "enough_votes": False, "studies": 1},
            {"decision": "include", "enough_votes": True, "studies": 2},
        ],
    }
    assert block(project(), studies, "reviewer-screening@membership:c") == {
        "investigator_id": "u-c",
        "total": 4,
        "screened": 0,
        "available": 3,
        "unavailable": 1,
    }


@pytest.mark.parametrize(
    ("target", "in_force", "in_progress", "completed", "over"),
    [(1, 1, 1, 3, 2), (None, 2, 2, 2, 2), (3, 3, 3, 1, 1)],
)
def test_stage_annotation_by_target(target, in_force, in_progress, completed, over):
    studies = [
        study(reconciled="a"),
        study(open="a"),
        study(done="a"),
        study(done="ab", open="c"),
        study(done="abc", open="d"),
    ]
    values = block(project(session_target=target), studies, "stage-annotation@stage:s")
    assert values["target"] == in_force
    assert values["unexcluded"] == {
        "total": 5,
        "not_started": 1,
        "in_progress": in_progress,
        "completed": completed,
        "over_annotated": over,
        "profiles": [
            {"completed": done, "in_progress": working, "studies": 1}
            for done, working in [(0, 0), (0, 1), (1, 0), (2, 1), (3, 1)]
        ],
    }


@pytest.mark.parametrize(
    ("stage", "work", "untracked", "tracked"),
    [
        ({"session_target": 1}, {}, "available", "available"),
        ({"session_target": 1}, {"open": "b"}, "unavailable", "unavailable"),
        ({"session_target": 1}, {"reserved": "b"}, "available", "unavailable"),
        ({"session_target": 1}, {"reserved": "a"}, "available", "available"),
        ({"session_target": 1}, {"open": "b", "reserved": "a"}, "unavailable", "available"),
        ({"session_target": 3}, {"done": "b", "reserved": "bcc"}, "available", "available"),
        ({"session_target": 3}, {"done": "b", "reserved": "cd"}, "available", "unavailable"),
        ({}, {"open": "a", "reserved": "a"}, "in_progress", "in_progress"),
        ({"active": False}, {"done": "a"}, "completed", "completed"),
        ({"active": False}, {"reserved": "a"}, "unavailable", "unavailable"),
        ({"mode": "screening"}, {}, "unavailable", "unavailable"),
        ({"hide_excluded": True}, {}, "available", "available"),
    ],
)
def test_availability_with_tracking_off_and_on(stage, work, untracked, tracked):
    selection = "membership-stage-annotation@membership-stage:a:s"
    for tracking, wanted in ((False, untracked), (True, tracked)):
        values = block(project(**stage), [study(**work)], selection, tracking)
        assert state(values["unexcluded"]) == wanted


@pytest.mark.parametrize(
    ("stage", "merged", "excluded", "at_capacity"),
    [
        ({"excluded_grouping": "with_unexcluded"}, (6, 1, 2, 3, 0), None, True),
        ({"excluded_grouping": "separate"}, (2, 0, 1, 1, 0), progress(4, 1, 1, 2, 0), False),
        ({"excluded_grouping": "unavailable"}, (6, 0, 1, 1, 4), None, False),
        ({"hide_excluded": True, "max_in_progress": None}, (6, 1, 2, 1, 2), None, False),
    ],
)
def test_each_grouping_of_excluded_studies(stage, merged, excluded, at_capacity):
    studies = [study(), study(open="a"), study("ee", done="a"), study("ee", open="a")]
    studies += [study("ee"), study("ee")]
    settings = project(**{"max_in_progress": 2, **stage})
    assert block(settings, studies, "reviewer-annotation@membership-stage:a:s") == {
        "investigator_id": "u-a",
        **progress(*merged),
        "excluded": excluded,
        "at_capacity": at_capacity,
    }


@pytest.mark.parametrize(
    ("work", "in_stage", "barred", "allowed"),
    [
        ({"done": "b", "open": "c"}, "not_ready", "unavailable", "unavailable"),
        ({"done": "bc"}, "available", "available", "available"),
        ({"done": "ab"}, "available", "unavailable", "available"),
        ({"done": "bc", "open": "a"}, "available", "unavailable", "available"),
        ({"done": "bc", "reconciling": "d"}, "in_progress", "unavailable", "unavailable"),
        ({"done": "ab", "reconciled": "a"}, "completed", "completed", "completed"),
        ({"reconciled": "b", "reconciling": "a"}, "completed", "in_progress", "in_progress"),
    ],
)
def test_reconciliation_with_self_reconciliation_off_and_on(work, in_stage, barred, allowed):
    studies = [study("ee", **work)]
    for own, wanted in ((False, barred), (True, allowed)):
        settings = project(self_reconciliation=own, active=False, hide_excluded=True)
        stage = block(settings, studies, "domain-reconciliation@stage:s")
        member = block(settings, studies, "domain-reconciliation@membership-stage:a:s")
        assert (state(stage["excluded"]), state(member["excluded"])) == (in_stage, wanted)


def test_repeated_answers_all_count_and_their_study_once():
    answer = {"stage_id": "s", "question_id": "q"}
    repeats = [answer, answer, {**answer, "version": 2.0}, {**answer, "stage_id": "t"}]
    studies = [study(answers=repeats), study(answers=[{**answer, "suppressed": True}])]
    for scope, counts in [
        ("stage-question-version:s:q:1", (2, 1, 1)),
        ("stage-question-version:s:q:2", (1, 1, 0)),
        ("project-question:q", (4, 1, 1)),
    ]:
        values = block(project(), studies, f"question-answers@{scope}")
        assert (values["answers"], values["studies"], values["suppressed"]) == counts


def test_summaries_round_down_skip_hidden_searches_and_are_null_over_zero():
    studies = [study("ii", done="ab", reconciled="c"), study("ii", done="ab", search_id=None)]
    studies += [study(), study("ee", search_id="gone")]
    assert block(project(), studies, "derived-summary@project") == {
        "studies": 3,
        "searches": 1,
        "members": 3,
        "included": 2,
        "excluded": 0,
        "screening_percent": 66.6,
    }
    summary = {"pool": 3, "annotation_percent": 66.6, "reconciliation_percent": 33.3}
    assert block(project(), studies, "derived-summary@stage:s") == summary
    assert block(project(), [], "derived-summary@stage:s")["annotation_percent"] is None


def test_only_the_last_of_a_members_votes_needs_to_make_sense():
    votes = [{"member_id": "a", "decision": it} for it in ("maybe", "exclude")]
    assert pure.faults(study(screenings=votes)) == {}
    assert set(pure.faults(study(screenings=votes[::-1])).values()) == {"screenings.decision"}


@pytest.mark.parametrize(
    "selection",
    [
        "reviewer-screening@membership:z",
        "stage-annotation@stage:z",
        "reviewer-annotation@membership-stage:z:s",
        "domain-reconciliation@membership-stage:a:z",
        "question-answers@project-question:z",
        *(f"question-answers@stage-question-version:s:q:{it}" for it in ("0", "3", "01", "x")),
        "search-population@systematic-search:gone",
        "derived-summary@stage:z",
    ],
)
def test_a_scope_that_the_project_lacks_is_unavailable(selection):
    with pytest.raises(StatisticsUnavailable):
        pure.block(project(), [], selection)


def test_a_vote_on_a_study_without_sessions_moves_only_the_project_and_its_voters():
    change = Change(1, image_of(CATALOGUE, study("i")), image_of(CATALOGUE, study("ii")))
    assert set(Deltas(Classifier(CATALOGUE)).record([change]).visible("p", ())) == {
        ("project-screening", "[]"),
        ("membership-screening", '["a"]'),
        ("membership-screening", '["b"]'),
    }
