"""The project's document as operations read and edit it, and its reversible deletion."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from truetally.core import Command, Current, Decision
from truetally.core.errors import DocumentNotFound
from truetally.mongo.queries import Document, Session
from truetally.review.commands.checks import check_ids
from truetally.review.fields import Fields, invalid_settings
from truetally.store.store import Store


def holding_id(project_id: str) -> Document:
    """Where the studies of deleted searches wait. Not text, so it is the id of no project."""
    return {"deleted_from": project_id}


def find_project(store: Store, project_id: str, session: Session = None) -> Document | None:
    assert store.settings is not None
    project: Document | None = store.settings.find_one({"_id": project_id}, session=session)
    return project


def searches_in_state(store: Store, state: str) -> Iterator[tuple[str, str, Document]]:
    """The project's id, the search's id and its entry, over all projects that are not deleted."""
    assert store.settings is not None
    pipeline: list[Document] = [
        {"$match": {"searches.state": state, "deleted_at": None, "_id": {"$type": "string"}}},
        {"$project": {"searches": 1}},
        {"$unwind": "$searches"},
        {"$match": {"searches.state": state, "searches.id": {"$type": "string"}}},
    ]
    for found in store.settings.aggregate(pipeline).to_list():
        yield found["_id"], found["searches"]["id"], found["searches"]


def entries_of(project: Document, array: str) -> dict[str, Mapping[str, Any]]:
    try:
        return Fields(project).by_id(array)
    except ValueError as error:
        raise invalid_settings(error) from None


def save_entries(
    store: Store, project_id: str, session: Session, **arrays: Mapping[str, Mapping[str, Any]]
) -> None:
    assert store.settings is not None
    fields = {name: list(entries.values()) for name, entries in arrays.items()}
    store.settings.update_one({"_id": project_id}, {"$set": fields}, session=session)


def delete_project(project_id: str) -> Command:
    """For `hook.apply`. Every row is kept, and nothing is served."""
    return _mark_deleted("delete-project", project_id, datetime.now(UTC), "project-deleted")


def restore_project(project_id: str) -> Command:
    return _mark_deleted("restore-project", project_id, None, "project-restored")


def _mark_deleted(kind: str, project_id: str, now: datetime | None, reason: str) -> Command:
    check_ids(project_id=project_id)

    def decide(current: Current) -> Decision:
        project = current.document
        if project is None:
            raise DocumentNotFound(f"There is no project {project_id!r:.80}. Check the id.")
        return Decision(
            {**project, "deleted_at": now and (project.get("deleted_at") or now)}, reason
        )

    return Command(kind, project_id, {}, decide, tenant=project_id, on_settings=True)
