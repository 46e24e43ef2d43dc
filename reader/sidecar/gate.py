"""What every request passes: its token, its body's limits, the common headers, the metrics.

Queries are answered here, since the framework's routing would cost more than the read.
"""

import re
from collections.abc import Awaitable, Callable
from time import perf_counter
from urllib.parse import unquote_to_bytes

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from truetally.core.access import Principal
from truetally.core.errors import StatisticsUnavailable
from truetally.reader.sidecar import telemetry
from truetally.reader.sidecar.bodies import parse_json, parse_query, read_body
from truetally.reader.sidecar.links import viewer_of
from truetally.reader.sidecar.responses import COMMON_HEADERS, error_response
from truetally.reader.sidecar.rollups.calls import SharedQueries
from truetally.reader.sidecar.rollups.reader import SidecarReader
from truetally.reader.sidecar.tokens import Bearer, Tokens

_API = b"/api/"
_CURRENT_QUERY = re.compile(rb"/api/projects/([^/]+)/statistics/current/query")
_ROLLUP_QUERY = re.compile(rb"/api/rollups/([^/]+)/query")
_JSON = (b"content-type", b"application/json")

# From a project's or a rollup's name, the caller and the body, to the answer's JSON.
Query = Callable[[str, Principal, bytes], Awaitable[bytes]]


def decode_segment(segment: bytes | str) -> str:
    try:
        return unquote_to_bytes(segment).decode()
    except UnicodeError:
        raise StatisticsUnavailable() from None


class Gate:
    def __init__(
        self, routes: ASGIApp, reader: SidecarReader, tokens: Tokens, may_run_live: bool
    ) -> None:
        self._routes = routes
        self._reader = reader
        self._tokens = tokens
        self._queries: dict[str, Query] = {
            "query_current": self._query_current,
            "query_rollup": SharedQueries(reader, may_run_live).answer,
        }
        self._max_body_bytes = reader.database_store.config.max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._routes(scope, receive, send)
        if scope["method"] == "POST":
            path = scope["raw_path"]
            if self._reader.has_catalogue and (found := _CURRENT_QUERY.fullmatch(path)):
                return await self._answer("query_current", found[1], scope, receive, send)
            if found := _ROLLUP_QUERY.fullmatch(path):
                return await self._answer("query_rollup", found[1], scope, receive, send)
        return await self._route(scope, receive, send)

    async def _admit(self, scope: Scope, receive: Receive) -> tuple[Bearer, bytes]:
        headers = dict(scope["headers"])
        authorization = headers.get(b"authorization", b"")
        bearer = self._tokens.known(authorization) or await self._tokens.verify(authorization)
        declared_bytes = int(headers.get(b"content-length", 0))
        return bearer, await read_body(receive, declared_bytes, self._max_body_bytes)

    async def _query_current(self, project: str, principal: Principal, body: bytes) -> bytes:
        selections, consumer = parse_query(body)
        viewer = viewer_of(principal, project)
        bundle = await self._reader.query(project, selections, caller=viewer, consumer=consumer)
        return bundle.to_json()

    async def _answer(
        self, route: str, name: bytes, scope: Scope, receive: Receive, send: Send
    ) -> None:
        started = perf_counter()
        try:
            bearer, body = await self._admit(scope, receive)
            answer = await self._queries[route](decode_segment(name), bearer.principal, body)
            status = 200
            timing = b"server-timing", b"answer;dur=%.2f" % (1000 * (perf_counter() - started))
            headers = [_JSON, (b"content-length", b"%d" % len(answer)), timing, *COMMON_HEADERS]
        except ClientDisconnect:
            return
        except Exception as error:
            refusal = error_response(error)
            status, answer = refusal.status_code, bytes(refusal.body)
            headers = refusal.raw_headers + COMMON_HEADERS
        telemetry.record(route, status, perf_counter() - started)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": answer})

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = perf_counter()

        async def send_marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *COMMON_HEADERS]
                route = getattr(scope.get("route"), "name", "none")
                telemetry.record(route, message["status"], perf_counter() - started)
            await send(message)

        # Routes match the encoded path, in which a project's own slashes are still %2F.
        scope["path"] = scope["raw_path"].decode("latin-1")
        if scope["raw_path"].startswith(_API):
            try:
                scope["bearer"], body = await self._admit(scope, receive)
                receive = _checked_replay(scope, body, receive)
            except ClientDisconnect:
                return None
            except Exception as error:
                return await error_response(error)(scope, receive, send_marked)
        return await self._routes(scope, receive, send_marked)


def _checked_replay(scope: Scope, body: bytes, receive: Receive) -> Receive:
    """Gives the routes a body that is known to be shallow JSON, whatever type it claimed."""
    if body:
        parse_json(body)
    scope["headers"] = [_JSON, *(it for it in scope["headers"] if it[0] != _JSON[0])]
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
