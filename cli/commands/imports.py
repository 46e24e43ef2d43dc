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
from truetally.mongo.queries import Document
from truetally.review.files import read_documents
from truetally.review.operations import import_search, update_studies
from truetally.review.operations.voters import opened

_file_argument = click.argument("file", type=click.Path(path_type=Path, readable=False))
_stage_option = click.option(
    "--stage", "stage_id", help="The stage of the file's votes. Default: the first that screens."
)


@contextmanager
def _reading(description: str, file: Path) -> Iterator[Callable[..., None]]:
    with progress(description) as advance:
        yield lambda done, total=None: advance(done, total or file.stat().st_size)


@click.command("import")
@click.argument("project")
@_file_argument
@click.option("--create", is_flag=True, help="Create a missing project, and the file's screeners.")
@click.option("--again", is_flag=True, help="Import a file that the project already has.")
@click.option("--search", "--partition", "search_id", metavar="ID", help="The new search's id.")
@click.option("--name", help="The new search's name. Default: the file's name.")
@_stage_option
@operation_id_option
@with_app
def import_file(app: App, project: str, file: Path, **options: Any) -> None:
    """Import FILE into PROJECT as one new search: all of it at once, or nothing.

    FILE is a SyRF table, RIS, PubMed's text, EndNote or PubMed XML, or JSON Lines.
    """
    with _reading("Importing", file) as advance:
        if is_review(app):
            done = import_search(Operations(*app.parts), project, file, on_read=advance, **options)
            done.update(search_id=done["partition"], studies=done["documents"])
            summary = f"{done['studies']:,} studies into {project} as the search"
        else:
            done = _import_documents(app, project, file, advance, options)
            summary = f"{done['documents']:,} documents into {project} as the partition"

    def for_people() -> None:
        say(f"Imported {summary} {done['partition']}.")
        # A column of flags looks just like a screener's votes, so show who was found.
        if names := done.get("new_members"):
            say(f"New members, from the file's votes: {', '.join(names)}.")

    app.report(done, for_people)


def _import_documents(
    app: App, project: str, file: Path, advance: Callable[[int], None], options: Document
) -> Document:
    for option in ("create", "name", "stage_id"):
        if options[option]:
            require_review(app, f"import --{option.removesuffix('_id')}")
    documents, file_digest = opened(file, read_documents(file, advance))
    first = next(documents)
    operation_id = options["operation_id"] or uuid4().hex
    partition, given = value_at(first, app.catalogue.partition or ""), options["search_id"]
    if given is not None and given != spell(partition):
        partition = given
    elif partition is None:
        # Named after the file, a repeated import clashes with the first.
        partition = (digest(ascii(operation_id).encode()) if options["again"] else file_digest)[:12]
    return Operations(*app.parts).import_documents(
        project,
        partition,
        chain([first], documents),
        operation_id=operation_id,
        input_digest=file_digest,
    )


@click.command("bulk-update")
@click.argument("project")
@_file_argument
@_stage_option
@operation_id_option
@with_app
def bulk_update(app: App, project: str, file: Path, **options: Any) -> None:
    """Apply SyRF's bulk-update CSV to PROJECT. The whole file is checked first."""
    require_review(app, "bulk-update")
    with _reading("Updating", file) as advance:

        def on_progress(operation: Document) -> None:
            if operation["planned"]:
                advance(operation["documents"], operation["planned"])

        library = Operations(*app.parts, on_progress=on_progress)
        done = update_studies(library, project, file, on_read=advance, **options)
    app.report(done, lambda: say(f"Updated {done['documents']:,} studies in {project}."))
