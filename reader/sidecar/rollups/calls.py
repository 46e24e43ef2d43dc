"""A request's question to a rollup, and its answer as bytes."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from bson import json_util
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from truetally.core.access import Principal
from truetally.core.errors import InvalidSelection, StatisticsResponseCapacityExceeded
from truetally.reader.coalescer import Coalescer
from truetally.reader.rollups.answers import Answer
from truetally.reader.sidecar.bodies import parse_json
from truetally.reader.sidecar.rollups import filters
from truetally.reader.sidecar.rollups.models import RollupQuery
from truetally.reader.sidecar.rollups.reader import Grant, SidecarReader

# More documents than this are written away from the event loop.
_FEW_DOCUMENTS = 200


@dataclass
class Call:
    reader: SidecarReader
    grant: Grant
    may_run_live: bool

    async def written(self, query: RollupQuery | None, write: Callable[[Answer], bytes]) -> bytes:
        query = query or RollupQuery()
        if query.live and not self.may_run_live:
            raise InvalidSelection("This sidecar runs nothing live on request. Leave out `live`.")
        answer = await self.reader.answer(self.grant, query.match, query.live)
        is_small = len(answer) <= _FEW_DOCUMENTS
        content = write(answer) if is_small else await asyncio.to_thread(write, answer)
        if len(content) > (most := self.reader.database_store.config.max_response_bytes):
            raise StatisticsResponseCapacityExceeded(
                f"The answer is over {most} bytes. Narrow the range or the filters."
            )
        return content


class SharedQueries:
    """Requests that wait together share an answer, if they ask the same and may read the same."""

    def __init__(self, reader: SidecarReader, may_run_live: bool) -> None:
        self._reader = reader
        self._may_run_live = may_run_live
        self._waiting: WeakValueDictionary[object, Coalescer[bytes]] = WeakValueDictionary()

    async def answer(self, name: str, principal: Principal, body: bytes) -> bytes:
        grant = await self._reader.grant(name, principal)
        key = grant.rollup.id, repr(grant.bound), body
        if (shared := self._waiting.get(key)) is None:
            shared = self._waiting[key] = Coalescer(self._reader.database_store.driver.gate())
        return await shared.join(partial(self._answer, grant, body))

    async def _answer(self, grant: Grant, body: bytes) -> bytes:
        return await Call(self._reader, grant, self._may_run_live).written(_parse(body), as_json)


def _parse(body: bytes) -> RollupQuery | None:
    given = parse_json(body) if body else None
    try:
        return None if given is None else RollupQuery.model_validate(given)
    except ValidationError as error:
        problems = [{**it, "loc": ("body", *it["loc"])} for it in error.errors()]
        raise RequestValidationError(problems) from None


def as_json(answer: Answer) -> bytes:
    facts = ("read_source", "fallback_reason", "rollup", "as_of")
    return extended_json({**{it: getattr(answer, it) for it in facts}, "documents": list(answer)})


def extended_json(document: object) -> bytes:
    return json_util.dumps(document, json_options=filters.EXTENDED_JSON).encode()
