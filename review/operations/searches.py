"""Deleting a search hides it and parks its studies. Restoring brings them back."""

from functools import partial
from typing import Any

from truetally.core.errors import InvalidCommand
from truetally.hook.operations import Claim, Operations, Procedure, Worker
from truetally.hook.operations.batches import BY_ID, drain, owned_by, with_ids
from truetally.mongo.failures import explained
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.review.commands.checks import check_ids, listed, live_project
from truetally.review.operations.projects import entries_of, find_project, holding_id, save_entries
from truetally.review.operations.questions import without_answers
from truetally.review.recovery import SEARCH_DELETE, SEARCH_IMPORT, SEARCH_RESTORE
from truetally.store.clock import is_sharded
from truetally.store.store import Store

_MOVES_PER_SHARDED_BATCH = 100


@explained()
def delete_search(
    operations: Operations,
    project_id: str,
    search_id: str,
    *,
    wait_seconds: float = 30,
    cancel: bool = False,
    operation_id: str | None = None,
) -> Document:
    """Cancels the search's own import. Waits for other operations, or with `cancel` aborts them."""
    check_ids(project_id=project_id, search_id=search_id)
    running = operations.list_operations(project_id, unfinished_only=True)
    others = [it for it in running if it["id"] != operation_id]
    for other in others:
        if (other["kind"], other["partition"]) == (SEARCH_IMPORT, search_id):
            ended = operations.abort(other["id"])
            if ended["state"] == "aborted":
                return ended
    if others:
        # A misspelt id must cancel nothing.
        _search(operations.store, project_id, search_id, None)
        for other in others if cancel else ():
            operations.abort(other["id"])
        operations.await_idle(project_id, wait_seconds)
    return operations.run(
        Claim(SEARCH_DELETE, project_id, operation_id, partition=search_id, sealed=True)
    )


def restore_search(
    operations: Operations, project_id: str, search_id: str, *, operation_id: str | None = None
) -> Document:
    check_ids(project_id=project_id, search_id=search_id)
    return operations.run(
        Claim(SEARCH_RESTORE, project_id, operation_id, partition=search_id, sealed=True)
    )


class SearchDeletion(Procedure):
    reason = "search-studies-changed"

    def begin(self, store: Store, record: Document, session: Session) -> None:
        project_id, key = record["tenant"], record["partition"]
        project, search = _search(store, project_id, key, session)
        if search.get("state") == "deleted":
            raise InvalidCommand(f"The search {key!r:.80} is deleted already. Check the id.")
        deletion = {"questions": list(entries_of(project, "questions"))}
        hidden = {key: {**search, "state": "deleted", "deletion": deletion}}
        save_entries(store, project_id, session, searches=entries_of(project, "searches") | hidden)

    def finish(self, worker: Worker) -> None:
        _park(worker)
        worker.complete(self.reason)

    def roll_back(self, worker: Worker) -> None:
        _bring_back(worker)
        worker.release(self.reason, partial(_reveal, worker))


class SearchRestoration(Procedure):
    reason = "search-studies-changed"

    def begin(self, store: Store, record: Document, session: Session) -> None:
        key = record["partition"]
        if _search(store, record["tenant"], key, session)[1].get("state") != "deleted":
            raise InvalidCommand(f"The search {key!r:.80} is not deleted. Check the id.")

    def finish(self, worker: Worker) -> None:
        _bring_back(worker)
        worker.complete(self.reason, partial(_reveal, worker))

    def roll_back(self, worker: Worker) -> None:
        _park(worker)
        worker.release(self.reason)


def _search(store: Store, project_id: str, key: str, session: Session) -> tuple[Document, Document]:
    project = live_project(find_project(store, project_id, session), project_id)
    return project, dict(listed(entries_of(project, "searches").get(key), "search", key))


def _park(worker: Worker) -> None:
    holding = {"$literal": holding_id(worker.record["tenant"])}
    released = {"$cond": [{"$isArray": "$reservations"}, [], "$reservations"]}
    _move(worker, worker.record["tenant"], {"project_id": holding, "reservations": released})


def _bring_back(worker: Worker) -> None:
    project_id = worker.record["tenant"]
    fields: Document = {"project_id": {"$literal": project_id}}
    project = find_project(worker.store, project_id) or {}
    search = entries_of(project, "searches").get(worker.record["partition"], {})
    deletion = search.get("deletion") or {}
    # The first kind were removed by any program, the second perhaps added again since.
    gone = set(deletion.get("questions", ())) - entries_of(project, "questions").keys()
    if gone := gone.union(deletion.get("deleted_questions", ())):
        fields["answers"] = without_answers(sorted(gone))
    _move(worker, holding_id(project_id), fields)


def _move(worker: Worker, origin: object, fields: Document) -> None:
    source, update = worker.store.source, [{"$set": fields}]
    selector = owned_by(worker.store, worker.record)
    selector["project_id"] = {**selector["project_id"], "$eq": origin}

    def together(ids: list[Any], session: Session) -> None:
        source.update_many(with_ids(selector, ids), update, session=session, **BY_ID)

    def singly(ids: list[Any], session: Session) -> None:
        for key in ids:
            study = {"_id": {"$eq": key}, "project_id": origin, "search_id": search_id}
            source.update_one(study, update, collation=SIMPLE, session=session)

    search_id = worker.record["partition"]
    if is_sharded(worker.store):
        # The project id may be the shard key, which changes one document per command.
        drain(worker, selector, singly, _MOVES_PER_SHARDED_BATCH)
    else:
        drain(worker, selector, together)


def _reveal(worker: Worker, session: Session) -> None:
    store, project_id, key = worker.store, worker.record["tenant"], worker.record["partition"]
    searches = entries_of(find_project(store, project_id, session) or {}, "searches")
    search = {name: it for name, it in searches.get(key, {}).items() if name != "deletion"}
    searches[key] = {**search, "id": key, "state": "visible"}
    save_entries(store, project_id, session, searches=searches)
