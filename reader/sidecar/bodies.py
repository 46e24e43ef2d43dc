"""Reads a request's body within its limits, and a current query from it."""

import re
from itertools import accumulate
from typing import Any

import orjson
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from truetally.core.errors import InvalidSelection, StatisticsSelectionCapacityExceeded

MAX_DEPTH = 16
MAX_CONSUMER_LENGTH = 200

# The closing quote is optional, so that an unclosed string is scanned once.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_QUERY_FIELDS = frozenset({"selections", "consumer"})


async def read_body(receive: Receive, declared_bytes: int, max_bytes: int) -> bytes:
    chunks, size = [], 0
    while declared_bytes <= max_bytes:
        message = await receive()
        if message["type"] != "http.request":
            raise ClientDisconnect()
        chunks.append(message.get("body", b""))
        size += len(chunks[-1])
        if size > max_bytes:
            break
        if not message.get("more_body"):
            return b"".join(chunks)
    raise StatisticsSelectionCapacityExceeded(
        f"A request's body takes at most {max_bytes} bytes. Split the request."
    )


def parse_json(body: bytes) -> Any:
    if body.count(b"[") + body.count(b"{") > MAX_DEPTH and _depth(body) > MAX_DEPTH:
        raise InvalidSelection(f"The body nests more than {MAX_DEPTH} levels deep. Flatten it.")
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise InvalidSelection(f"The body is not JSON ({error}). Correct it.") from None


def _depth(body: bytes) -> int:
    brackets = _STRING.sub(b"", body).translate(None, _NOT_BRACKETS)
    return max(accumulate(1 if it in b"[{" else -1 for it in brackets), default=0)


def parse_query(body: bytes) -> tuple[list[dict[str, str]], str | None]:
    """The selections, which the reader checks, and the consumer."""
    query = parse_json(body)
    if type(query) is dict and query.keys() <= _QUERY_FIELDS:
        selections, consumer = query.get("selections"), query.get("consumer")
        if (
            type(selections) is list
            and {dict}.issuperset(map(type, selections))
            and (
                consumer is None or (type(consumer) is str and len(consumer) <= MAX_CONSUMER_LENGTH)
            )
        ):
            return selections, consumer
    raise InvalidSelection(
        'Write the body as {"selections": [{"metric": "...", "scope": "..."}]}, '
        f'with at most a "consumer" of up to {MAX_CONSUMER_LENGTH} characters besides.'
    )
