import random
import re

import pytest

from tests.support import generate, oracle, pure
from truetally.core.errors import InvalidSettings
from truetally.core.render import Renderer
from truetally.review import CATALOGUE

SETTINGS = CATALOGUE.settings


@pytest.mark.parametrize(
    ("document", "field"),
    [
        ({"screening": []}, "screening"),
        ({"screening": {"min_votes": 0}}, "screening.min_votes"),
        ({"screening": {"min_votes": True}}, "screening.min_votes"),
        ({"screening": {"min_agreement": 0.33}}, "screening.min_agreement"),
        ({"screening": {"min_agreement": [0, 0]}}, "screening.min_agreement"),
        ({"visibility": "members"}, "visibility"),
        ({"searches": [{"id": "x", "state": "Deleted"}]}, "searches['x'].state"),
        ({"searches": [{"id": "x"}, {"id": "x", "state": "deleted"}]}, "searches"),
        ({"members": [None]}, "members"),
        ({"stages": [{"id": "s", "session_target": 1.5}]}, "stages['s'].session_target"),
        ({"stages": [{"id": "s", "active": "no"}]}, "stages['s'].active"),
        ({"questions": [{"id": "q", "version": 10**9}]}, "questions['q'].version"),
    ],
)
def test_malformed_settings_are_refused_by_name(document, field):
    with pytest.raises((ValueError, InvalidSettings), match=re.escape(f"{field} must be")):
        views = pure.renderer(document, {})
        for selection in [*views.selections(CATALOGUE), "question-answers@project-question:q"]:
            views.values(pure.resolve(selection))


def test_a_bare_project_has_an_overview_of_zeros():
    project = {"_id": "p"}
    overview = CATALOGUE.overview(SETTINGS.parse(project))
    assert sorted(map(str, overview)) == sorted(oracle.all_selections(project))
    assert pure.block(project, [], "search-population@project") == {"studies": 0, "searches": 0}


def test_the_overview_adds_three_blocks_for_each_stage():
    overview = CATALOGUE.overview(SETTINGS.parse({"stages": [{"id": "a:b"}]}))
    assert list(map(str, overview[3:])) == [
        "stage-annotation@stage:a%3Ab",
        "domain-reconciliation@stage:a%3Ab",
        "derived-summary@stage:a%3Ab",
    ]


def test_labels_name_the_scopes_and_fall_back_to_ids():
    project = {
        "_id": "p",
        "name": "Stroke",
        "members": [{"id": "m", "name": "First"}],
        "stages": [{"id": "s", "name": 5}],
        "questions": [{"id": "q", "text": "Blinded?"}],
        "searches": [{"id": "x", "name": "PubMed"}, {"id": "y", "state": "importing"}],
    }
    assert SETTINGS.labels(SETTINGS.parse(project)) == {
        "": "Stroke",
        "membership:m": "First",
        "stage:s": "s",
        "project-question:q": "Blinded?",
        "systematic-search:x": "PubMed",
    }


def test_one_block_of_a_large_project_reads_at_most_four_rows():
    rng = random.Random(0)
    project = generate.random_project(rng, "p", members=200, stages=10, questions=300, searches=100)
    settings = SETTINGS.parse(project)
    kinds = {it.partition(":")[0]: it for it in oracle.all_selections(project)}
    assert len(kinds) == len(CATALOGUE.metrics)
    for selection in kinds.values():
        views = Renderer(settings, frozenset(["tracking"]), lambda key: None)
        views.values(pure.resolve(selection))
        assert 1 <= len(views.missing) <= 4, selection
