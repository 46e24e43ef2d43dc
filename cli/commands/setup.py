from functools import partial

import click

from truetally.cli.app import App, with_app
from truetally.cli.confirm import confirm
from truetally.cli.output import note, say
from truetally.mongo.queries import Document
from truetally.projector.administration import atlas, script


@click.command()
@click.option(
    "--print",
    "only_print",
    is_flag=True,
    help="Change nothing: print a mongosh script that does it, and creates least-privilege roles.",
)
@click.option("--atlas", "for_atlas", is_flag=True, help="With --print: roles for the Atlas CLI.")
@with_app
def init(app: App, only_print: bool, for_atlas: bool) -> None:
    """Create the collections and indexes, or upgrade them. Safe to repeat."""
    if for_atlas and not only_print:
        raise click.UsageError("--atlas goes with --print. Plain `init` works on Atlas as it is.")
    admins = app.admins(app.catalogues)
    if only_print:
        plans = [admin.setup_plan(atlas=for_atlas) for admin in admins]
        text = (atlas if for_atlas else script).as_script(plans)
        named = {"catalogues": dict(zip((it.name for it in app.catalogues), plans, strict=False))}
        app.report(named if plans[1:] else plans[0], lambda: click.echo(text))
        return
    changes, name = sum(len(admin.init()) for admin in admins), app.database.name
    message = f"Set up the database {name}." if changes else f"The database {name} needs no change."
    app.report({"database": name, "changes": changes}, lambda: say(message))


@click.command()
@click.option("--dry-run", is_flag=True, help="Say what would be removed; change nothing.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@with_app
def uninstall(app: App, dry_run: bool, yes: bool) -> None:
    """Remove what init created, with all stored counts, receipts and history.

    With no --catalogue the rollups go too, and with `--catalogue none` only they do. Your documents
    stay. Stop the projectors and every program that uses the hook first.
    """
    uninstall = partial(app.one_admin().uninstall, rollups=not app.given_catalogues)
    report = uninstall(dry_run=True)
    if report["removed"] and not dry_run:
        if not yes:
            for thing in report["removed"]:
                note(f"This removes {thing}.")
            confirm(f"Remove these counts, receipts and history in {app.database.name} for good?")
        report = uninstall()
    app.report(report, lambda: _print(report))


def _print(report: Document) -> None:
    if not report["removed"]:
        say("There is nothing to remove.")
    for thing in report["removed"]:
        say(f"{'Would remove' if report['dry_run'] else 'Removed'} {thing}.")
    for thing in report["kept"]:
        say(f"{'Would keep' if report['dry_run'] else 'Kept'} {thing}.")
