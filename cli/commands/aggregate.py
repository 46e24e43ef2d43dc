from typing import BinaryIO

import click

from truetally.cli.app import App, with_app
from truetally.cli.output import note, print_json, say
from truetally.cli.pipelines import (
    extended_json,
    pipeline_file,
    print_documents,
    read_pipeline,
    source_database,
    utf8,
)
from truetally.mongo.queries import Document
from truetally.reader import Reader


@click.command()
@click.argument("collection", type=utf8)
@pipeline_file
@click.option("--live", is_flag=True, help="Run it on the collection, whatever is stored.")
@with_app
def aggregate(app: App, collection: str, file: BinaryIO, live: bool) -> None:
    """Answer the pipeline in FILE, from a rollup if one serves it, and otherwise live.

    FILE, or - for standard input, is Extended JSON or what Compass and mongosh write.
    """
    pipeline = read_pipeline(file, collection)
    database = source_database(app)
    with Reader(database, None, app.config) as reader:
        answer = reader.aggregate(collection, pipeline, live=live)
    if app.as_json:
        facts = ("read_source", "fallback_reason", "rollup", "as_of")
        report = {name: getattr(answer, name) for name in facts}
        print_json(extended_json({**report, "documents": list(answer)}))
    else:
        print_documents(answer)
        say()
        if answer.fallback_reason:
            say(f"{answer.read_source} ({answer.fallback_reason}), as of {answer.as_of}.")
            if answer.detail:
                say(answer.detail)
        else:
            say(f"{answer.read_source}, from the rollup {answer.rollup}, as of {answer.as_of}.")
    if not answer and not database.list_collection_names(
        filter={"name": collection}, authorizedCollections=True
    ):
        note(f"The database {database.name} has no collection {collection}. Check both names.")


@click.command()
@click.argument("collection", type=utf8)
@pipeline_file
@with_app
def explain(app: App, collection: str, file: BinaryIO) -> None:
    """Say which rollup serves the pipeline in FILE, or what keeps each from doing so."""
    pipeline = read_pipeline(file, collection)
    with Reader(source_database(app), None, app.config) as reader:
        explanation = reader.explain(collection, pipeline)
    app.report(explanation, lambda: _print_explanation(explanation))


def _print_explanation(explanation: Document) -> None:
    if explanation["rollup"]:
        say(f"The rollup {explanation['rollup']} serves this pipeline.")
        return
    say(f"This pipeline runs live ({explanation['fallback_reason']}).")
    reasons = [f"{it['name']}: {it['reason']}" for it in explanation["rollups"] if it["reason"]]
    for reason in reasons or [explanation["reason"]]:
        say(reason)
