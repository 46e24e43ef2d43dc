"""The routes of rollups. The gate has checked the token and the body's limits before any runs."""

from typing import Annotated

from fastapi import APIRouter, Depends, Header, Request, Response

from truetally.reader.export import Format
from truetally.reader.sidecar.events import EventStream
from truetally.reader.sidecar.gate import decode_segment
from truetally.reader.sidecar.responses import file_response, json_response
from truetally.reader.sidecar.rollups import calls, columns, filters, models
from truetally.reader.sidecar.rollups.table import as_csv
from truetally.reader.sidecar.routes import EVENT_STREAM, FILE, api_router
from truetally.store.rollups.records import Rollup

router: APIRouter = api_router("/api/rollups", "An unknown or forbidden rollup")


async def _call(request: Request, name: str) -> calls.Call:
    state = request.app.state
    grant = await state.reader.grant(decode_segment(name), request.scope["bearer"].principal)
    return calls.Call(state.reader, grant, state.settings.compare_live)


Call = Annotated[calls.Call, Depends(_call)]


@router.get("", response_model=models.Rollups)
async def list_rollups(request: Request) -> models.Rollups:
    """Those that the token may read, with what `match` may set and the shape of their answers."""
    state = request.app.state
    grants = await state.reader.grants(request.scope["bearer"].principal)
    return models.Rollups(items=[_summary(it.rollup, state.settings.compare_live) for it in grants])


@router.post("/{name}/query", response_model=models.RollupAnswer)
async def query_rollup(call: Call, body: models.RollupQuery | None = None) -> Response:
    """The pipeline's result, at a snapshot with every write acknowledged before the request."""
    raise AssertionError("The gate answers this route. It stands here for OpenAPI and for 405.")


@router.post("/{name}/export", response_class=Response, responses=FILE)
async def export_rollup(
    call: Call, format: Format = "csv", body: models.RollupQuery | None = None
) -> Response:
    """The same answer as a file."""
    rollup = call.grant.rollup
    facets = [it.facet for it in rollup.definition.shape.branches if it.facet is not None]
    write = calls.as_json if format == "json" else lambda answer: as_csv(answer, facets)
    return file_response(await call.written(body, write), rollup.name, format)


@router.get("/{name}/values", response_model=models.Values)
async def list_rollup_values(call: Call) -> Response:
    """The values of each `by` field, to offer as choices. The newest may be missing."""
    fields = [
        {"field": field, "values": await call.reader.values(call.grant, field)}
        for field in filters.by_fields(call.grant.rollup)
    ]
    return json_response(calls.extended_json({"fields": fields}))


@router.get("/{name}/events", response_class=Response, responses=EVENT_STREAM)
async def stream_rollup_events(
    call: Call, request: Request, last_event_id: Annotated[str, Header()] = ""
) -> Response:
    """Server-sent events that say when to query again. None tells of another claim's documents."""
    subscription = await call.reader.follow(call.grant, last_event_id)
    return EventStream(subscription, request.app.state.streams, request.scope["bearer"].expires_at)


def _summary(rollup: Rollup, may_run_live: bool) -> models.RollupSummary:
    """It holds no value of the example, which may be another tenant's."""
    definition = rollup.definition
    times = [
        models.Time(field=it, example_seconds=columns.example_seconds(definition, it))
        for it in filters.time_fields(rollup)
    ]
    return models.RollupSummary(
        name=rollup.name,
        time=next(iter(times), None),
        time_zone=columns.time_zone_of(definition),
        by=[
            models.By(field=it, is_in_example=filters.is_in_example(rollup, it))
            for it in filters.by_fields(rollup)
        ],
        tables=list(map(models.Table.model_validate, columns.tables_of(definition))),
        may_run_live=may_run_live,
    )
