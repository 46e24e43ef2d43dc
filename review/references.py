"""The searches and questions that a study names, and those that its project has deleted."""

from collections.abc import Iterator, Mapping
from typing import Any

from truetally.core import References
from truetally.core.keys import spell
from truetally.core.numbers import plain_number

Document = Mapping[str, Any]


def _named_by(study: Document) -> Iterator[tuple[str, str]]:
    if study.get("search_id") is not None:
        yield "search", spell(plain_number(study["search_id"]))
    for answer in _objects(study, "answers"):
        yield "question", str(answer.get("question_id"))


def _deleted_from(project: Document) -> Iterator[tuple[str, str]]:
    for search in _objects(project, "searches"):
        if search.get("state") == "deleted":
            yield "search", str(search.get("id"))
    # An id may be used again, for a question of the project or for a system question.
    in_use = [
        it for stage in _objects(project, "stages") for it in _list(stage, "system_questions")
    ]
    for question in _objects(project, "questions"):
        in_use.append(question.get("id"))
        if question.get("deleting") is True:
            yield "question", str(question.get("id"))
    for question_id in deleted_questions(project):
        if question_id not in in_use:
            yield "question", question_id


def deleted_questions(project: Document) -> list[str]:
    return [it for it in _list(project, "deleted_questions") if isinstance(it, str)]


def _list(document: Document, name: str) -> list[Any]:
    """A plain write may store anything, so what is malformed names nothing."""
    found = document.get(name)
    return found if isinstance(found, list) else []


def _objects(document: Document, name: str) -> list[Document]:
    return [it for it in _list(document, name) if isinstance(it, Mapping)]


REFERENCES = References(
    _named_by,
    _deleted_from,
    fields=(
        *("searches.id", "searches.state", "stages.system_questions"),
        *("questions.id", "questions.deleting", "deleted_questions"),
    ),
)
