"""What needs no token: the dashboard's files, which hold no data, and the operator's probes."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from truetally.core.errors import InvalidCatalogue
from truetally.reader.coalescer import Coalescer
from truetally.reader.sidecar import telemetry
from truetally.reader.sidecar.responses import as_typed, json_response
from truetally.reader.sidecar.rollups.reader import SidecarReader

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "referrer-policy": "no-referrer",
}


def dashboard(page: Path | None) -> APIRouter:
    """`page` is the catalogue's own."""
    router = APIRouter(include_in_schema=False)
    files = {
        f"/static/{file.relative_to(_STATIC).as_posix()}": file
        for file in _STATIC.rglob("*")
        if file.suffix in _TYPES
    }
    files["/"] = files.pop("/static/index.html")
    files["/static/page.js"] = page or _STATIC / "plain.js"
    _read(files["/static/page.js"])
    for path, file in files.items():
        endpoint = _serving(file, _TYPES[Path(path).suffix or ".html"])
        router.add_api_route(path, endpoint, methods=["GET", "HEAD"], name="dashboard")
    return router


def _serving(file: Path, media_type: str) -> Callable[[], Response]:
    """Reads the file for each request, so that its author sees an edit after a reload."""
    # The dashboard names the file in its error messages.
    named = {"content-disposition": f"inline; filename*=UTF-8''{quote(file.name)}"}

    def endpoint() -> Response:
        return Response(_read(file), headers=_PAGE_HEADERS | named, media_type=media_type)

    return endpoint


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InvalidCatalogue(
            f"The page {file} cannot be read ({error.strerror}). Correct the catalogue's `page`."
        ) from None


def probes(reader: SidecarReader) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    # Anyone may probe, so concurrent probes share one database call.
    checks: Coalescer[None] = Coalescer(reader.database_store.driver.gate())

    @router.get("/healthz")
    async def healthz() -> Response:
        return json_response({"ok": True})

    @router.get("/readyz")
    async def readyz() -> Response:
        try:
            await checks.join(reader.require_ready)
        except Exception as error:
            # The error's own message can name the database's hosts.
            message = "The database cannot be read. Run `truetally doctor` to find the cause."
            return json_response({"error": type(as_typed(error)).__name__, "message": message}, 503)
        return json_response({"ok": True})

    @router.get("/metrics")
    async def metrics() -> Response:
        text = await asyncio.to_thread(telemetry.exposition)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    return router
