"""Work that only the lease holder may do. Anyone can ask for it and poll for the result."""

from datetime import UTC, datetime
from typing import Literal, NamedTuple
from uuid import uuid4

from pymongo import ReturnDocument

from truetally.core.errors import TruetallyError
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, listed
from truetally.store.store import Store

State = Literal["queued", "running", "done", "failed", "cancelled"]

_UNFINISHED = ("queued", "running")
_IS_UNFINISHED = {"state": {"$in": list(_UNFINISHED)}}


class Progress(NamedTuple):
    """Of a job over every tenant, in the order of their ids. `results` counts the outcomes."""

    done: int
    total: int
    after: str
    results: dict[str, int]


class Job(NamedTuple):
    """With no `tenant` it covers them all. `checkpointed` is the last to have had its turn."""

    id: str
    kind: str
    tenant: str | None
    state: State
    progress: Progress | None
    checkpointed: str | None
    failures: int
    result: Document | None
    error: Document | None

    @classmethod
    def parse(cls, document: Document) -> Job:
        get = document.get
        return cls(
            document["_id"],
            document["kind"],
            document["tenant"],
            document["state"],
            Progress(**document["progress"]) if get("progress") else None,
            get("checkpointed"),
            get("failures", 0),
            get("result"),
            get("error"),
        )

    @property
    def is_finished(self) -> bool:
        return self.state not in _UNFINISHED

    def public(self) -> Document:
        return {
            "id": self.id,
            "project": self.tenant,
            "kind": self.kind,
            "state": self.state,
            "progress": self.progress._asdict() if self.progress else None,
            "result": self.result,
            "error": self.error,
        }


async def submit(store: Store, kind: str, tenant: str | None) -> Job:
    """Joins an equal job that has not started, so requests cannot pile up."""
    found = await maybe_await(
        store.jobs.find_one_and_update(
            {"state": "queued", "kind": kind, "tenant": tenant},
            {"$setOnInsert": {"_id": uuid4().hex, "created_at": datetime.now(UTC)}},
            upsert=True,
            return_document=ReturnDocument.AFTER,
        )
    )
    return Job.parse(found)


async def is_done_since(store: Store, kind: str, tenant: str, since: datetime) -> bool:
    selector = {"state": "done", "kind": kind, "tenant": tenant, "finished_at": {"$gt": since}}
    return await maybe_await(store.jobs.find_one(selector, ["_id"])) is not None


async def find_job(store: Store, job_id: str) -> Job | None:
    found = await maybe_await(store.jobs.find_one({"_id": {"$eq": job_id}}))
    return Job.parse(found) if found else None


async def unfinished_jobs(store: Store, only: str | None) -> list[Job]:
    """Oldest first."""
    selector = {**_IS_UNFINISHED, **({"_id": only} if only else {})}
    return list(map(Job.parse, await listed(store.jobs.find(selector, sort=[("created_at", 1)]))))


async def start(store: Store, job: Job) -> bool:
    """False once the job is finished or cancelled, as with each note below."""
    return await _update(store, job, state="running")


async def note_progress(store: Store, job: Job, progress: Progress) -> bool:
    return await _update(store, job, progress=progress._asdict())


async def note_checkpointed(store: Store, job: Job, tenant: str) -> bool:
    return await _update(store, job, checkpointed=tenant)


async def note_failure(store: Store, job: Job) -> bool:
    return await _update(store, job, failures=job.failures + 1)


async def finish(store: Store, job: Job, result: Document) -> None:
    await _end(store, job, "done", result=result)


async def fail(store: Store, job: Job, error: TruetallyError) -> None:
    await _end(store, job, "failed", error=error.to_dict())


async def cancel(store: Store, job: Job) -> None:
    await _end(store, job, "cancelled")


async def _end(store: Store, job: Job, state: State, **fields: object) -> None:
    await _update(store, job, state=state, finished_at=datetime.now(UTC), **fields)


async def _update(store: Store, job: Job, **fields: object) -> bool:
    selector = {"_id": job.id, **_IS_UNFINISHED}
    result = await maybe_await(store.jobs.update_one(selector, {"$set": fields}))
    return bool(result.matched_count)
