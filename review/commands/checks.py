"""Refusals that several commands share."""

from collections.abc import Sequence

from truetally.core.command import Document
from truetally.core.errors import DocumentNotFound, InvalidCommand
from truetally.review.project import Question


def check_ids(**ids: object) -> None:
    """Ids reach queries, where an object would be read as an operator."""
    for name, value in ids.items():
        if type(value) is not str or not value:
            raise InvalidCommand(f"{name} must be text that is not empty, not {value!r:.80}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise InvalidCommand(
            f"{name} cannot be {value!r:.80}. Choose from: {', '.join(map(str, choices))}."
        )


def live_project(document: Document | None, project_id: str) -> Document:
    if document is None:
        raise DocumentNotFound(f"There is no project {project_id!r:.80}. Create it first.")
    if document.get("deleted_at") is not None:
        raise InvalidCommand(f"Project {project_id!r:.80} is deleted. Restore it first.")
    return document


def listed[T](entry: T | None, noun: str, key: object) -> T:
    if entry is None:
        raise InvalidCommand(f"The project has no {noun} {key!r:.80}. Check the id, or add it.")
    return entry


def refuse_if_deleting(question: Question | None) -> None:
    if question is not None and question.deleting:
        raise InvalidCommand(f"Question {question.id!r:.80} is being deleted. Leave it out.")
