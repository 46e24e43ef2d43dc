import click

from truetally.cli import local as server
from truetally.cli.app import App, with_app
from truetally.cli.output import progress, say


@click.group()
def local() -> None:
    """A MongoDB replica set on this machine, reachable from this machine only."""


@local.command()
@with_app
def start(app: App) -> None:
    """Install it if need be, start it, and print its URI."""
    with progress("Starting MongoDB"):
        uri = server.start()
    app.report({"uri": uri}, lambda: say(uri))


@local.command()
@with_app
def stop(app: App) -> None:
    """Stop it. Its data stays."""
    stopped = server.stop()
    app.report({"stopped": stopped}, lambda: say("Stopped." if stopped else "It was not running."))
