from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any
from uuid import uuid4

import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.operations import is_review, operation_id_option, require_review
from truetally.cli.output import progress, say
from truetally.core.footprint import value_at
from truetally.core.keys import digest, spell
from truetally.hook.operations import Operations
from truetally.hook.operations.imports import rehearse
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.review.files import Choices, Report, read_documents
from truetally.review.operations import import_search
from truetally.review.operations.voters import opened
from truetally.store.operations.records import require_tenant

file_argument = click.argument("file", type=click.Path(path_type=Path, readable=False))
stage_option = click.option(
    "--stage", "stage_id", help="The stage of the file's votes. Default: the first that screens."
)
not_screener_option = click.option(
    "--not-screener",
    "not_screeners",
    multiple=True,
    metavar="HEADING",
    help="A column that holds no votes. Repeatable.",
)
encoding_option = click.option("--encoding", help="Such as cp1250. Default: detected.")
sheet_option = click.option("--sheet", help="The workbook's sheet, if several hold studies.")


@contextmanager
def reading(description: str, file: Path) -> Iterator[Callable[..., None]]:
    with progress(description) as advance:
        yield lambda done, total=None: advance(done, total or file.stat().st_size)


@click.command("import")
@click.argument("project")
@file_argument
@click.option("--create", is_flag=True, help="Create a missing project, and the file's screeners.")
@click.option("--again", is_flag=True, help="Import a file that the project already has.")
@click.option("--search", "--partition", "search_id", metavar="ID", help="The new search's id.")
@click.option("--name", help="The new search's name. Default: the file's name.")
@click.option("--dry-run", is_flag=True, help="Check the file and report on it. Write nothing.")
@click.option(
    "--screener",
    "screeners",
    multiple=True,
    metavar="HEADING",
    help="A column of one screener's votes. Repeatable.",
)
@not_screener_option
@encoding_option
@sheet_option
@stage_option
@operation_id_option
@with_app
def import_file(app: App, project: str, file: Path, **options: Any) -> None:
    """Import FILE into PROJECT as one new search: all of it at once, or nothing.

    FILE is a table or workbook, RIS, the text export of PubMed, Ovid or Web of Science, EndNote or
    PubMed XML, or JSON Lines.
    """
    app.catalogue.require_writable()
    options["choices"] = take_choices(options)
    with reading("Reading", file) as advance:
        if is_review(app):
            done = import_search(Operations(*app.parts), project, file, on_read=advance, **options)
            done.update(search_id=done.get("partition"), studies=done["documents"])
            noun, partition = "study" if done["documents"] == 1 else "studies", "search"
        else:
            done = _import_documents(app, project, file, advance, options)
            noun, partition = "document" if done["documents"] == 1 else "documents", "partition"

    def for_people() -> None:
        summary = f"{done['documents']:,} {noun} into {project}"
        if options["dry_run"]:
            say(f"Would import {summary}. Nothing was written.")
        else:
            say(f"Imported {summary} as the {partition} {done['partition']}.")
        describe(done["report"])
        if names := done.get("new_members"):
            say(f"New members, from the file's votes: {', '.join(names)}.")

    app.report(done, for_people)


def take_choices(options: Document) -> Choices:
    return Choices(**{name: options.pop(name) for name in Choices._fields if name in options})


def describe(report: Document | None) -> None:
    if report is None:
        return
    say(f"Read as: {', '.join(filter(None, (report['form'], report['encoding'])))}")
    columns = report["columns"].items()
    omissions = report["left_out"].items()
    lists = {
        "Fields": [heading for heading, use in columns if use not in ("votes", "extra")],
        "Kept as extra data": [heading for heading, use in columns if use == "extra"],
        "Votes": [f"{name} ({count:,})" for name, count in report["votes"].items()],
        "Left out": [what for what, omission in omissions if not omission["lines"]],
    }
    for label, items in lists.items():
        if items:
            say(f"{label}: {', '.join(items)}")
    for what, omission in omissions:
        if lines := omission["lines"]:
            more = omission["count"] - len(lines)
            place = ", ".join(map(str, lines)) + (f" and {more:,} more" if more else "")
            say(f"Left out: {what}, on line{'s' if len(lines) > 1 else ''} {place}")


def _import_documents(
    app: App, project: str, file: Path, advance: Callable[[int], None], options: Document
) -> Document:
    choices, report = options["choices"], Report()
    review_only = {
        "create": options["create"],
        "name": options["name"],
        "stage": options["stage_id"],
        "screener": choices.screeners,
        "not-screener": choices.not_screeners,
        "sheet": choices.sheet,
    }
    for option in filter(review_only.get, review_only):
        require_review(app, f"import --{option}")
    documents, file_digest = opened(file, read_documents(file, advance, choices, report))
    first = next(documents)
    operation_id = options["operation_id"] or uuid4().hex
    partition, given = value_at(first, app.catalogue.partition or ""), options["search_id"]
    if given is not None and given != spell(partition):
        partition = given
    elif partition is None:
        # Named after the file, a repeated import clashes with the first.
        partition = (digest(ascii(operation_id).encode()) if options["again"] else file_digest)[:12]
    documents = chain([first], documents)
    if options["dry_run"]:
        tenant = app.catalogue.tenant.text(project)
        run_sync(require_tenant(app.store, tenant))
        count = rehearse(app.store, {"tenant": tenant, "partition": partition}, documents)
        done: Document = {"dry_run": True, "documents": count}
    else:
        done = Operations(*app.parts).import_documents(
            project, partition, documents, operation_id=operation_id, input_digest=file_digest
        )
    return {**done, "report": report.if_complete()}
