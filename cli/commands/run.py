import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import click
from pymongo.errors import PyMongoError

from truetally.cli.app import App, with_app
from truetally.cli.logs import log_to_stderr
from truetally.core.catalogue import Catalogue
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_denied
from truetally.projector import Projector
from truetally.projector.endpoints import serve_endpoints
from truetally.store.control import read_stamp

log = logging.getLogger("truetally.projector")

_SET_UP_CHECK_SECONDS = 3.0


@click.command()
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics, /healthz and /readyz."
)
@click.option("--metrics-host", default="127.0.0.1", show_default=True)
@with_app
def run(app: App, metrics_port: int | None, metrics_host: str) -> None:
    """Run the projector until SIGINT or SIGTERM. A second one stands by.

    It keeps every rollup, those created later too, and each catalogue that is named. With none
    named, it keeps the default one once that is set up.
    """
    log_to_stderr()

    signalled: list[int] = []
    has_catalogues = bool(app.given_catalogues) or _is_set_up(app)
    for number in (signal.SIGINT, signal.SIGTERM):
        before = signal.signal(number, lambda number, frame: signalled.append(number))
        app.exits.callback(signal.signal, number, before)

    def project(catalogues: list[Catalogue], until: threading.Event) -> None:
        projector = Projector(app.database, catalogues, app.config)
        with ExitStack() as exits:
            if metrics_port:
                exits.enter_context(serve_endpoints(projector, metrics_host, metrics_port))
            exits.enter_context(projector.running())
            while not (signalled or projector.failure or until.is_set()):
                time.sleep(0.05)

    if not has_catalogues:
        log.info("keeping rollups only, since no catalogue is named or set up")
        with _watching_for_set_up(app) as is_set_up:
            project([], until=is_set_up)
    if not signalled:
        project(app.catalogues, until=threading.Event())


@contextmanager
def _watching_for_set_up(app: App) -> Iterator[threading.Event]:
    is_set_up, is_over = threading.Event(), threading.Event()

    def watch() -> None:
        while not is_over.wait(_SET_UP_CHECK_SECONDS):
            with suppress(PyMongoError):  # The projector reports an outage.
                if _is_set_up(app):
                    is_set_up.set()

    threading.Thread(target=watch, name="truetally-set-up", daemon=True).start()
    try:
        yield is_set_up
    finally:
        is_over.set()


def _is_set_up(app: App) -> bool:
    try:
        return run_sync(read_stamp(app.store)) is not None
    except PyMongoError as error:
        if is_denied(error):  # A role for rollups alone may not even look.
            return False
        raise
