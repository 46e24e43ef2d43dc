"""Work that only the lease holder may do. Anyone can ask for it and poll for the result."""

from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from pymongo import ReturnDocument

from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, listed
from truetally.store.store import Store

UNFINISHED = {"state": {"$in": ["queued", "running"]}}


async def submit(store: Store, kind: str, tenant: str | None, **options: Any) -> Document:
    """Joins an equal job that has not started, so requests cannot pile up."""
    job: Document = await maybe_await(
        store.jobs.find_one_and_update(
            {"state": "queued", "kind": kind, "tenant": tenant, "options": options},
            {"$setOnInsert": {"_id": uuid4().hex, "created_at": datetime.now(UTC)}},
            upsert=True,
            return_document=ReturnDocument.AFTER,
        )
    )
    return job


async def find_job(store: Store, job_id: str) -> Document | None:
    job: Document | None = await maybe_await(store.jobs.find_one({"_id": {"$eq": job_id}}))
    return job


async def unfinished_jobs(store: Store, only: str | None) -> list[Document]:
    """Oldest first."""
    selector = {**UNFINISHED, **({"_id": only} if only else {})}
    return await listed(store.jobs.find(selector, sort=[("created_at", 1)]))


async def update_job(store: Store, job_id: str, **fields: Any) -> bool:
    """False once the job is finished or cancelled."""
    if fields.get("state") in ("done", "failed", "cancelled"):
        fields["finished_at"] = datetime.now(UTC)
    result = await maybe_await(
        store.jobs.update_one({"_id": job_id, **UNFINISHED}, {"$set": fields})
    )
    return bool(result.matched_count)


def is_finished(job: Document) -> bool:
    return "finished_at" in job


def public_job(job: Document) -> Document:
    shown = {name: job.get(name) for name in ("kind", "state", "progress", "result", "error")}
    return {"id": job["_id"], "project": job["tenant"], **shown}
