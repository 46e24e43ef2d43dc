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
from truetally.reader.reader import AsyncReader
from truetally.reader.sidecar import comparisons, fences, pages, routes
from truetally.reader.sidecar.events import Streams
from truetally.reader.sidecar.gate import Gate
from truetally.reader.sidecar.responses import handle_error
from truetally.reader.sidecar.settings import SidecarSettings
from truetally.reader.sidecar.tokens import Tokens
from truetally.store.config import Config

_ERRORS = (TruetallyError, PyMongoError, HTTPException, RequestValidationError, Exception)


class Sidecar:
    """Make one per worker. It raises InvalidConfiguration unless it has a key for tokens."""

    def __init__(
        self,
        uri: str,
        catalogue: Catalogue,
        config: Config | None = None,
        settings: SidecarSettings | None = None,
    ) -> None:
        settings = settings or SidecarSettings.from_environment()
        tokens = Tokens(settings)
        self._database = connect_async(uri)
        self._reader = AsyncReader(self._database, catalogue, config)
        self._streams = Streams()
        self._app: ASGIApp = Gate(self._routes(catalogue), self._reader, tokens)
        if settings.cors_origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origins=settings.cors_origins,
                allow_methods=("GET", "POST"),
                allow_headers=("Authorization", "Last-Event-ID"),
                expose_headers=("Location", "Content-Disposition", "Retry-After"),
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def end_streams(self) -> None:
        """Call it when shutdown begins, from any thread. Clients then reconnect elsewhere."""
        self._streams.end()

    def _routes(self, catalogue: Catalogue) -> FastAPI:
        api = FastAPI(
            title="Truetally",
            summary=f"Exact, always-current statistics of the {catalogue.name} catalogue",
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
        public = pages.probes(self._reader.store), pages.dashboard(catalogue.page)
        for router in (routes.router, comparisons.router, fences.router, *public):
            api.include_router(router)
        return api

    @asynccontextmanager
    async def _lifespan(self, api: FastAPI) -> AsyncIterator[None]:
        async with self._database.client, self._reader:
            yield
