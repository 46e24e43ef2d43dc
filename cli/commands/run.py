import click

from truetally.cli.app import App, with_app
from truetally.cli.logs import log_to_stderr
from truetally.projector import Projector
from truetally.projector.endpoints import serve_endpoints


@click.command()
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics, /healthz and /readyz."
)
@click.option("--metrics-host", default="127.0.0.1", show_default=True)
@with_app
def run(app: App, metrics_port: int | None, metrics_host: str) -> None:
    """Run the projector until SIGINT or SIGTERM. A second one stands by."""
    log_to_stderr()
    projector = Projector(app.database, app.catalogues, app.config)
    if metrics_port:
        app.exits.enter_context(serve_endpoints(projector, metrics_host, metrics_port))
    projector.run()
