from pathlib import Path
from typing import Any

import click

from truetally.cli.app import App, with_app
from truetally.cli.commands.imports import (
    describe,
    encoding_option,
    file_argument,
    not_screener_option,
    reading,
    sheet_option,
    stage_option,
    take_choices,
)
from truetally.cli.commands.operations import operation_id_option, require_review
from truetally.cli.output import say
from truetally.hook.operations import Operations
from truetally.mongo.queries import Document
from truetally.review.operations import update_studies


@click.command("bulk-update")
@click.argument("project")
@file_argument
@not_screener_option
@encoding_option
@sheet_option
@stage_option
@operation_id_option
@with_app
def bulk_update(app: App, project: str, file: Path, **options: Any) -> None:
    """Apply SyRF's bulk-update CSV to PROJECT. The whole file is checked first."""
    require_review(app, "bulk-update")
    options["choices"] = take_choices(options)
    with reading("Updating", file) as advance:

        def on_progress(operation: Document) -> None:
            if operation["planned"]:
                advance(operation["documents"], operation["planned"])

        library = Operations(*app.parts, on_progress=on_progress)
        done = update_studies(library, project, file, on_read=advance, **options)

    def for_people() -> None:
        say(f"Updated {done['documents']:,} studies in {project}.")
        describe(done["report"])

    app.report(done, for_people)
