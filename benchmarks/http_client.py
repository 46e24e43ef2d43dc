"""A minimal HTTP client, so that the load generator takes little of the shared processors."""

import asyncio
import re
import time

import jwt

SECRET = "a benchmark's secret, which guards nothing"
ROOT = "/api/projects/p/statistics/"
_TOKEN = jwt.encode(
    {"sub": "u0", "rollups": ["days"], "exp": time.time() + 86_400}, jwt.Key.load(SECRET, "HS256")
)
_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


def request(method: str, path: str, body: bytes = b"") -> bytes:
    head = (
        f"{method} {path if path.startswith('/') else ROOT + path} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {_TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + body


class Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def open(cls, port: int) -> Connection:
        for _ in range(600):
            try:
                return cls(*await asyncio.open_connection("127.0.0.1", port))
            except ConnectionRefusedError:
                await asyncio.sleep(0.05)
        raise TimeoutError("the server never started")

    async def send(self, message: bytes) -> bytes:
        """The body of a successful answer. Empty for an event stream."""
        self._writer.write(message)
        head = await self._reader.readuntil(b"\r\n\r\n")
        length = _LENGTH.search(head)
        body = await self._reader.readexactly(int(length[1])) if length else b""
        if head[9:10] != b"2":
            raise AssertionError(f"{message[:60]!r} was answered {head[:30]!r} {body!r}")
        return body

    async def notified(self, revision: bytes) -> None:
        """Reads the event stream up to a notification at or after `revision`."""
        while True:
            found = re.search(rb'^data: .*"revision":"([\d.]+)"', await self._reader.readline())
            if found and found[1] >= revision:
                return

    def close(self) -> None:
        self._writer.close()
