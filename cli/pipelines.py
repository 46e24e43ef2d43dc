"""Pipelines as commands take them, and their results as commands print them."""

import json
from collections.abc import Iterator, Sequence
from datetime import datetime, time
from typing import Any, BinaryIO

import click
from bson import Binary, Decimal128, ObjectId, json_util
from bson.binary import UUID_SUBTYPE
from pymongo.database import Database

from truetally.cli.app import App
from truetally.cli.output import note, print_table, say
from truetally.rollup.pipelines import CODEC, Document, Pipeline
from truetally.rollup.text import MAX_TEXT_BYTES, parse_pipeline


def utf8(text: str) -> str:
    """The type of a name: a shell can pass bytes that MongoDB has no spelling for."""
    if text != text.encode(errors="replace").decode():
        raise ValueError("It is not UTF-8 text. Check the terminal's encoding.")
    return text


pipeline_file = click.argument("file", type=click.File("rb"))


def read_pipeline(file: BinaryIO, collection: str) -> Pipeline:
    pipeline, named = parse_pipeline(file.read(MAX_TEXT_BYTES + 1))
    if named not in (None, collection):
        note(f"The file names the collection {named}. Using {collection}, as the command says.")
    return pipeline


def source_database(app: App) -> Database[Document]:
    """It decodes whatever a result holds, such as a date past the year 9999."""
    return app.database.with_options(codec_options=CODEC)


def print_documents(documents: Sequence[Document]) -> None:
    """One table, or one for each list of a single document, as $facet makes."""
    if len(documents) == 1 and documents[0] and all(map(_is_table, documents[0].values())):
        for place, (title, rows) in enumerate(documents[0].items()):
            if place:
                say()
            _print_rows(rows, title)
    else:
        _print_rows(documents)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(it, dict) for it in value)


def _print_rows(documents: Sequence[Document], title: str | None = None) -> None:
    rows = [dict(_cells(document)) for document in documents]
    columns = list(dict.fromkeys(path for row in rows for path in row))
    if columns:
        cells = ([row.get(path) for path in columns] for row in rows)
        print_table([".".join(path) for path in columns], cells, title)
    else:
        say(f"{title}: no documents." if title else f"{len(rows) or 'No'} documents.")


def _cells(document: Document, within: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    for name, value in document.items():
        if isinstance(value, dict) and value:
            yield from _cells(value, (*within, name))
        else:
            yield (*within, name), _shown(value)


def _shown(value: Any) -> Any:
    if isinstance(value, bool) or value is None:
        return json.dumps(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str | float | ObjectId | Decimal128):
        return value
    if isinstance(value, datetime):
        if value.time() == time():
            return value.date().isoformat()
        return value.isoformat(timespec="milliseconds" if value.microsecond else "seconds") + "Z"
    if isinstance(value, Binary) and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return value.as_uuid()
    return json_util.dumps(value, ensure_ascii=False)


def extended_json(document: Document) -> bytes:
    return json_util.dumps(document, json_options=json_util.RELAXED_JSON_OPTIONS).encode()
