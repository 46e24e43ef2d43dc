"""A subscription as server-sent events."""

import asyncio
import time
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from truetally.core.keys import to_json
from truetally.reader.notifications import Subscription

KEEP_ALIVE_SECONDS = 5.0

_HEADERS = [(b"content-type", b"text/event-stream"), (b"x-accel-buffering", b"no")]


class Streams:
    """A worker's open streams, which would otherwise hold up its shutdown for good."""

    def __init__(self) -> None:
        self._open: set[Subscription] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_ended = False

    def add(self, subscription: Subscription) -> None:
        self._loop = asyncio.get_running_loop()
        self._open.add(subscription)
        if self._is_ended:
            subscription.end()

    def discard(self, subscription: Subscription) -> None:
        self._open.discard(subscription)

    def end(self) -> None:
        self._is_ended = True
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._end_each)

    def _end_each(self) -> None:
        for subscription in self._open:
            subscription.end()


class EventStream(Response):
    """Ends with the client, the token, the caller's access or the worker."""

    media_type = "text/event-stream"

    def __init__(self, subscription: Subscription, streams: Streams, expires_at: float) -> None:
        super().__init__()
        self._subscription = subscription
        self._streams = streams
        self._expires_at = expires_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._streams.add(self._subscription)
        watcher = asyncio.create_task(self._end_with_client(receive))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
            with suppress(TimeoutError):
                async with asyncio.timeout(self._expires_at - time.time()):
                    await self._relay(send)
        finally:
            watcher.cancel()
            self._subscription.end()
            self._streams.discard(self._subscription)
        await send({"type": "http.response.body", "body": b""})

    async def _end_with_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._subscription.end()

    async def _relay(self, send: Send) -> None:
        # An id without data is no event, but gives a client that hears none a place to resume.
        frame = b"id: %s\n\n" % self._subscription.revision.encode()
        while not self._subscription.is_closed:
            await send({"type": "http.response.body", "body": frame, "more_body": True})
            frame = b": keep-alive\n\n"
            if heard := await self._subscription.get(KEEP_ALIVE_SECONDS):
                frame = b"id: %s\ndata: %s\n\n" % (
                    heard.revision.encode(),
                    to_json(heard.to_dict()),
                )
