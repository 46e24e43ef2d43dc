"""A project's routes. The gate has checked the token and the body's limits before any runs."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.security import HTTPBearer

from truetally.core.access import Caller, Principal
from truetally.reader.export import Format
from truetally.reader.reader import AsyncReader
from truetally.reader.sidecar import models
from truetally.reader.sidecar.events import EventStream
from truetally.reader.sidecar.gate import decode_segment
from truetally.reader.sidecar.links import viewer_of
from truetally.reader.sidecar.responses import (
    FILE_TYPES,
    file_response,
    json_response,
    without_hosts,
)

_ERRORS = {
    401: "No valid token",
    413: "The request or its answer is over a limit",
    422: "A malformed request",
    503: "No answer can be had now. Try again",
}

Responses = dict[int | str, dict[str, Any]]
FILE: Responses = {200: {"content": {media_type: {} for media_type in FILE_TYPES.values()}}}
EVENT_STREAM: Responses = {200: {"content": {"text/event-stream": {"schema": {"type": "string"}}}}}


def errors(meanings: dict[int, str]) -> Responses:
    return {status: {"model": models.Error, "description": it} for status, it in meanings.items()}


def api_router(prefix: str, not_found: str) -> APIRouter:
    return APIRouter(
        prefix=prefix,
        responses=errors({**_ERRORS, 404: not_found}),
        dependencies=[Depends(HTTPBearer(bearerFormat="JWT", auto_error=False))],
    )


def project_router() -> APIRouter:
    not_found = "An unknown, deleted or forbidden project, scope or job"
    return api_router("/api/projects/{project}/statistics", not_found)


router = project_router()


@dataclass
class _Call:
    reader: AsyncReader
    project: str
    caller: Principal

    @property
    def viewer(self) -> Caller:
        return viewer_of(self.caller, self.project)


async def _call(
    request: Request, project: Annotated[str, Path(description="Percent-encoded, / included.")]
) -> _Call:
    return _Call(
        request.app.state.reader, decode_segment(project), request.scope["bearer"].principal
    )


Call = Annotated[_Call, Depends(_call)]


@router.post("/current/query", response_model=models.Bundle)
async def query_current(call: Call, body: models.Selections) -> Response:
    """Blocks from one snapshot, which includes every write acknowledged before the request."""
    raise AssertionError("The gate answers this route. It stands here for OpenAPI and for 405.")


@router.post("/history/query", response_model=models.HistoryPage)
async def query_history(call: Call, body: models.HistoryQuery) -> Response:
    """A page of checkpoints, newest first, under today's permissions."""
    page = await call.reader.history(
        call.project, body.listed(), caller=call.viewer, limit=body.limit, cursor=body.cursor
    )
    return json_response(page.to_json())


@router.post(
    "/history/{checkpoint}/query",
    response_model=models.Bundle,
    responses=errors({410: "The checkpoint is compacted, damaged or incompatible"}),
)
async def query_checkpoint(call: Call, checkpoint: str, body: models.Selections) -> Response:
    """Blocks of one checkpoint, under today's permissions."""
    bundle = await call.reader.checkpoint(
        call.project, decode_segment(checkpoint), body.listed(), caller=call.viewer
    )
    return json_response(bundle.to_json())


@router.get("/scopes", response_model=models.Scopes)
async def list_scopes(call: Call) -> Response:
    """The selections that the caller may ask for, with names for their scopes."""
    return json_response(await call.reader.describe(call.project, caller=call.viewer))


@router.get("/events", response_class=Response, responses=EVENT_STREAM)
async def stream_events(
    call: Call, request: Request, last_event_id: Annotated[str, Header()] = ""
) -> Response:
    """Server-sent events that say when to read again. Each holds a revision and no counts."""
    subscription = await call.reader.subscribe(
        call.project, caller=call.viewer, after=last_event_id
    )
    expires_at = request.scope["bearer"].expires_at
    return EventStream(subscription, request.app.state.streams, expires_at)


@router.get(
    "/export",
    response_class=Response,
    responses=FILE | errors({410: "The checkpoint is compacted, damaged or incompatible"}),
)
async def export(
    call: Call,
    format: Format = "csv",
    checkpoint: Annotated[str, Query(description="One checkpoint, instead of now.")] = "",
    history: Annotated[bool, Query(description="Every checkpoint, instead of now.")] = False,
) -> Response:
    """Every scope as one file, for an admin."""
    content = await call.reader.export(
        call.project,
        caller=call.viewer,
        format=format,
        checkpoint_id=checkpoint or None,
        history=history,
    )
    return file_response(content, f"{call.project[:100]}-statistics", format)


def _add_job_routes(kind: Literal["audit", "rebuild", "checkpoint"], meaning: str) -> None:
    @router.post(
        f"/{kind}s",
        name=f"request_{kind}",
        description=f"{meaning} For an admin. The projector does it: poll the `Location`.",
        status_code=202,
        response_model=models.Job,
    )
    async def request_job(call: Call) -> Response:
        job = await call.reader.request_job(call.project, kind, caller=call.caller)
        place = router.prefix.format(project=quote(call.project, safe=""))
        return json_response(job, 202, location=f"{place}/jobs/{job['id']}")


_add_job_routes("audit", "Compares the stored counts with a recount, and repairs them.")
_add_job_routes("rebuild", "Recounts the project.")
_add_job_routes("checkpoint", "Records the project's statistics in its history.")


@router.get("/jobs/{job}", response_model=models.Job)
async def read_job(call: Call, job: str) -> Response:
    """An audit, rebuild or checkpoint that was asked for. For an admin."""
    found = await call.reader.job(call.project, decode_segment(job), caller=call.caller)
    return json_response({**found, "error": without_hosts(found["error"])})
