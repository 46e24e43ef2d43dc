import click

from truetally.cli.app import App, with_app
from truetally.cli.output import print_table, say
from truetally.mongo.queries import Document
from truetally.projector import Admin
from truetally.projector.administration.roles import ROLES


@click.command()
@click.option(
    "--role",
    type=click.Choice(list(ROLES), case_sensitive=False),
    default="projector",
    show_default=True,
    help="The role whose privileges the URI's user should have.",
)
@with_app
def doctor(app: App, role: str) -> int:
    """Check the server, the privileges and the set-up. Changes nothing; exits 1 on a finding."""
    checks = Admin(*app.parts).doctor(role)
    is_healthy = all(check["result"] != "finding" for check in checks)
    app.report({"ok": is_healthy, "checks": checks}, lambda: _print(checks))
    return 0 if is_healthy else 1


def _print(checks: list[Document]) -> None:
    columns = ("check", "result", "detail")
    print_table(columns, [[check[name] for name in columns] for check in checks])
    for check in checks:
        if check["remedy"]:
            say()
            say(f"{check['check']}: {check['remedy']}")
