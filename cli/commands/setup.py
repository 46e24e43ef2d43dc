import click

from truetally.cli.app import App, with_app
from truetally.cli.confirm import confirm
from truetally.cli.output import say
from truetally.mongo.queries import Document
from truetally.projector import Admin
from truetally.projector.administration.script import as_script


@click.command()
@click.option(
    "--print",
    "only_print",
    is_flag=True,
    help="Change nothing: print a mongosh script that does it, and creates least-privilege roles.",
)
@with_app
def init(app: App, only_print: bool) -> None:
    """Create the collections and indexes. Safe to repeat."""
    admin = Admin(*app.parts)
    if only_print:
        plan = admin.setup_plan()
        app.report(plan, lambda: click.echo(as_script(plan)))
        return
    changes, name = len(admin.init()), app.database.name
    message = f"Set up the database {name}." if changes else f"The database {name} needs no change."
    app.report({"database": name, "changes": changes}, lambda: say(message))


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be removed; change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_app
def uninstall(app: App, dry_run: bool, yes: bool) -> None:
    """Remove what init created, with all stored counts, receipts and history.

    Your documents stay. Stop the projectors and every program that uses the hook first.
    """
    admin = Admin(*app.parts)
    report = admin.uninstall(dry_run=True)
    if report["removed"] and not dry_run:
        if not yes:
            confirm(f"Remove the counts, receipts and history in {app.database.name} for good?")
        report = admin.uninstall()
    app.report(report, lambda: _print(report))


def _print(report: Document) -> None:
    if not report["removed"]:
        say("There is nothing to remove.")
    for thing in report["removed"]:
        say(f"{'Would remove' if report['dry_run'] else 'Removed'} {thing}.")
    for thing in report["kept"]:
        say(f"{'Would keep' if report['dry_run'] else 'Kept'} {thing}.")
