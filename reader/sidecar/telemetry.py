"""The sidecar's metrics. With several workers, each writes files that any of them adds up."""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest, multiprocess

from truetally.store.metrics import counter, seconds

SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"

REQUESTS = counter("http_requests", "HTTP requests answered", "route", "status")
REQUEST_SECONDS = seconds("http_request", "Time until an HTTP answer began", "route")


def record(route: str, status: int, elapsed_seconds: float) -> None:
    count, observe = _meters(route, status)
    count()
    observe(elapsed_seconds)


@cache
def _meters(route: str, status: int) -> tuple[Callable[[], None], Callable[[float], None]]:
    return REQUESTS.labels(route, status).inc, REQUEST_SECONDS.labels(route).observe


def exposition() -> bytes:
    if not (folder := os.environ.get(SHARED_FOLDER)):
        return generate_latest(REGISTRY)
    _forget_dead_workers(Path(folder))
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)


def _forget_dead_workers(folder: Path) -> None:
    """Their counters still count, but their gauges no longer describe anything."""
    # On Windows, signal 0 would interrupt the process.
    for file in folder.glob("gauge_live*.db") if os.name == "posix" else ():
        try:
            os.kill(int(file.stem.rpartition("_")[2]), 0)
        except OSError:
            file.unlink(missing_ok=True)
