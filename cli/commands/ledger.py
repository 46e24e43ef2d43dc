from collections import Counter

import click

from truetally.cli.app import App, with_app
from truetally.cli.output import print_table
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.command()
@click.argument("tenant")
@click.option("--limit", type=click.IntRange(1, 10_000), default=20, show_default=True)
@with_app
def ledger(app: App, tenant: str, limit: int) -> None:
    """Show why the counts of TENANT changed, newest first. --json lists every move.

    Writes made without the hook are counted too, but leave no entry.
    """
    entries = Admin(*app.parts).ledger(tenant, limit)
    rows = [
        (it["recorded_at"][:19], it["reason"], it["actor"], it["document_id"], _moved(it))
        for it in entries
    ]
    columns = ("time (UTC)", "reason", "actor", "document", "buckets moved")
    app.report({"entries": entries}, lambda: print_table(columns, rows))


def _moved(entry: Document) -> str:
    if entry["moves"] is None:
        return "not listed"
    families = Counter(move["family"] for move in entry["moves"])
    return ", ".join(f"{family} {count}" for family, count in families.items()) or "none"
