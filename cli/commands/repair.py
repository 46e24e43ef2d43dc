from collections.abc import Callable

import click

from truetally.cli.app import App, with_app
from truetally.cli.output import print_table, progress, say
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.command()
@click.argument("project")
@with_app
def audit(app: App, project: str) -> int:
    """Compare the stored counts of PROJECT with a recount. A mismatch is repaired, and exits 1."""
    results = _run(app, "Auditing", lambda admin: admin.audit(project))
    return int("Mismatch" in results)


@click.command()
@click.argument("project")
@with_app
def rebuild(app: App, project: str) -> int:
    """Recount PROJECT. Its reads stay stored unless a count was wrong."""
    results = _run(app, "Rebuilding", lambda admin: admin.rebuild(project))
    return int("Inconclusive" in results)


def _run(app: App, description: str, action: Callable[[Admin], Document]) -> set[str]:
    with progress(description):
        result = action(Admin(*app.parts))
    app.report(result, lambda: _print(result["families"]))
    return {report["result"] for report in result["families"].values()}


def _print(families: dict[str, Document]) -> None:
    rows = [(name, it["result"], it.get("reason", "")) for name, it in families.items()]
    print_table(("family", "result", "reason"), rows)
    columns = ("row", "partition", "bucket", "stored", "live")
    for name, report in families.items():
        if report.get("mismatches"):
            say()
            wrong = [[it[column] for column in columns] for it in report["mismatches"]]
            print_table(columns, wrong, f"{name}: {report['mismatch_count']} wrong, now repaired")
