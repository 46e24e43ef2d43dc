"""Moves a search's studies between their project and its holding id."""

from collections.abc import Iterator
from typing import Any

from bson import MaxKey, MinKey

from truetally.core.footprint import plain_number
from truetally.core.keys import spell
from truetally.hook.operations import Worker
from truetally.hook.operations.batches import BY_ID, drain, with_ids
from truetally.hook.operations.partitions import spelled_alike
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import SIMPLE, Document, Session
from truetally.review.operations.projects import entries_of, find_project, holding_id
from truetally.review.operations.questions import without_answers
from truetally.store.store import Store

_MOVES_PER_SHARDED_BATCH = 100
_NO_ARRAY = {"$not": {"$type": "array"}}


def _studies(owner: object, search_id: str) -> Document:
    """`owner` is a project's id or its holding id. A study may name its search by an ObjectId."""
    return {
        "project_id": {"$eq": owner, **_NO_ARRAY},
        "search_id": {"$in": spelled_alike([search_id]), **_NO_ARRAY},
    }


def has_studies(store: Store, owner: object, search_id: str, session: Session = None) -> bool:
    selector = _studies(owner, search_id)
    return store.source.find_one(selector, ["_id"], collation=SIMPLE, session=session) is not None


def parked_searches(store: Store) -> Iterator[tuple[str, str, int]]:
    """Each project and search that has studies under a holding id, and their number."""
    held = {"$gt": {"deleted_from": MinKey()}, "$lt": {"deleted_from": MaxKey()}}
    place = {"project": "$project_id.deleted_from", "search": "$search_id"}
    pipeline: list[Document] = [
        {"$match": {"project_id": held}},
        {"$group": {"_id": place, "studies": {"$sum": 1}}},
        {"$match": {"_id.project": {"$type": "string"}}},
        {"$sort": {"_id": 1}},
    ]
    for found in store.source.aggregate(pipeline, collation=SIMPLE).to_list():
        search_id = spell(plain_number(found["_id"].get("search")))
        yield found["_id"]["project"], search_id, found["studies"]


def park(worker: Worker) -> None:
    holding = {"$literal": holding_id(worker.record.tenant)}
    released = {"$cond": [{"$isArray": "$reservations"}, [], "$reservations"]}
    _move(worker, worker.record.tenant, {"project_id": holding, "reservations": released})


def bring_back(worker: Worker) -> None:
    project_id = worker.record.tenant
    fields: Document = {"project_id": {"$literal": project_id}}
    project = find_project(worker.store, project_id) or {}
    search = entries_of(project, "searches").get(worker.record.partition, {})
    deletion = search.get("deletion") or {}
    # The first kind were removed by any program, the second perhaps added again since.
    gone = set(deletion.get("questions", ())) - entries_of(project, "questions").keys()
    if gone := gone.union(deletion.get("deleted_questions", ())):
        fields["answers"] = without_answers(sorted(gone))
    _move(worker, holding_id(project_id), fields)


def _move(worker: Worker, origin: object, fields: Document) -> None:
    source, update = worker.store.source, [{"$set": fields}]
    selector = _studies(origin, worker.record.partition)

    def together(ids: list[Any], session: Session) -> None:
        source.update_many(with_ids(selector, ids), update, session=session, **BY_ID)

    def singly(ids: list[Any], session: Session) -> None:
        for study in source.find(with_ids(selector, ids), list(selector), session=session, **BY_ID):
            exactly = {name: {"$eq": value} for name, value in study.items()}
            source.update_one(exactly, update, collation=SIMPLE, session=session)

    if run_sync(worker.store.topology()).is_sharded:
        # The project id may be the shard key, which changes one document per command.
        drain(worker, selector, singly, _MOVES_PER_SHARDED_BATCH)
    else:
        drain(worker, selector, together)
