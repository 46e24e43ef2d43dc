"""The frame of every command on one study, and edits to its arrays that keep unknown fields."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from truetally.core import Command, Current, Decision, Unclassified
from truetally.core.command import Document
from truetally.core.errors import DocumentNotFound, InvalidCommand
from truetally.core.footprint import plain_number
from truetally.core.keys import spell
from truetally.review.commands.checks import check_ids, listed, live_project
from truetally.review.fields import invalid_settings
from truetally.review.project import Project, Question, Stage
from truetally.review.study import entries

Match = Callable[[Document], bool]

# The study's search is not known before the study is read, so every hidden one is fetched.
_HIDDEN_SEARCHES = {
    "$filter": {
        "input": {"$cond": [{"$isArray": "$searches"}, "$searches", []]},
        "cond": {"$ne": [{"$ifNull": ["$$this.state", "visible"]}, "visible"]},
    }
}
QUESTIONS = {f"questions.{name}": 1 for name in Question._fields}


class Seat(NamedTuple):
    """One member's place in one stage of one study."""

    project_id: str
    study_id: Any
    member_id: str
    stage_id: str

    def holds(self, entry: Document) -> bool:
        return entry.get("member_id") == self.member_id and entry.get("stage_id") == self.stage_id

    def fields(self) -> dict[str, str]:
        return {"member_id": self.member_id, "stage_id": self.stage_id}

    def stage(self, project: Project) -> Stage:
        """Refuses an unknown stage or an unknown or deactivated member. Removals skip this."""
        if not listed(project.members.get(self.member_id), "member", self.member_id).active:
            raise InvalidCommand(
                f"Member {self.member_id!r:.80} is deactivated. Activate the member first."
            )
        return listed(project.stages.get(self.stage_id), "stage", self.stage_id)

    def lacks(self, thing: str) -> InvalidCommand:
        return InvalidCommand(
            f"Member {self.member_id!r:.80} has no {thing} in stage {self.stage_id!r:.80} "
            "of this study. Check the ids."
        )

    def command(
        self,
        kind: str,
        content: Mapping[str, Any],
        edit: Edit,
        settings_fields: Mapping[str, Any] | None = None,
        *,
        reads_flags: bool = False,
    ) -> Command:
        check_ids(**self.fields())
        wanted = {
            "members": only(self.member_id),
            "stages": only(self.stage_id),
            **(settings_fields or {}),
        }
        return study_command(
            kind,
            self.project_id,
            self.study_id,
            {**self.fields(), **content},
            edit,
            settings_fields=wanted,
            reads_flags=reads_flags,
            actor=self.member_id,
        )


class Found(NamedTuple):
    """A visible study of a live project. `project` has only the settings that were asked for."""

    study: Document
    project: Project
    flags: frozenset[str]


Edit = Callable[[Found], Decision]


def only(entry_id: str) -> Document:
    """Projects an array of the project's document onto one entry."""
    return {"$elemMatch": {"id": entry_id}}


def read_project(current: Current, project_id: str) -> Project:
    try:
        return Project(live_project(current.settings, project_id))
    except ValueError as error:
        raise invalid_settings(error) from None


def study_command(
    kind: str,
    project_id: str,
    study_id: Any,
    content: Mapping[str, Any],
    edit: Edit,
    *,
    settings_fields: Mapping[str, Any] | None = None,
    reads_flags: bool = False,
    actor: str | None = None,
) -> Command:
    check_ids(project_id=project_id)

    def decide(current: Current) -> Decision:
        project, study = read_project(current, project_id), current.document
        if study is None:
            raise DocumentNotFound(f"The project has no study {study_id!r:.80}. Check the id.")
        check_visible(project, study.get("search_id"))
        try:
            return edit(Found(study, project, current.flags))
        except Unclassified as fault:
            raise InvalidCommand(
                f"Study {study_id!r:.80} has a malformed `{fault.field}`. Correct that first."
            ) from None

    return Command(
        kind,
        study_id,
        content,
        decide,
        tenant=project_id,
        settings_fields={"deleted_at": 1, "searches": _HIDDEN_SEARCHES, **(settings_fields or {})},
        reads_flags=reads_flags,
        actor=actor,
    )


def check_visible(project: Project, search_id: object) -> None:
    if search_id is not None and spell(plain_number(search_id)) in project.hidden_searches:
        raise InvalidCommand(
            f"Search {search_id!r:.80} is importing or deleted. "
            "Wait for the import, or restore the search."
        )


def last(study: Document, array: str, match: Match) -> Document | None:
    """The entry that counts."""
    return next(filter(match, reversed(entries(study, array))), None)


def without(study: Document, array: str, match: Match) -> Document:
    return {**study, array: [entry for entry in entries(study, array) if not match(entry)]}


def put(study: Document, array: str, match: Match, fields: Mapping[str, Any]) -> Document:
    """Sets fields of the entry that counts, or adds an entry."""
    old, present = last(study, array, match), entries(study, array)
    if old is None:
        return {**study, array: [*present, dict(fields)]}
    return {**study, array: [{**it, **fields} if it is old else it for it in present]}
