"""The shapes that OpenAPI shows for rollups."""

from typing import Any

from pydantic import BaseModel, Field

from truetally.reader.sidecar.models import Body
from truetally.reader.sidecar.rollups.columns import Role


class RollupQuery(Body):
    match: dict[str, Any] = Field(
        default_factory=dict,
        description="Extended JSON. It may set the time field and the `by` fields, with values, "
        "comparison operators, $in, $nin and $exists. Other conditions stay as in the example.",
        examples=[{"placed": {"$gte": {"$date": "2026-03-01T00:00:00Z"}}, "channel": "web"}],
    )
    live: bool = Field(
        default=False, description="Run the pipeline itself. Only where `may_run_live` is true."
    )


class RollupAnswer(BaseModel):
    read_source: str
    fallback_reason: str | None
    rollup: str | None = Field(description="The rollup that served it, or null if it ran live.")
    as_of: str = Field(description="The snapshot's cluster time. Revisions sort as text.")
    documents: list[dict[str, Any]] = Field(description="In relaxed Extended JSON.")


class Time(BaseModel):
    field: str
    example_seconds: float | None = Field(description="The length of the example's own range.")


class By(BaseModel):
    field: str
    is_in_example: bool = Field(description="The example has a condition on it.")


class Column(BaseModel):
    path: str
    role: Role = Field(description="A group's key, or how its values make a total.")
    name: str
    period: str | None
    bin_size: int


class Table(BaseModel):
    facet: str | None
    columns: list[Column]
    is_limited: bool = Field(description="A $limit may have left groups out.")


class RollupSummary(BaseModel):
    name: str
    time: Time | None
    time_zone: str
    by: list[By]
    tables: list[Table]
    may_run_live: bool


class Rollups(BaseModel):
    items: list[RollupSummary]


class FieldValues(BaseModel):
    field: str
    values: list[Any] | None = Field(description="In Extended JSON. Null if there are too many.")


class Values(BaseModel):
    fields: list[FieldValues]
