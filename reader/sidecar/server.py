"""Runs the sidecar under uvicorn: as a command's whole work, or in a thread."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from truetally.core.errors import InvalidConfiguration, TruetallyError
from truetally.reader.sidecar.app import Sidecar
from truetally.reader.sidecar.telemetry import SHARED_FOLDER

MAX_HEAD_BYTES = 64 << 10


class _BoundedProtocol(HttpToolsProtocol):
    """httptools would buffer headers without end."""

    _head_bytes = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's headers take at most {MAX_HEAD_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


_OPTIONS: dict[str, Any] = {
    "http": _BoundedProtocol,
    "ws": "none",
    "lifespan": "on",
    "interface": "asgi3",
    "log_config": None,
    # An access log would hold whatever a client mistakenly puts in an address.
    "access_log": False,
    "proxy_headers": False,
    "server_header": False,
    # Longer than load balancers keep an idle connection, so that they close it first.
    "timeout_keep_alive": 75,
    "timeout_graceful_shutdown": 10,
    # On a busy machine, a worker can need longer than the default just to start.
    "timeout_worker_healthcheck": 60,
}


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidConfiguration(
            f"Cannot listen on {host}:{port} ({cause}). Choose another port or host."
        ) from None


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def serve(factory: str, host: str, port: int, workers: int) -> None:
    """Blocks until SIGINT or SIGTERM. Each worker calls `factory`, a "module:function"."""
    # uvicorn raises the signal again once it has stopped, and takes this one as a clean end.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with _shared_metrics(workers):
        uvicorn.run(factory, factory=True, host=host, port=port, workers=workers, **_OPTIONS)


@contextmanager
def _shared_metrics(workers: int) -> Iterator[None]:
    if workers == 1:
        yield
        return
    with TemporaryDirectory(prefix="truetally-", dir=os.environ.get(SHARED_FOLDER)) as folder:
        os.environ[SHARED_FOLDER] = folder
        yield


def as_worker(sidecar: Sidecar) -> Sidecar:
    """For a factory of `serve`, which uvicorn calls with its signal handlers in place."""
    for number in (signal.SIGINT, signal.SIGTERM):
        _before_signal(number, sidecar.end_streams)
    if parent := multiprocessing.parent_process():

        def stop_with_parent() -> None:
            parent.join()
            signal.raise_signal(signal.SIGTERM)

        threading.Thread(target=stop_with_parent, daemon=True).start()
    return sidecar


def _before_signal(number: int, action: Callable[[], None]) -> None:
    """uvicorn tells the application of a shutdown only after its responses have ended."""
    previous = signal.getsignal(number)

    def handle(number: int, frame: FrameType | None) -> None:
        action()
        if callable(previous):
            previous(number, frame)

    signal.signal(number, handle)


@contextmanager
def running(sidecar: Sidecar, listener: socket.socket) -> Iterator[None]:
    """Serves from a background thread of this process."""
    server = uvicorn.Server(uvicorn.Config(sidecar, **_OPTIONS))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise TruetallyError("The sidecar did not start. The log above says why.")
            time.sleep(0.02)
        yield
    finally:
        sidecar.end_streams()
        server.should_exit = True
        thread.join()
