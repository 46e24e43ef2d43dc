"""The review catalogue over a platform's own documents, which Truetally only ever reads."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from truetally.core import Catalogue, StatisticsUnavailable, Tenant
from truetally.core.catalogue import Stages
from truetally.review.breakdowns import breakdowns
from truetally.review.catalogue import CATALOGUE, overview
from truetally.review.ids import Ids
from truetally.review.project import Project
from truetally.source.stages import check_stages


def platform_catalogue(
    name: str,
    *,
    studies: str,
    projects: str,
    project_id: Tenant,
    study_stages: Stages = (),
    project_stages: Stages = (),
) -> Catalogue:
    """`studies` and `projects` name the collections, and the stages give them the review's shape.

    `project_id` is the stored study's field that holds its project's `_id`. Its type is also that
    of the ids of members, stages, questions and searches, unless those are text.
    """
    assert CATALOGUE.settings is not None
    ids = Ids(project_id)

    def hidden(project: Project) -> Iterator[object]:
        for search_id in project.hidden_searches:
            yield search_id
            with suppress(StatisticsUnavailable):  # text that spells no id of the type
                yield project_id.value(search_id)

    catalogue = Catalogue(
        name,
        collection=studies,
        tenant=project_id,
        stages=study_stages,
        convert=None if project_id.type is str else ids.in_study,
        read_only=True,
        partition=CATALOGUE.partition,
        settings=dataclasses.replace(
            CATALOGUE.settings,
            collection=projects,
            stages=project_stages,
            parse=lambda document: Project(ids.in_project(document)),
            hidden=hidden,
        ),
        families=list(CATALOGUE.families.values()),
        breakdowns=breakdowns() if project_id.type is str else breakdowns(ids.in_part),
        authorize=CATALOGUE.authorize,
        flags=CATALOGUE.flags,
        overview=overview,
        page=CATALOGUE.page,
    )
    check_stages(catalogue)
    return catalogue


def each(array: str, **fields: Any) -> dict[str, Any]:
    """An expression that gives every entry of the array these fields. `$$this` is the entry.

    Unlike a bare `$map` it cannot fail: anything but an array is passed on, and is then
    reported as unclassified.
    """
    return {"$cond": [{"$isArray": array}, {"$map": {"input": array, "in": fields}}, array]}
