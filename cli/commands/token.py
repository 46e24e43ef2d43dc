import click

from truetally.cli.app import App, with_app
from truetally.cli.confirm import confirm
from truetally.cli.durations import duration
from truetally.cli.output import progress, say
from truetally.mongo.queries import Document
from truetally.projector import Admin

_dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen; change nothing.")
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask.")


@click.group()
def token() -> None:
    """Show, verify, set or reset the stream position."""


@token.command()
@with_app
def show(app: App) -> None:
    """Show the position, its resume token and its age."""
    position = app.one_admin().position()
    app.report(position, lambda: _print_position(position))


@token.command()
@with_app
def verify(app: App) -> int:
    """Ask the server whether it can still resume from the position. Exits 1 if not."""
    found = app.one_admin().verify_position()

    def for_people() -> None:
        _print_position(found)
        if found["resumable"]:
            say("The server can resume from it.")
        else:
            say(f"{found['explanation']} Run `truetally run` or `truetally token reset`.")

    app.report(found, for_people)
    return 0 if found["resumable"] else 1


@token.command("set")
@click.argument("target", metavar="TOKEN_OR_TIME")
@_dry_run
@_yes
@with_app
def set_(app: App, target: str, dry_run: bool, yes: bool) -> int:
    """Move the position, then recount every enabled tenant. Reads are live meanwhile.

    Give a resume token, a cluster time as `token show` prints it, or an ISO 8601 date, which is
    in UTC unless it names a zone.
    """
    return _move(app, target, dry_run, yes)


@token.command()
@_dry_run
@_yes
@with_app
def reset(app: App, dry_run: bool, yes: bool) -> int:
    """Restart from now, then recount every enabled tenant. Reads are live meanwhile."""
    return _move(app, None, dry_run, yes)


def _move(app: App, target: str | None, dry_run: bool, yes: bool) -> int:
    admin, noun = Admin(*app.parts), app.catalogue.tenant.noun
    plan = admin.move_position(target, dry_run=True)
    step = f"the position from {_place(plan['from'])} to {_place(plan['to'])}"
    recount = f"recount {plan['projects_to_recount']} {noun}(s)"
    if dry_run:
        app.report(plan, lambda: say(f"Would move {step} and {recount}. Nothing was changed."))
        return 0
    if not yes:
        confirm(f"Move {step} and {recount}? Reads are live meanwhile.")
    with progress("Recounting") as advance:
        moved = admin.move_position(target, on_progress=lambda it: advance(it["done"], it["total"]))
    unfresh = sum(count for name, count in moved["lifecycles"].items() if name != "Fresh")
    outcome = f"{unfresh} not Fresh: see `truetally status`" if unfresh else "All are Fresh"
    app.report(moved, lambda: say(f"Moved {step} and recounted the {noun}s. {outcome}."))
    return int(bool(unfresh))


def _place(time: Document) -> str:
    return f"{time['time']} ({time['utc']})" if time["time"] else "none"


def _print_position(position: Document) -> None:
    say(f"Position        {_place(position)}")
    say(f"Age             {duration(position['age_seconds'])}")
    say(f"Oplog headroom  {duration(position['oplog_headroom_seconds'])}")
    say(f"Resume token    {position['token'] or 'none; the stream opens at the position'}")
