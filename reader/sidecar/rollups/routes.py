"""The routes of rollups. The gate has checked the token and the body's limits before any runs."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from typing import Annotated

from bson import json_util
from fastapi import APIRouter, Depends, Header, Request, Response

from truetally.core.errors import InvalidSelection, StatisticsResponseCapacityExceeded
from truetally.reader.export import Format
from truetally.reader.rollups.answers import Answer
from truetally.reader.sidecar.events import EventStream
from truetally.reader.sidecar.gate import decode_segment
from truetally.reader.sidecar.responses import file_response, json_response
from truetally.reader.sidecar.rollups import columns, filters, models
from truetally.reader.sidecar.rollups.reader import Grant, SidecarReader
from truetally.reader.sidecar.rollups.table import as_csv
from truetally.reader.sidecar.routes import EVENT_STREAM, FILE, api_router
from truetally.store.rollups.records import Rollup

# More documents than this are written away from the event loop.
_FEW_DOCUMENTS = 200

router: APIRouter = api_router("/api/rollups", "An unknown or forbidden rollup")


@dataclass
class _Call:
    reader: SidecarReader
    grant: Grant
    may_run_live: bool

    async def answer(self, query: models.RollupQuery | None) -> Answer:
        query = query or models.RollupQuery()
        if query.live and not self.may_run_live:
            raise InvalidSelection("This sidecar runs nothing live on request. Leave out `live`.")
        return await self.reader.answer(self.grant, query.match, query.live)

    async def written(self, answer: Answer, write: Callable[[Answer], bytes]) -> bytes:
        is_small = len(answer) <= _FEW_DOCUMENTS
        content = write(answer) if is_small else await asyncio.to_thread(write, answer)
        if len(content) > (most := self.reader.database_store.config.max_response_bytes):
            raise StatisticsResponseCapacityExceeded(
                f"The answer is over {most} bytes. Narrow the range or the filters."
            )
        return content


async def _call(request: Request, name: str) -> _Call:
    state = request.app.state
    grant = await state.reader.grant(decode_segment(name), request.scope["bearer"].principal)
    return _Call(state.reader, grant, state.settings.compare_live)


Call = Annotated[_Call, Depends(_call)]


@router.get("", response_model=models.Rollups)
async def list_rollups(request: Request) -> models.Rollups:
    """Those that the token may read, with what `match` may set and the shape of their answers."""
    state = request.app.state
    grants = await state.reader.grants(request.scope["bearer"].principal)
    return models.Rollups(items=[_summary(it.rollup, state.settings.compare_live) for it in grants])


@router.post("/{name}/query", response_model=models.RollupAnswer)
async def query_rollup(call: Call, body: models.RollupQuery | None = None) -> Response:
    """The pipeline's result, at a snapshot with every write acknowledged before the request."""
    started = perf_counter()
    answer = await call.answer(body)
    timing = {"server-timing": f"answer;dur={1000 * (perf_counter() - started):.2f}"}
    return json_response(await call.written(answer, _as_json), 200, **timing)


@router.post("/{name}/export", response_class=Response, responses=FILE)
async def export_rollup(
    call: Call, format: Format = "csv", body: models.RollupQuery | None = None
) -> Response:
    """The same answer as a file."""
    rollup = call.grant.rollup
    facets = [it.facet for it in rollup.definition.shape.branches if it.facet is not None]
    write = _as_json if format == "json" else lambda answer: as_csv(answer, facets)
    return file_response(await call.written(await call.answer(body), write), rollup.name, format)


@router.get("/{name}/values", response_model=models.Values)
async def list_rollup_values(call: Call) -> Response:
    """The values of each `by` field, to offer as choices. The newest may be missing."""
    fields = [
        {"field": field, "values": await call.reader.values(call.grant, field)}
        for field in filters.by_fields(call.grant.rollup)
    ]
    return json_response(_extended_json({"fields": fields}))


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


def _as_json(answer: Answer) -> bytes:
    facts = ("read_source", "fallback_reason", "rollup", "as_of")
    return _extended_json({**{it: getattr(answer, it) for it in facts}, "documents": list(answer)})


def _extended_json(document: object) -> bytes:
    return json_util.dumps(document, json_options=filters.EXTENDED_JSON).encode()
