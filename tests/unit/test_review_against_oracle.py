import random

import pytest

from tests.support import generate, oracle
from tests.support.pure import faults, renderer, resolve, rows_of
from truetally.review import CATALOGUE


@pytest.mark.parametrize("seed", range(40))
def test_every_block_equals_the_oracle_under_random_settings(seed):
    rng = random.Random(seed)
    project = generate.random_project(rng, "p1", members=rng.randint(2, 6))
    studies = [generate.random_study(rng, project) for _ in range(rng.choice([0, 3, 40, 40, 40]))]
    studies.append(generate.random_study(rng, {**project, "_id": "another"}))
    rows = rows_of(project, studies)
    for tracking in (False, True):
        views = renderer(project, rows, tracking)
        for selection in oracle.all_selections(project, studies):
            wanted = oracle.expected(project, studies, selection, tracking)
            assert views.values(resolve(selection)) == wanted, selection


@pytest.mark.parametrize("seed", range(5))
def test_the_catalogue_lists_the_scopes_that_the_oracle_does(seed):
    rng = random.Random(seed)
    project = generate.random_project(rng, "p1")
    studies = [generate.random_study(rng, project) for _ in range(seed * 5)]
    project["members"].append({"id": "a:b%3A.$é"})
    listed = renderer(project, rows_of(project, studies)).selections(CATALOGUE)
    assert sorted(map(str, listed)) == sorted(oracle.all_selections(project, studies))


def test_a_malformed_study_is_left_out_of_the_same_families_as_in_the_oracle():
    rng = random.Random(1)
    project = generate.random_project(rng, "p1")
    for _ in range(600):
        study = generate.random_study(rng, project, malformed=True)
        (spoiled,) = [name for name in generate.ARRAYS if not oracle.is_sound(study, name)]
        found = faults(study)
        assert {field.partition(".")[0] for field in found.values()} == {spoiled}, study
        for name, family in CATALOGUE.families.items():
            assert bool(family.closure & set(found)) == (spoiled in oracle.ARRAYS_READ[name]), study
