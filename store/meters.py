"""Prometheus meters that a signal handler's exception cannot leave locked.

`prometheus_client` locks by `with`, which is open to the fault that `core/locks.py` describes.
"""

from collections.abc import Callable
from functools import wraps
from traceback import walk_tb

import prometheus_client

# Its locks guard a few instructions, so one that is held this long has lost its holder.
ABANDONED_SECONDS = 1.0


def _unlocking[**P, T](method: Callable[P, T]) -> Callable[P, T]:
    @wraps(method)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            _release_locks(error)
            raise

    return run


def _release_locks(error: BaseException) -> None:
    for frame, _ in walk_tb(error.__traceback__):
        if frame.f_globals.get("__package__") == "prometheus_client":
            names = frame.f_locals
            # In multiprocess mode, all values share one lock.
            if lock := names.get("lock") or getattr(names.get("self"), "_lock", None):
                lock.acquire(timeout=ABANDONED_SECONDS)
                lock.release()


class Counter(prometheus_client.Counter):
    labels = _unlocking(prometheus_client.Counter.labels)
    inc = _unlocking(prometheus_client.Counter.inc)


class Gauge(prometheus_client.Gauge):
    inc = _unlocking(prometheus_client.Gauge.inc)


class Histogram(prometheus_client.Histogram):
    labels = _unlocking(prometheus_client.Histogram.labels)
    observe = _unlocking(prometheus_client.Histogram.observe)
