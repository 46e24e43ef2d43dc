import click

from truetally.cli.app import App, with_app
from truetally.cli.output import say
from truetally.projector import Admin


@click.command()
@with_app
def init(app: App) -> None:
    """Create the collections, indexes and image settings. Safe to repeat."""
    changes = len(Admin(*app.parts).init())
    name = app.database.name
    message = f"Set up the database {name}." if changes else f"The database {name} was set up."
    app.report({"database": name, "changes": changes}, lambda: say(message))
