"""Routes by which another program fences a tenant or rewrites it, while it writes as it likes."""

from fastapi import Response
from pydantic import Field

from truetally.core.keys import digest, to_json
from truetally.reader.sidecar import models
from truetally.reader.sidecar.gate import decode_segment
from truetally.reader.sidecar.responses import json_response
from truetally.reader.sidecar.routes import Call, errors, project_router
from truetally.store import operations

router = project_router()

_TAKEN = errors({409: "Another operation holds a family, or the key was used otherwise"})


class OpenRewrite(models.Operation):
    token: str = Field(description="Finishes the rewrite. Opening it again gives a new one.")


class RewriteToken(models.Body):
    token: str


def _operation_id(tenant: str, key: str | None) -> str | None:
    # Operation ids span tenants, so no admin may choose one outright.
    return None if key is None else digest(to_json([tenant, key]))


@router.post("/fences", status_code=201, response_model=models.Operation, responses=_TAKEN)
async def open_fence(call: Call, body: models.Fence | None = None) -> Response:
    """Makes reads live until the release. For an admin."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    wanted = body or models.Fence()
    opened = await operations.open_fence(
        call.reader.store,
        tenant,
        _operation_id(tenant, wanted.key),
        wanted.families,
        wanted.seconds,
    )
    return json_response(opened, 201)


@router.post("/fences/{fence}/release", response_model=models.Operation)
async def release_fence(call: Call, fence: str) -> Response:
    """Ends a fence, and has its families recounted. For an admin. Safe to repeat."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    released = await operations.release_fence(call.reader.store, tenant, decode_segment(fence))
    return json_response(released)


@router.post("/rewrites", status_code=201, response_model=OpenRewrite, responses=_TAKEN)
async def open_rewrite(call: Call, body: models.Fence | None = None) -> Response:
    """Refuses reads with a 503 until it is finished, for a change in passes. For an admin."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    wanted = body or models.Fence()
    opened = await operations.open_rewrite(
        call.reader.store,
        tenant,
        _operation_id(tenant, wanted.key),
        wanted.families,
        wanted.seconds,
    )
    return json_response(opened, 201)


@router.post(
    "/rewrites/{rewrite}/finish",
    response_model=models.Operation,
    responses=errors({409: "It was aborted, or opened again with a new token"}),
)
async def finish_rewrite(call: Call, rewrite: str, body: RewriteToken) -> Response:
    """Serves its families again. For an admin. Safe to repeat."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    finished = await operations.finish_rewrite(
        call.reader.store, tenant, decode_segment(rewrite), body.token
    )
    return json_response(finished)


@router.get("/operations", response_model=models.Operations)
async def list_operations(call: Call) -> Response:
    """Fences and other operations: every unfinished one, then the latest. For an admin."""
    tenant = await call.reader.require_admin(call.project, call.caller)
    return json_response({"items": await operations.list_operations(call.reader.store, tenant)})
