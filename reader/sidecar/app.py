"""The sidecar as an ASGI application: one client and one reader, behind the gate."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pymongo.errors import PyMongoError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from truetally.core.catalogue import Catalogue
from truetally.core.errors import TruetallyError
from truetally.mongo.connection import connect_async
from truetally.reader.sidecar import comparisons, fences, pages, routes
from truetally.reader.sidecar.events import Streams
from truetally.reader.sidecar.gate import Gate
from truetally.reader.sidecar.responses import handle_error
from truetally.reader.sidecar.rollups import routes as rollup_routes
from truetally.reader.sidecar.rollups.reader import SidecarReader
from truetally.reader.sidecar.settings import SidecarSettings
from truetally.reader.sidecar.tokens import Tokens
from truetally.rollup.pipelines import CODEC
from truetally.store.config import Config

_ERRORS = (TruetallyError, PyMongoError, HTTPException, RequestValidationError, Exception)


class Sidecar:
    """Serves the rollups, and a catalogue if given. Make one per worker.

    It raises InvalidConfiguration unless it has a key for tokens.
    """

    def __init__(
        self,
        uri: str,
        catalogue: Catalogue | None = None,
        config: Config | None = None,
        settings: SidecarSettings | None = None,
    ) -> None:
        settings = settings or SidecarSettings.from_environment()
        tokens = Tokens(settings)
        # This codec decodes every date that MongoDB can hold.
        self._database = connect_async(uri).with_options(codec_options=CODEC)
        self._reader = SidecarReader(self._database, catalogue, config)
        self._streams = Streams()
        api = self._routes(catalogue, settings)
        self._app: ASGIApp = Gate(api, self._reader, tokens, settings.compare_live)
        if settings.cors_origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origins=settings.cors_origins,
                allow_methods=("GET", "POST"),
                allow_headers=("Authorization", "Last-Event-ID"),
                expose_headers=("Location", "Content-Disposition", "Retry-After", "Server-Timing"),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def end_streams(self) -> None:
        """Call it when shutdown begins, from any thread. Clients then reconnect elsewhere."""
        self._streams.end()

    def _routes(self, catalogue: Catalogue | None, settings: SidecarSettings) -> FastAPI:
        api = FastAPI(
            title="Truetally",
            summary="Exact, always-current statistics",
            version=version("truetally"),
            # These two pages would load their scripts from another site.
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            generate_unique_id_function=lambda route: route.name,
            exception_handlers=dict.fromkeys(_ERRORS, handle_error),
            lifespan=self._lifespan,
        )
        api.state.reader, api.state.streams = self._reader, self._streams
        api.state.settings = settings
        projects = (routes.router, comparisons.router, fences.router) if catalogue else ()
        public = pages.probes(self._reader), pages.dashboard(catalogue.page if catalogue else None)
        for router in (rollup_routes.router, *projects, *public):
            api.include_router(router)
        return api

    @asynccontextmanager
    async def _lifespan(self, api: FastAPI) -> AsyncIterator[None]:
        async with self._database.client, self._reader:
            yield
