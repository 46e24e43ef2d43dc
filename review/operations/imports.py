"""Imports a file as one new search."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from uuid import uuid4

from truetally.core.errors import DocumentExists, DocumentNotFound
from truetally.core.keys import digest
from truetally.hook.operations import Claim, Import, Operations, Worker
from truetally.hook.operations.imports import rehearse, stage
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document, Session
from truetally.review.commands.checks import check_ids, live_project
from truetally.review.files import Choices, Report, StudyRecord, read_studies
from truetally.review.files.records import OnProgress
from truetally.review.operations.projects import entries_of, find_project, save_entries
from truetally.review.operations.voters import Voters, as_parameters, opened, with_members
from truetally.review.recovery import SEARCH_IMPORT
from truetally.store.operations.imports import erase_import
from truetally.store.operations.records import require_record
from truetally.store.schema import require_format
from truetally.store.store import Store


@explained()
def import_search(
    operations: Operations,
    project_id: str,
    path: Path,
    *,
    create: bool = False,
    again: bool = False,
    search_id: str | None = None,
    name: str | None = None,
    stage_id: str | None = None,
    operation_id: str | None = None,
    on_read: OnProgress | None = None,
    choices: Choices | None = None,
    dry_run: bool = False,
) -> Document:
    """`create` adds a missing project and the file's screeners. `again` allows a repeated file.

    The result's `report` is None if the operation had read its file in an earlier call.
    """
    store, path = operations.store, Path(path)
    operation_id = uuid4().hex if operation_id is None else operation_id
    if search_id is None:
        search_id = digest(ascii(operation_id).encode())[:12]
    check_ids(project_id=project_id, search_id=search_id)
    project, report = find_project(store, project_id) or _new_project(project_id), Report()
    reader = read_studies(path, on_read, with_members(choices, project), report)
    studies, file_digest = opened(path, reader)
    name = name or path.name.encode(errors="replace").decode()
    parameters = {"name": name, "file_digest": file_digest, "create": create, "again": again}
    parameters.update(as_parameters(choices))
    tenant = store.catalogue.tenant.text(project_id)

    if dry_run:
        voters = Voters(path, project, stage_id, create)
        run_sync(require_format(store))
        record = {"tenant": tenant, "partition": search_id, "parameters": parameters}
        _require_importable(store, record)
        count = rehearse(store, record, _documents(studies, voters))
        names = [member["name"] for member in voters.new_members]
        return {
            "dry_run": True,
            "documents": count,
            "new_members": names,
            "report": report.if_complete(),
        }

    def load(worker: Worker) -> None:
        # Read again, now that no other import can add members.
        voters = Voters(path, find_project(store, project_id) or project, stage_id, create)
        stage(worker, _documents(studies, voters))
        worker.seal(members=voters.new_members)

    claim = Claim(SEARCH_IMPORT, tenant, operation_id, partition=search_id, parameters=parameters)
    done = operations.run(claim, load)
    members = run_sync(require_record(store, operation_id)).get("members", ())
    return {**done, "new_members": [it["name"] for it in members], "report": report.if_complete()}


def _documents(studies: Iterable[StudyRecord], voters: Voters) -> Iterator[Document]:
    for line, fields, votes in studies:
        if votes:
            fields["screenings"] = voters.screenings(line, votes)
        else:
            for vote in fields.get("screenings") or ():
                voters.note(line, vote["member_id"])
        yield fields


def _new_project(project_id: str) -> Document:
    stages = [{"id": "screening", "name": "Screening"}]
    return {"_id": project_id, "name": project_id, "deleted_at": None, "stages": stages}


class SearchImport(Import):
    """A new project and new members appear with the reveal, so a rollback has none to undo."""

    def begin(self, store: Store, record: Document, session: Session) -> None:
        searches = _require_importable(store, record, session)
        super().begin(store, record, session)
        if searches is not None:
            searches[record["partition"]] = _entry(record, "importing")
            save_entries(store, record["tenant"], session, searches=searches)

    def reveal(self, store: Store, record: Document, session: Session) -> None:
        project_id, key = record["tenant"], record["partition"]
        project = find_project(store, project_id, session)
        if project is None:
            if not record["parameters"]["create"]:
                return
            assert store.settings is not None
            store.settings.insert_one(project := _new_project(project_id), session=session)
        searches, members = entries_of(project, "searches"), entries_of(project, "members")
        searches[key] = {**_entry(record, "visible"), **searches.get(key, {}), "state": "visible"}
        for member in record.get("members", ()):
            members.setdefault(member["id"], member)
        save_entries(store, project_id, session, searches=searches, members=members)

    def discard(self, store: Store, record: Document, session: Session) -> None:
        project = find_project(store, record["tenant"], session)
        if project is None:
            return erase_import(store, session, record)
        searches = entries_of(project, "searches")
        searches.pop(record["partition"], None)
        return save_entries(store, record["tenant"], session, searches=searches)

    def keep(self, store: Store, record: Document, session: Session) -> None:
        self.reveal(store, record, session)
        if project := find_project(store, record["tenant"], session):
            # With no digest, the search does not stand in the way of importing the file again.
            key, name = record["partition"], f"{record['parameters']['name']} (aborted)"
            entry = {"id": key, "name": name, "state": "visible"}
            searches = {**entries_of(project, "searches"), key: entry}
            save_entries(store, record["tenant"], session, searches=searches)


def _require_importable(store: Store, record: Document, session: Session = None) -> Document | None:
    """The project's searches, or None if the import is to create the project."""
    project_id, parameters = record["tenant"], record["parameters"]
    project = find_project(store, project_id, session)
    if project is None:
        if parameters["create"]:
            return None
        raise DocumentNotFound(
            f"There is no project {project_id!r:.80}. Check the id, or pass --create."
        )
    searches = entries_of(live_project(project, project_id), "searches")
    if record["partition"] in searches:
        raise DocumentExists(
            f"The project has a search {record['partition']!r:.80}. Choose another id."
        )
    for key, search in searches.items():
        if search.get("file_digest") == parameters["file_digest"] and not parameters["again"]:
            restore = ", or restore that search" if search.get("state") == "deleted" else ""
            raise DocumentExists(
                f"This file was already imported as the search {key!r:.80}. "
                f"Pass --again to add its studies a second time{restore}."
            )
    return searches


def _entry(record: Document, state: str) -> Document:
    facts = {name: record["parameters"][name] for name in ("name", "file_digest")}
    return {"id": record["partition"], **facts, "state": state}
