"""Routes by which another program fences a project while it writes as it likes."""

from fastapi import Response

from truetally.core.keys import digest, to_json
from truetally.reader.sidecar import models
from truetally.reader.sidecar.gate import decode_segment
from truetally.reader.sidecar.responses import json_response
from truetally.reader.sidecar.routes import Call, errors, project_router
from truetally.store import operations

router = project_router()


@router.post(
    "/fences",
    status_code=201,
    response_model=models.Operation,
    responses=errors({409: "Another operation holds a family, or the key was used otherwise"}),
)
async def open_fence(call: Call, body: models.Fence | None = None) -> Response:
    """Makes reads live until the release. For an admin."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    wanted = body or models.Fence()
    # Operation ids span projects, so no admin may choose one outright.
    fence = None if wanted.key is None else digest(to_json([tenant, wanted.key]))
    opened = await operations.open_fence(
        call.reader.store, tenant, fence, wanted.families, wanted.seconds
    )
    return json_response(opened, 201)


@router.post("/fences/{fence}/release", response_model=models.Operation)
async def release_fence(call: Call, fence: str) -> Response:
    """Ends a fence, and has its families recounted. For an admin. Safe to repeat."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    released = await operations.release_fence(call.reader.store, tenant, decode_segment(fence))
    return json_response(released)


@router.get("/operations", response_model=models.Operations)
async def list_operations(call: Call) -> Response:
    """Fences and other operations: every unfinished one, then the latest. For an admin."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    return json_response({"items": await operations.list_operations(call.reader.store, tenant)})
