from collections.abc import Callable

import click

from truetally.cli.app import App, with_app
from truetally.cli.output import note_problems, print_table, progress, say
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.command()
@click.argument("tenant")
@with_app
def audit(app: App, tenant: str) -> int:
    """Compare the stored counts of TENANT with a recount. A mismatch is repaired, and exits 1."""
    report = _run(app, "Auditing", lambda admin: admin.audit(tenant))
    return int("Mismatch" in _results(report))


@click.command()
@click.argument("tenant")
@with_app
def rebuild(app: App, tenant: str) -> int:
    """Recount TENANT. Reads stay stored unless a count was wrong. Exits 1 unless it is Fresh."""
    report = _run(app, "Rebuilding", lambda admin: admin.rebuild(tenant))
    note_problems(report["problems"])
    return int("Inconclusive" in _results(report) or bool(report["problems"]))


def _run(app: App, description: str, action: Callable[[Admin], Document]) -> Document:
    with progress(description):
        result = action(Admin(*app.parts))
    app.report(result, lambda: _print(result["families"]))
    return result


def _results(report: Document) -> set[str]:
    return {family["result"] for family in report["families"].values()}


def _print(families: dict[str, Document]) -> None:
    rows = [(name, it["result"], it.get("reason", "")) for name, it in families.items()]
    print_table(("family", "result", "reason"), rows)
    columns = ("row", "partition", "bucket", "stored", "live")
    for name, report in families.items():
        if report.get("mismatches"):
            say()
            wrong = [[it[column] for column in columns] for it in report["mismatches"]]
            print_table(columns, wrong, f"{name}: {report['mismatch_count']} wrong, now repaired")
