"""Which scopes a project has."""

from collections.abc import Iterable
from itertools import product

from truetally.core import Context
from truetally.core.errors import StatisticsUnavailable
from truetally.review.project import Project

ProjectContext = Context[Project]
Scopes = Iterable[tuple[object, ...]]


def existing[T](entry: T | None) -> T:
    if entry is None:
        raise StatisticsUnavailable()
    return entry


def the_project(context: ProjectContext) -> Scopes:
    return [()]


def each_member(context: ProjectContext) -> Scopes:
    return product(context.settings.members)


def each_stage(context: ProjectContext) -> Scopes:
    return product(context.settings.stages)


def each_member_and_stage(context: ProjectContext) -> Scopes:
    return product(context.settings.members, context.settings.stages)
