"""A rollup's answer as CSV."""

from collections.abc import Iterator
from datetime import datetime

from bson import Binary, Decimal128, ObjectId, json_util

from truetally.mongo.queries import Document
from truetally.reader.export_forms import cell, csv_rows, for_excel
from truetally.reader.sidecar.rollups.filters import EXTENDED_JSON


def as_csv(documents: list[Document], facets: list[str]) -> bytes:
    """A row for each document, or for each document of each facet, and a column for each path."""
    if len(documents) == 1 and facets and _holds_only_tables(documents[0], facets):
        rows = [
            {"$facet": facet, **dict(_cells(it))} for facet in facets for it in documents[0][facet]
        ]
    else:
        rows = [dict(_cells(it)) for it in documents]
    columns = list(dict.fromkeys(name for row in rows for name in row))
    heading = [cell(name.removeprefix("$")) for name in columns]
    table = [heading, *([cell(row.get(name)) for name in columns] for row in rows)]
    return for_excel(csv_rows(table if rows else []))


def _holds_only_tables(document: Document, facets: list[str]) -> bool:
    return list(document) == facets and all(
        isinstance(rows, list) and all(isinstance(it, dict) for it in rows)
        for rows in document.values()
    )


def _cells(document: Document, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in document.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _plain(value)


def _plain(value: object) -> object:
    if value is None or isinstance(value, str | float):
        return value
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, Decimal128):
        return value.to_decimal()
    if isinstance(value, datetime):
        return f"{value.replace(tzinfo=None).isoformat(timespec='milliseconds')}Z"
    if isinstance(value, Binary) and value.subtype == 4 and len(value) == 16:
        return str(value.as_uuid())
    if isinstance(value, ObjectId):
        return str(value)
    return json_util.dumps(value, json_options=EXTENDED_JSON, ensure_ascii=False)
