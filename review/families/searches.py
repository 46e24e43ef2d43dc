"""How many studies each search brought."""

from collections.abc import Iterator
from itertools import product

from truetally.core import Count, Family, View
from truetally.review.families.scopes import ProjectContext, existing, the_project
from truetally.review.permissions import MEMBERSHIP
from truetally.review.study import Study


def count_study(study: Study) -> Iterator[Count]:
    yield Count(())
    search = study.get("search_id")
    # A study that names no search still belongs to the project.
    if not isinstance(search, list | dict | None):
        yield Count((), row=(search,))


def _search_population(context: ProjectContext, search_id: str) -> dict[str, int]:
    existing(context.settings.visible_searches.get(search_id))
    return {"studies": context.row(search_id).total()}


def _project_population(context: ProjectContext) -> dict[str, int]:
    return {"studies": context.row().total(), "searches": len(context.settings.visible_searches)}


SEARCH_POPULATION = Family(
    "search-population",
    footprint=["search_id"],
    classify=count_study,
    views={
        "systematic-search:X": View(
            _search_population,
            scopes=lambda context: product(context.settings.visible_searches),
            meaning="The studies of one search",
            permission=MEMBERSHIP,
        ),
        "project": View(
            _project_population,
            scopes=the_project,
            meaning="The project's studies and visible searches",
            permission=MEMBERSHIP,
        ),
    },
)
