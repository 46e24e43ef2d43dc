"""The route by which a platform checks its own numbers against ours."""

from typing import Any

from fastapi import Response
from pydantic import BaseModel, Field

from truetally.core.errors import InvalidSelection
from truetally.core.selection import Selection
from truetally.reader.legacy import Result
from truetally.reader.sidecar import models
from truetally.reader.sidecar.responses import json_response
from truetally.reader.sidecar.routes import Call, project_router

router = project_router()


class LegacyBlock(models.Selection):
    values: dict[str, Any] = Field(description="Some or all of the block's fields.")


class LegacyNumbers(models.Body):
    blocks: list[LegacyBlock]
    since: str | None = Field(
        default=None, description="The `as_of` of an answer from before they were calculated."
    )


class Difference(BaseModel):
    metric: str
    scope: str
    field: str
    legacy: Any
    ours: Any


class Comparison(BaseModel):
    result: Result
    compared: int
    differences: list[Difference]
    as_of: str
    read_source: str


@router.post("/comparisons", response_model=Comparison)
async def compare_legacy_numbers(call: Call, body: LegacyNumbers) -> Response:
    """The differences between the platform's own numbers and ours. For an admin."""
    numbers = {Selection(it.metric, it.scope): it.values for it in body.blocks}
    if len(numbers) < len(body.blocks):
        raise InvalidSelection("A selection is given twice. Give all its numbers together.")
    found = await call.reader.compare(call.project, numbers, caller=call.caller, since=body.since)
    return json_response(found.to_dict())
