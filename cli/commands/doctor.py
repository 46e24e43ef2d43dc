import click

from truetally.cli.app import App, with_app
from truetally.cli.output import print_table, say
from truetally.mongo.queries import Document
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
    checks: list[Document] = []
    for admin in app.admins(app.catalogues_in_use):
        # What concerns the server is the same for every catalogue.
        seen = {it["check"] for it in checks if it["catalogue"] is None}
        checks += [it for it in admin.doctor(role) if it["check"] not in seen]
    is_healthy = all(check["result"] != "finding" for check in checks)
    app.report({"ok": is_healthy, "checks": checks}, lambda: _print(checks))
    return 0 if is_healthy else 1


def _print(checks: list[Document]) -> None:
    has_several = len({check["catalogue"] for check in checks} - {None}) > 1
    names = [
        f"{it['check']} ({it['catalogue']})" if has_several and it["catalogue"] else it["check"]
        for it in checks
    ]
    named = list(zip(names, checks, strict=True))
    print_table(("check", "result", "detail"), [(n, it["result"], it["detail"]) for n, it in named])
    for name, check in named:
        if check["remedy"]:
            say()
            say(f"{name}: {check['remedy']}")
