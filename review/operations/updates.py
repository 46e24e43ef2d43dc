"""SyRF's bulk update. The whole file is checked and stored before any study changes."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from pymongo import UpdateOne

from truetally.core import Unclassified
from truetally.core.errors import InvalidCommand
from truetally.core.keys import spell
from truetally.hook.operations import Claim, Operations, Planned, Worker
from truetally.hook.operations.batches import BY_ID, owned_by, store_plan, with_ids
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.review.commands.checks import check_ids, live_project
from truetally.review.commands.edits import put
from truetally.review.files import BulkUpdate, Choices, Report, read_bulk_updates
from truetally.review.files.faults import quoted
from truetally.review.files.records import OnProgress
from truetally.review.operations.projects import find_project
from truetally.review.operations.study_index import PROJECTION, Indexed, StudyIndex
from truetally.review.operations.voters import Voters, as_parameters, fault_in, opened
from truetally.review.recovery import FILE_UPDATE
from truetally.store.store import Store


def update_studies(
    operations: Operations,
    project_id: str,
    path: Path,
    *,
    stage_id: str | None = None,
    operation_id: str | None = None,
    on_read: OnProgress | None = None,
    choices: Choices | None = None,
) -> Document:
    check_ids(project_id=project_id)
    store, path, report = operations.store, Path(path), Report()
    rows, file_digest = opened(path, read_bulk_updates(path, on_read, choices, report))

    def load(worker: Worker) -> None:
        voters = Voters(path, find_project(store, project_id) or {}, stage_id, create=False)
        pipeline = [{"$match": operations.visible_filter(project_id)}, {"$project": PROJECTION}]
        with closing(StudyIndex(store.source.aggregate(pipeline, collation=SIMPLE))) as index:
            store_plan(worker, _items(path, rows, index, voters))

    parameters = {"file_digest": file_digest, "stage_id": stage_id, **as_parameters(choices)}
    done = operations.run(Claim(FILE_UPDATE, project_id, operation_id, parameters=parameters), load)
    return {**done, "report": report.if_complete()}


def _items(
    path: Path, rows: Iterable[BulkUpdate], index: StudyIndex, voters: Voters
) -> Iterator[tuple[Document, int]]:
    for row in rows:
        study = _named_study(path, row, index)
        votes = voters.screenings(row.line, row.votes)
        item = {"id": study.id, "set": row.set_fields, "unset": row.unset_fields, "votes": votes}
        yield item, study.size + len(repr(item).encode())


def _named_study(path: Path, row: BulkUpdate, index: StudyIndex) -> Indexed:
    found = index.find(row.study_id)
    if not found:
        problem = "is not a study of this project. Correct the id, or remove the row."
    elif len(found) > 1:
        problem = "fits several studies, as after importing a file twice. Write the study's _id."
    elif (first := index.first_line(found[0], row.line)) != row.line:
        problem = f"is the same study as on line {first}. Keep one of the two."
    elif row.votes and not found[0].takes_votes:
        problem = "is a study with a malformed `screenings`. Correct that first."
    else:
        return found[0]
    raise fault_in(path, row.line, f"{quoted(row.study_id)} {problem}", "studyId")


class FileUpdate(Planned):
    def begin(self, store: Store, record: Document, session: Session) -> None:
        live_project(find_project(store, record["tenant"], session), record["tenant"])

    def change(self, store: Store, record: Document, items: list[Any], session: Session) -> None:
        owned = owned_by(store, record)
        voted = with_ids(owned, [item["id"] for item in items if item["votes"]])
        found = store.source.find(voted, {"screenings": 1}, session=session, **BY_ID)
        studies = {repr(study["_id"]): study for study in found}
        writes = []
        for item in items:
            fields = dict(item["set"])
            if study := studies.get(repr(item["id"])):
                fields["screenings"] = _with_votes(study, item["votes"])
            update = {"$set": fields, "$unset": dict.fromkeys(item["unset"], "")}
            writes.append(UpdateOne({"_id": {"$eq": item["id"]}, **owned}, update))
        store.source.bulk_write(writes, session=session)


def _with_votes(study: Document, votes: list[Document]) -> list[Document]:
    try:
        for vote in votes:
            study = _with_vote(study, vote)
    except Unclassified:
        raise InvalidCommand(
            f"Study {spell(study['_id'])!r:.80} has a malformed `screenings`. Correct that first."
        ) from None
    return list(study["screenings"])


def _with_vote(study: Document, vote: Document) -> Document:
    return put(study, "screenings", lambda it: it.get("member_id") == vote["member_id"], vote)
