"""The shapes that OpenAPI shows. Answers are written by the reader and never pass through these."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from truetally.core.lifecycle import FallbackReason, Lifecycle
from truetally.reader.bundle import ReadSource
from truetally.reader.sidecar.bodies import MAX_CONSUMER_LENGTH


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Selection(Body):
    metric: str
    scope: str


class Selections(Body):
    selections: list[Selection] = Field(description="An empty list asks for the overview.")
    consumer: str | None = Field(
        default=None,
        max_length=MAX_CONSUMER_LENGTH,
        description="A name whose serve switch a current query obeys.",
    )

    def listed(self) -> list[dict[str, str]]:
        return [selection.model_dump() for selection in self.selections]


class HistoryQuery(Selections):
    limit: int = Field(default=20, ge=1, description="Checkpoints on the page.")
    cursor: str | None = Field(default=None, description="The previous page's `next_cursor`.")


class Error(BaseModel):
    error: str = Field(description="A stable name.")
    message: str = Field(description="What happened and what to do.")


class Block(BaseModel):
    metric: str
    scope: str
    lifecycle: Lifecycle
    values: dict[str, Any]


class Bundle(BaseModel):
    read_source: ReadSource
    fallback_reason: FallbackReason | None
    as_of: str = Field(description="The snapshot's cluster time. Revisions sort as text.")
    source_revision: str
    projection_revision: str | None
    mode_epoch: int
    checkpoint_id: str | None
    catalogue_version: str
    configuration_digest: str
    content_digest: str
    observed_at: str
    format_version: int
    trigger: str
    blocks: list[Block]


class UnreadableCheckpoint(BaseModel):
    error: Literal["HistoryCheckpointUnavailable"]
    checkpoint_id: str
    observed_at: str
    reason: str


class Gap(BaseModel):
    """UTC days without a checkpoint, both ends included."""

    first: str = Field(alias="from")
    to: str


class HistoryPage(BaseModel):
    items: list[Bundle | UnreadableCheckpoint]
    gaps: list[Gap]
    next_cursor: str | None


class Scopes(BaseModel):
    as_of: str
    selections: list[Selection]
    labels: dict[str, str] = Field(description='Names by scope. The project\'s own is under "".')
    is_admin: bool
    may_export: bool


class Job(BaseModel):
    id: str
    project: str
    kind: str
    state: Literal["queued", "running", "done", "failed", "cancelled"]
    progress: dict[str, Any] | None
    result: dict[str, Any] | None
    error: Error | None


class Fence(Body):
    key: str | None = Field(
        default=None, max_length=200, description="Opening with the same key extends the fence."
    )
    families: list[str] | None = Field(default=None, description="Default: all.")
    seconds: float | None = Field(default=None, description="Until it counts as abandoned.")


class Operation(BaseModel):
    id: str
    kind: str
    project: str
    state: str
    abandoned: bool
    families: list[str]
    created_at: str
    expires_at: str | None
    finished_at: str | None


class Operations(BaseModel):
    items: list[Operation]
