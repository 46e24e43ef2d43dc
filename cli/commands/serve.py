import logging
import os
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from truetally.cli.app import NO_CATALOGUE, App, with_app
from truetally.cli.logs import log_to_stderr
from truetally.core.errors import InvalidConfiguration

if TYPE_CHECKING:
    from truetally.reader.sidecar import Sidecar

log = logging.getLogger("truetally.sidecar")

_EXTRA = ("cryptography", "fastapi", "httptools", "jwt", "uvicorn")


@click.command()
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--workers", type=click.IntRange(1, 256), default=1, show_default=True)
@with_app
def serve(app: App, port: int, host: str, workers: int) -> None:
    """Serve the HTTP routes and the dashboard until SIGINT or SIGTERM.

    It serves the database's rollups, and one catalogue unless given `--catalogue none`.
    Tokens are checked with TRUETALLY_JWT_SECRET, TRUETALLY_JWT_PUBLIC_KEY or TRUETALLY_JWKS_URL.
    """
    require_sidecar_extra()
    from truetally.reader.sidecar import server

    log_to_stderr()
    # What would fail in every worker fails here, once, with its remedy.
    _sidecar(app)
    with server.listen(host, port) as listener:
        address, port = server.address_of(listener), listener.getsockname()[1]
    name = app.catalogue_name if app.catalogue_names else NO_CATALOGUE
    os.environ.update(TRUETALLY_URI=app.uri, TRUETALLY_CATALOGUE=name)
    log.info("starting", extra={"address": address, "workers": workers})
    server.serve(f"{__name__}:worker", host, port, workers)
    log.info("stopped")


def worker() -> Sidecar:
    from truetally.reader.sidecar.server import as_worker

    log_to_stderr()
    app = App(os.environ["TRUETALLY_URI"], os.environ["TRUETALLY_CATALOGUE"], False, ExitStack())
    return as_worker(_sidecar(app))


def _sidecar(app: App) -> Sidecar:
    from truetally.reader.sidecar import Sidecar, SidecarSettings, keys

    # The key is checked before a missing URI can start a local MongoDB.
    keys.keys_of(settings := SidecarSettings.from_environment())
    catalogue = app.catalogue if app.catalogue_names else None
    return Sidecar(app.uri, catalogue, app.config, settings)


def require_sidecar_extra(extras: str = "sidecar") -> None:
    if missing := [module for module in _EXTRA if find_spec(module) is None]:
        raise InvalidConfiguration(
            f"This needs the 'sidecar' extra ({', '.join(missing)} not installed). "
            f"Run: pip install 'truetally[{extras}]'"
        )
