"""The daemon's /metrics, /healthz and /readyz."""

import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import REGISTRY, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from truetally.core.errors import InvalidConfiguration
from truetally.core.keys import to_json
from truetally.projector.administration.gauges import DatabaseGauges
from truetally.projector.daemon import Projector
from truetally.projector.health import Health


class _HealthCollector(Collector):
    def __init__(self, health: Health) -> None:
        self._health = health

    def collect(self) -> Iterable[Metric]:
        health = self._health
        yield GaugeMetricFamily("truetally_leader", "1 on the lease holder", int(health.is_leader))
        if (lag := health.lag_seconds) is not None:
            yield GaugeMetricFamily(
                "truetally_lag_seconds", "Age of the oldest unfolded event", lag
            )


class _QuietHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Probes would drown the log."""


class _Ipv6Server(ThreadingWSGIServer):
    address_family = socket.AF_INET6


@contextmanager
def serve_endpoints(projector: Projector, host: str, port: int) -> Iterator[None]:
    health, metrics = projector.health, make_wsgi_app()

    def application(environ: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        path = environ["PATH_INFO"]
        if path == "/metrics":
            body: Iterable[bytes] = metrics(environ, start)
            return body
        is_ok = {"/healthz": health.is_alive, "/readyz": health.is_ready}.get(path)
        status = {True: "200 OK", False: "503 Service Unavailable", None: "404 Not Found"}[is_ok]
        start(status, [("Content-Type", "application/json")])
        role = "leader" if health.is_leader else "standby"
        return [to_json({"ok": bool(is_ok), "role": role, "problem": health.problem})]

    address = host.strip("[]")
    kind = _Ipv6Server if ":" in address else ThreadingWSGIServer
    try:
        server = make_server(address, port, application, kind, _QuietHandler)
    except OSError as error:
        raise InvalidConfiguration(
            f"Cannot listen on port {port} of {host} ({error.strerror}). "
            "Choose another --metrics-host or --metrics-port."
        ) from error
    gauges = DatabaseGauges(projector.store, projector.stores, health)
    with server, ExitStack() as exits, gauges.measuring():
        for collector in (_HealthCollector(health), gauges):
            REGISTRY.register(collector)
            exits.callback(REGISTRY.unregister, collector)
        threading.Thread(target=server.serve_forever, args=(0.1,), daemon=True).start()
        exits.callback(server.shutdown)
        yield
