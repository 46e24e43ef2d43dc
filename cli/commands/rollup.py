from collections.abc import Sequence
from typing import BinaryIO

import click

from truetally.cli.app import App, with_app
from truetally.cli.output import note, print_table, progress, say
from truetally.cli.pipelines import pipeline_file, read_pipeline, source_database, utf8
from truetally.mongo.queries import Document
from truetally.projector import Admin


@click.group()
def rollup() -> None:
    """Stored partial results that answer aggregation pipelines exactly."""


def _claims(
    context: click.Context, option: click.Parameter, pairs: Sequence[str]
) -> dict[str, str]:
    claims: dict[str, str] = {}
    for pair in pairs:
        field, _, claim = pair.partition("=")
        if not (field and claim) or claims.setdefault(field, claim) != claim:
            raise click.BadParameter("Give each field one claim, as in --claim shop=shop_id.")
    return claims


@rollup.command()
@click.argument("name", type=utf8)
@click.argument("collection", type=utf8)
@pipeline_file
@click.option(
    "--by", multiple=True, type=utf8, metavar="FIELD", help="Let later pipelines filter on it too."
)
@click.option(
    "--claim",
    "claims",
    multiple=True,
    type=utf8,
    metavar="FIELD=CLAIM",
    callback=_claims,
    help="Over HTTP, take the field's value from this claim of the caller's token.",
)
@with_app
def create(
    app: App, name: str, collection: str, file: BinaryIO, by: Sequence[str], claims: dict[str, str]
) -> None:
    """Build a rollup from the example pipeline in FILE, and check it against the live result.

    FILE, or - for standard input, is Extended JSON or what Compass and mongosh write. Safe to
    repeat. Another definition under the same NAME replaces the old one.
    """
    pipeline = read_pipeline(file, collection)
    with progress(f"Building {name}") as advance:
        created = _admin(app).create_rollup(
            name,
            collection,
            pipeline,
            by=by,
            claims=claims,
            on_progress=lambda state: advance(state["done"], state["total"]),
            on_warning=note,
        )
    app.report(created, lambda: _print_created(created))


@rollup.command("list")
@with_app
def list_rollups(app: App) -> None:
    """Show each rollup's state, size and use."""
    rollups = _admin(app).list_rollups()
    app.report({"rollups": rollups}, lambda: _print_list(rollups))


@rollup.command()
@click.argument("name", type=utf8)
@with_app
def audit(app: App, name: str) -> int:
    """Compare the rollup with a recount. A difference is repaired, and exits 1."""
    with progress(f"Auditing {name}") as advance:
        report = _admin(app).audit_rollup(name, lambda it: advance(it["done"], it["total"]))
    app.report(report, lambda: _print_audit(report))
    return int(report["outcome"] != "InParity")


@rollup.command()
@click.argument("name", type=utf8)
@with_app
def drop(app: App, name: str) -> None:
    """Remove the rollup and all that it stores. Its pipelines run live from then on."""
    _admin(app).drop_rollup(name)
    app.report({"dropped": name}, lambda: say(f"Dropped the rollup {name}."))


def _admin(app: App) -> Admin:
    return Admin(source_database(app), None, app.config)


def _print_created(it: Document) -> None:
    say(f"{it['outcome']}: the rollup {it['name']} on {it['collection']}.")
    say(f"Filters:  {_filters(it) or 'none'}")
    say(
        f"Size:     {it['rows']:,} rows, {_size(it['bytes'])}, for {it['source_documents']:,} "
        f"documents, {_size(it['source_bytes'])}"
    )
    if it["matches_live"] is not None:
        say(
            f"Example:  {it['live_seconds'] * 1000:,.1f} ms live, "
            f"{it['stored_seconds'] * 1000:,.1f} ms from the rollup, "
            f"with {'the same' if it['matches_live'] else 'another'} answer"
        )
    say("Keep `truetally run` going, so that it stays fast as the collection changes.")


def _print_audit(it: Document) -> None:
    if it["differing_rows"] is None:
        say(f"{it['outcome']}: it was not Fresh, and now has {it['rows']:,} rows.")
    else:
        say(f"{it['outcome']}: {it['differing_rows']:,} of {it['rows']:,} rows differed.")


def _print_list(rollups: Sequence[Document]) -> None:
    if not rollups:
        say("There are no rollups. Make one with `truetally rollup create`.")
        return
    columns = ("name", "collection", "state", "filters", "rows", "size", "reads")
    shown = [{**it, "filters": _filters(it), "size": _size(it["bytes"])} for it in rollups]
    print_table(columns, ([it[column] for column in columns] for it in shown))
    for it in rollups:
        if it["problem"]:
            say(f"{it['name']}: {it['problem']}")


def _filters(rollup: Document) -> str:
    return ", ".join([*rollup["dimensions"], *(f"{it} (time)" for it in rollup["times"])])


def _size(size: int) -> str:
    from rich.filesize import decimal  # Only people need it, and it is slow to import.

    return decimal(size)
