"""Changes to the project's document. None of them touches a study or needs a rebuild.

A command checks only the part that it changes, so a damaged document can be mended piece by piece.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from truetally.core import Command, Current, Decision
from truetally.core.command import Document
from truetally.core.errors import DocumentExists, InvalidCommand
from truetally.review.commands.checks import check_choice, check_ids, listed, live_project
from truetally.review.commands.edits import put, without
from truetally.review.fields import Fields
from truetally.review.project import (
    AUDIENCES,
    DEFAULT_VISIBILITY,
    ROLES,
    SEARCH_STATES,
    Member,
    Question,
    Stage,
    Thresholds,
)

_REASONS = {
    "members": "membership-changed",
    "stages": "stage-configuration-changed",
    "questions": "definition-changed",
    "searches": "search-added",
}
_NOUNS = {"members": "member", "stages": "stage", "questions": "question", "searches": "search"}
_MEMBER_FIELDS = ("investigator_id", "name", "role", "active")
_STAGE_FIELDS = ("name", *(it for it in Stage._fields if it not in ("id", "visibility")))


def create_project(project_id: str, name: str | None = None, **settings: Any) -> Command:
    """`settings` are fields of the project's document, such as `members` and `stages`."""
    check_ids(project_id=project_id)
    document = {**settings, "_id": project_id, "name": project_id if name is None else name}
    with _refusing():
        fields = Fields(document)
        Thresholds.read(fields.inside("screening"))
        _check_visibility(fields.inside("visibility").source)
        for array in _NOUNS:
            for key, entry in fields.by_id(array).items():
                _check_entry(array, key, entry)
        for stage in fields.by_id("stages").values():
            _check_questions(document, stage)

    def decide(current: Current) -> Decision:
        if current.document is not None:
            raise DocumentExists(f"Project {project_id!r:.80} exists. Choose another id.")
        return Decision(document, "project-created")

    return Command(
        "create-project", project_id, document, decide, tenant=project_id, on_settings=True
    )


def set_thresholds(
    project_id: str, *, min_votes: int | None = None, min_agreement: Sequence[int] | None = None
) -> Command:
    """`min_agreement` is a fraction such as (1, 3). What is not given stays as it is."""
    given = {"min_votes": min_votes, "min_agreement": min_agreement}
    changes = {name: value for name, value in given.items() if value is not None}

    def edit(project: Document) -> Document:
        screening = {**Fields(project).inside("screening").source, **changes}
        Thresholds.read(Fields(screening, "screening"))
        return {**project, "screening": screening}

    reason = "screening-configuration-changed"
    return _command("set-thresholds", project_id, changes, edit, reason)


def set_visibility(
    project_id: str, stage_id: str | None = None, **audiences: str | None
) -> Command:
    """Sets who reads what, such as `screening="admins"`. None returns a setting to its default.

    With `stage_id` it sets that stage's overrides, whose defaults are the project's.
    """
    _check_names(audiences, DEFAULT_VISIBILITY)
    _check_visibility(audiences)
    if stage_id is not None:
        check_ids(stage_id=stage_id)
        if "export" in audiences:
            raise InvalidCommand("An export covers the whole project. Set it with no stage.")

    def changed(owner: Mapping[str, Any]) -> Document:
        merged = {**Fields(owner).inside("visibility").source, **audiences}
        return {"visibility": {name: it for name, it in merged.items() if it is not None}}

    def edit(project: Document) -> Document:
        if stage_id is None:
            return {**project, **changed(project)}
        return _put(project, "stages", stage_id, changed(_entry(project, "stages", stage_id)))

    content = {"stage_id": stage_id, **audiences}
    return _command("set-visibility", project_id, content, edit, "statistics-authorization-changed")


def add_member(
    project_id: str,
    member_id: str,
    investigator_id: str | None,
    *,
    name: str | None = None,
    role: str = "reviewer",
) -> Command:
    fields = {"investigator_id": investigator_id, "name": name or member_id, "role": role}
    return _write_entry("add", project_id, "members", member_id, fields)


def change_member(project_id: str, member_id: str, **fields: Any) -> Command:
    """Sets `investigator_id`, `name`, `role` or `active`. An inactive member reads nothing."""
    _check_names(fields, _MEMBER_FIELDS)
    return _write_entry("change", project_id, "members", member_id, fields)


def remove_member(project_id: str, member_id: str) -> Command:
    """The member's work still counts in totals."""
    return _remove_entry(project_id, "members", member_id)


def add_stage(project_id: str, stage_id: str, **settings: Any) -> Command:
    _check_names(settings, (*_STAGE_FIELDS, "visibility"))
    return _write_entry("add", project_id, "stages", stage_id, {"name": stage_id, **settings})


def change_stage(project_id: str, stage_id: str, **settings: Any) -> Command:
    """Sets any of the stage's settings but `visibility`, which `set_visibility` sets."""
    _check_names(settings, _STAGE_FIELDS)
    return _write_entry("change", project_id, "stages", stage_id, settings)


def remove_stage(project_id: str, stage_id: str) -> Command:
    """The studies keep the stage's votes, sessions and answers."""
    return _remove_entry(project_id, "stages", stage_id)


def add_search(project_id: str, search_id: str, name: str | None = None) -> Command:
    """An empty, visible search, for studies that are created one by one."""
    fields = {"name": name or search_id, "state": "visible"}
    return _write_entry("add", project_id, "searches", search_id, fields)


def add_question(
    project_id: str, question_id: str, text: str, *, stages: Collection[str] = ()
) -> Command:
    """Adds version 1, and asks it last in each of `stages`."""
    check_ids(question_id=question_id, text=text)
    if isinstance(stages, str):
        raise InvalidCommand(f"Give stages as a list of ids, such as [{stages!r:.80}].")
    for stage_id in stages:
        check_ids(stage_id=stage_id)
    stage_ids = frozenset(stages)

    def edit(project: Document) -> Document:
        project = _add(project, "questions", question_id, {"version": 1, "text": text})
        for stage_id in sorted(stage_ids):
            asked = Fields(_entry(project, "stages", stage_id)).texts("questions")
            project = _put(project, "stages", stage_id, {"questions": [*asked, question_id]})
        return project

    content = {"id": question_id, "text": text, "stages": stage_ids}
    return _command("add-question", project_id, content, edit, _REASONS["questions"])


def change_question(
    project_id: str, question_id: str, text: str, *, new_version: bool = True
) -> Command:
    """Old answers stay with their version. `new_version=False` only mends the wording."""
    check_ids(question_id=question_id, text=text)
    check_choice("new_version", new_version, (True, False))

    def edit(project: Document) -> Document:
        version = Question.read(Fields(_entry(project, "questions", question_id))).version
        fields = {"text": text, "version": version + new_version}
        return _put(project, "questions", question_id, fields)

    content = {"id": question_id, "text": text, "new_version": new_version}
    return _command("change-question", project_id, content, edit, _REASONS["questions"])


def _command(
    kind: str, project_id: str, content: Document, edit: Callable[[Document], Document], reason: str
) -> Command:
    check_ids(project_id=project_id)

    def decide(current: Current) -> Decision:
        with _refusing():
            return Decision(edit(live_project(current.document, project_id)), reason)

    return Command(kind, project_id, content, decide, tenant=project_id, on_settings=True)


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidCommand(f"In the project's settings, {error}. Correct it.") from None


def _write_entry(verb: str, project_id: str, array: str, key: str, fields: Document) -> Command:
    check_ids(id=key)

    def edit(project: Document) -> Document:
        if verb == "change":
            _entry(project, array, key)
        _check_questions(project, fields)
        return (_add if verb == "add" else _put)(project, array, key, fields)

    content = {"id": key, **fields}
    return _command(f"{verb}-{_NOUNS[array]}", project_id, content, edit, _REASONS[array])


def _remove_entry(project_id: str, array: str, key: str) -> Command:
    check_ids(id=key)

    def edit(project: Document) -> Document:
        _entry(project, array, key)
        return without(project, array, lambda entry: entry["id"] == key)

    return _command(f"remove-{_NOUNS[array]}", project_id, {"id": key}, edit, _REASONS[array])


def _entry(project: Document, array: str, key: str) -> Mapping[str, Any]:
    return listed(Fields(project).by_id(array).get(key), _NOUNS[array], key)


def _add(project: Document, array: str, key: str, fields: Document) -> Document:
    if key in Fields(project).by_id(array):
        raise DocumentExists(f"The project has a {_NOUNS[array]} {key!r:.80}. Choose another id.")
    return _put(project, array, key, fields)


def _put(project: Document, array: str, key: str, fields: Document) -> Document:
    project = put(project, array, lambda entry: entry["id"] == key, {"id": key, **fields})
    _check_entry(array, key, _entry(project, array, key))
    return project


def _check_entry(array: str, key: str, entry: Mapping[str, Any]) -> None:
    fields = Fields(entry, f"{array}[{key!r:.40}]")
    if array == "members":
        Member.read(fields)
        fields.choice("role", ROLES)
    elif array == "stages":
        _check_visibility(Stage.read(fields).visibility.source)
    elif array == "questions":
        Question.read(fields)
    else:
        fields.choice("state", SEARCH_STATES)


def _check_questions(project: Document, stage: Mapping[str, Any]) -> None:
    if asked := Fields(stage).texts("questions"):
        questions = Fields(project).by_id("questions")
        for question_id in asked:
            listed(questions.get(question_id), "question", question_id)


def _check_visibility(audiences: Mapping[str, Any]) -> None:
    for name in DEFAULT_VISIBILITY:
        if audiences.get(name) is not None:
            check_choice(f"visibility.{name}", audiences[name], AUDIENCES)


def _check_names(given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        check_choice("The setting", name, list(known))
