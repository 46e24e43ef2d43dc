"""Deleting a search hides it and parks its studies. Restoring brings them back.

The application may save an old copy of the project at any time, so a search's entry can disagree
with where its studies are. Both operations go by the studies, and mend the entry.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from shlex import join
from typing import Any

from truetally.core.errors import FamilyFenced, InvalidCommand
from truetally.hook.operations import Claim, Finding, Operations, Procedure, Worker
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document, Session
from truetally.review.commands.checks import check_ids, listed, live_project
from truetally.review.operations.parking import bring_back, has_studies, park, parked_searches
from truetally.review.operations.projects import (
    entries_of,
    find_project,
    holding_id,
    save_entries,
    searches_in_state,
)
from truetally.review.recovery import SEARCH_DELETE, SEARCH_IMPORT, SEARCH_RESTORE, SEARCH_SWEEP
from truetally.store.operations.records import Record, has_unfinished, last_completed_kind
from truetally.store.store import Store

_REASON = "search-studies-changed"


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
    store = operations.store
    running = operations.list_operations(project_id, unfinished_only=True)
    others = [it for it in running if it["id"] != operation_id]
    for other in others:
        if (other["kind"], other["partition"]) == (SEARCH_IMPORT, search_id):
            ended = operations.abort(other["id"])
            # Studies that others wrote to outlive the import, and are deleted like any others.
            if ended["state"] == "aborted" and "kept" not in ended["error"]:
                return ended
    if others:
        # A misspelt id must cancel nothing.
        listed(_entry(store, project_id, search_id, None), "search", search_id)
        for other in others if cancel else ():
            operations.abort(other["id"])
        operations.await_idle(project_id, wait_seconds)
    is_sweep = operation_id is None and _has_strays(store, project_id, search_id, None)
    kind = SEARCH_SWEEP if is_sweep else SEARCH_DELETE
    return operations.run(Claim(kind, project_id, operation_id, partition=search_id, sealed=True))


def restore_search(
    operations: Operations, project_id: str, search_id: str, *, operation_id: str | None = None
) -> Document:
    check_ids(project_id=project_id, search_id=search_id)
    return operations.run(
        Claim(SEARCH_RESTORE, project_id, operation_id, partition=search_id, sealed=True)
    )


class SearchDeletion(Procedure):
    reason = _REASON

    def begin(self, store: Store, record: Record, session: Session) -> None:
        key = record.partition
        if _is_deleted(listed(_entry(store, record.tenant, key, session), "search", key)):
            raise InvalidCommand(f"The search {key!r:.80} is deleted already. Check the id.")
        _hide(store, record, session)

    def finish(self, worker: Worker) -> None:
        worker.await_guarded_writes()
        park(worker)
        worker.complete(self.reason, partial(_hide, worker.store, worker.record))

    def roll_back(self, worker: Worker) -> None:
        bring_back(worker)
        worker.release(self.reason, partial(_reveal, worker.store, worker.record))

    def findings(self, store: Store) -> Iterator[Finding]:
        for project_id, key, studies in parked_searches(store):
            project = find_project(store, project_id)
            named = f"The search {key!r:.80} of the project {project_id!r:.80}"
            remedy = f"Run `{_command('restore', project_id, key)}`."
            if project is None or project.get("deleted_at") is not None:
                remedy = f"Restore or create the project. {remedy}"
            is_deleted = _is_deleted(entries_of(project or {}, "searches").get(key))
            is_fault = not is_deleted and not has_unfinished(store, project_id)
            state = "is not marked as deleted, yet has" if is_fault else "is deleted, and has"
            yield Finding(
                f"{named} {state} {studies:,} studies set aside",
                f"{remedy} Or erase the studies whose project_id is {holding_id(project_id)}.",
                is_fault=is_fault,
                blocks_uninstall=True,
            )


class SearchRestoration(Procedure):
    reason = _REASON

    def begin(self, store: Store, record: Record, session: Session) -> None:
        project_id, key = record.tenant, record.partition
        search = _entry(store, project_id, key, session)
        if has_studies(store, holding_id(project_id), key, session):
            # An abort parks the studies again, and the entry must then say so.
            _hide(store, record, session)
        elif not _is_deleted(listed(search, "search", key)) and not _was_imported(search):
            raise InvalidCommand(f"The search {key!r:.80} is not deleted. Check the id.")

    def finish(self, worker: Worker) -> None:
        bring_back(worker)
        worker.complete(self.reason, partial(_reveal, worker.store, worker.record))

    def roll_back(self, worker: Worker) -> None:
        park(worker)
        worker.release(self.reason, partial(_hide, worker.store, worker.record))

    def findings(self, store: Store) -> Iterator[Finding]:
        for project_id, key, search in searches_in_state(store, "importing"):
            if _was_imported(search) and not has_unfinished(store, project_id):
                yield Finding(
                    f"The search {key!r:.80} of the project {project_id!r:.80} is hidden as "
                    "importing, but its import has ended",
                    f"Run `{_command('restore', project_id, key)}`.",
                )


class SearchSweep(Procedure):
    """Parks the strays of a deleted search: studies that some program has added to it since."""

    reason = _REASON
    aborts_when_sealed = False

    def begin(self, store: Store, record: Record, session: Session) -> None:
        if not _has_strays(store, record.tenant, record.partition, session):
            raise InvalidCommand("The search has changed meanwhile. Try again.")

    def finish(self, worker: Worker) -> None:
        park(worker)
        worker.complete(self.reason)

    def findings(self, store: Store) -> Iterator[Finding]:
        for project_id, key in _searches_with_strays(store):
            yield Finding(
                f"The deleted search {key!r:.80} has studies that the project "
                f"{project_id!r:.80} still shows",
                f"Run `{_command('delete', project_id, key)}`, or restore the search.",
            )

    def sweep(self, operations: Operations) -> Iterator[Callable[[], object]]:
        def park_strays(project_id: str, key: str) -> None:
            with suppress(FamilyFenced, InvalidCommand):
                operations.run(Claim(SEARCH_SWEEP, project_id, partition=key, sealed=True))

        for project_id, key in _searches_with_strays(operations.store):
            # After a restore, the entry comes from an old copy, and a person must choose.
            last = last_completed_kind(operations.store, project_id, key)
            if last in (SEARCH_DELETE, SEARCH_SWEEP):
                yield partial(park_strays, project_id, key)


def _entry(store: Store, project_id: str, key: str, session: Session) -> Mapping[str, Any] | None:
    project = live_project(find_project(store, project_id, session), project_id)
    return entries_of(project, "searches").get(key)


def _is_deleted(search: Mapping[str, Any] | None) -> bool:
    return search is not None and search.get("state") == "deleted"


def _was_imported(search: Mapping[str, Any] | None) -> bool:
    """Still marked as importing by an import of ours."""
    return search is not None and search.get("state") == "importing" and "file_digest" in search


def _has_strays(store: Store, project_id: str, key: str, session: Session) -> bool:
    is_deleted = _is_deleted(_entry(store, project_id, key, session))
    return is_deleted and has_studies(store, project_id, key, session)


def _searches_with_strays(store: Store) -> Iterator[tuple[str, str]]:
    for project_id, key, search in searches_in_state(store, "deleted"):
        # An application that marks a search as deleted by itself leaves the studies in place.
        is_ours = "questions" in (search.get("deletion") or ())
        if (
            is_ours
            and has_studies(store, project_id, key)
            and not has_unfinished(store, project_id)
        ):
            yield project_id, key


def _hide(store: Store, record: Record, session: Session) -> None:
    project_id, key = record.tenant, record.partition
    project = find_project(store, project_id, session) or {}
    searches = entries_of(project, "searches")
    if not _is_deleted(search := searches.get(key, {"id": key})):
        deletion = {"questions": list(entries_of(project, "questions"))}
        searches[key] = {**search, "state": "deleted", "deletion": deletion}
        save_entries(store, project_id, session, searches=searches)


def _reveal(store: Store, record: Record, session: Session) -> None:
    project_id, key = record.tenant, record.partition
    searches = entries_of(find_project(store, project_id, session) or {}, "searches")
    search = {name: it for name, it in searches.get(key, {}).items() if name != "deletion"}
    searches[key] = {**search, "id": key, "state": "visible"}
    save_entries(store, project_id, session, searches=searches)


def _command(verb: str, project_id: str, key: str) -> str:
    return join(["truetally", "search", verb, project_id, key])
