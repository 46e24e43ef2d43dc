"""Deleting a question: a rewrite that removes its answers, and then its definition."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from truetally.hook.operations import Claim, Matching, Operations, Worker
from truetally.hook.operations.batches import BY_ID, follow_plan, with_ids
from truetally.mongo.failures import explained
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.review.commands.checks import check_ids, listed, live_project
from truetally.review.operations.projects import entries_of, find_project, holding_id, save_entries
from truetally.review.recovery import QUESTION_DELETE
from truetally.review.references import deleted_questions
from truetally.store.operations.fences import REWRITTEN
from truetally.store.operations.records import Record
from truetally.store.store import Store


class AnswerCount(NamedTuple):
    answers: int
    studies: int


@explained()
def count_answers(operations: Operations, project_id: str, question_id: str) -> AnswerCount:
    """What deleting the question would erase: suppressed answers and deleted searches' too."""
    check_ids(project_id=project_id, question_id=question_id)
    store = operations.store
    _require_question(store, project_id, question_id, None)
    owners = {"$in": [project_id, holding_id(project_id)], "$not": {"$type": "array"}}
    erased = {"$subtract": [{"$size": "$answers"}, {"$size": without_answers([question_id])}]}
    pipeline: list[Document] = [
        {"$match": {"project_id": owners, **_answering(question_id)}},
        {"$group": {"_id": None, "answers": {"$sum": erased}, "studies": {"$sum": 1}}},
    ]
    found = store.source.aggregate(pipeline, collation=SIMPLE).to_list()
    return AnswerCount(found[0]["answers"], found[0]["studies"]) if found else AnswerCount(0, 0)


def delete_question(
    operations: Operations, project_id: str, question_id: str, *, operation_id: str | None = None
) -> Document:
    check_ids(project_id=project_id, question_id=question_id)
    families = [it.name for it in operations.store.catalogue.stored if "answers" in it.tree]
    claim = Claim(
        QUESTION_DELETE,
        project_id,
        operation_id,
        families=families,
        effect="unavailable",
        parameters={"question_id": question_id},
    )
    return operations.run(claim)


def without_answers(question_ids: list[str]) -> Document:
    """The expression for a study's `answers`, less those to these questions."""
    is_kept = {"$not": {"$in": ["$$this.question_id", {"$literal": question_ids}]}}
    kept = {"$filter": {"input": "$answers", "cond": is_kept}}
    return {"$cond": [{"$isArray": "$answers"}, kept, "$answers"]}


class QuestionDeletion(Matching):
    reason = REWRITTEN

    def begin(self, store: Store, record: Record, session: Session) -> None:
        _require_question(store, record.tenant, _key(record), session)

    def selector(self, record: Record) -> Document:
        return _answering(_key(record))

    def change(self, store: Store, record: Record, items: list[Any], session: Session) -> None:
        studies = with_ids(self.matching(store, record), items)
        store.source.update_many(studies, _dropping(record), session=session, **BY_ID)

    def finish(self, worker: Worker) -> None:
        store, record = worker.store, worker.record
        follow_plan(worker, partial(self.change, store, record))
        worker.commit(partial(_mark, store, record, {"deleting": True}))
        worker.await_guarded_writes()
        worker.complete(self.reason, partial(self.save, store, record))

    def roll_back(self, worker: Worker) -> None:
        worker.commit(partial(_mark, worker.store, worker.record, {}))
        super().roll_back(worker)

    def save(self, store: Store, record: Record, session: Session) -> None:
        # Reviewers went on answering while the batches ran.
        late = self.matching(store, record)
        store.source.update_many(late, _dropping(record), collation=SIMPLE, session=session)
        project, key = find_project(store, record.tenant, session) or {}, _key(record)
        questions, stages = entries_of(project, "questions"), entries_of(project, "stages")
        searches = entries_of(project, "searches")
        save_entries(
            store,
            record.tenant,
            session,
            questions={name: it for name, it in questions.items() if name != key},
            stages={name: _not_asking(it, key) for name, it in stages.items()},
            searches={name: _remembering(it, key) for name, it in searches.items()},
        )
        # A write that was decided before the deletion may still come, and must be refused.
        remembered = {"deleted_questions": sorted({*deleted_questions(project), key})}
        assert store.settings is not None
        store.settings.update_one({"_id": record.tenant}, {"$set": remembered}, session=session)


def _require_question(store: Store, project_id: str, key: str, session: Session) -> None:
    project = live_project(find_project(store, project_id, session), project_id)
    listed(entries_of(project, "questions").get(key), "question", key)


def _answering(question_id: str) -> Document:
    return {"answers": {"$elemMatch": {"question_id": question_id}}}


def _key(record: Record) -> str:
    return str(record["parameters"]["question_id"])


def _mark(store: Store, record: Record, mark: Document, session: Session) -> None:
    questions = entries_of(find_project(store, record.tenant, session) or {}, "questions")
    if question := questions.get(_key(record)):
        unmarked = {name: it for name, it in question.items() if name != "deleting"}
        questions[_key(record)] = unmarked | mark
        save_entries(store, record.tenant, session, questions=questions)


def _dropping(record: Record) -> list[Document]:
    return [{"$set": {"answers": without_answers([_key(record)])}}]


def _not_asking(stage: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    asked = stage.get("questions")
    if not isinstance(asked, list):
        return stage
    return {**stage, "questions": [it for it in asked if it != key]}


def _remembering(search: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    """A deleted search's answers are dropped when it is restored."""
    if search.get("state") != "deleted":
        return search
    deletion = search.get("deletion") or {}
    deleted = sorted({*deletion.get("deleted_questions", ()), key})
    return {**search, "deletion": {**deletion, "deleted_questions": deleted}}
