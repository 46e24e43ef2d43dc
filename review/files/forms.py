"""Tells a file's form from its content and hands it to that form's reader."""

import io
import re
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from truetally.core.errors import UnreadableFile
from truetally.review.files import json_lines, syrf, tagged, xml_records
from truetally.review.files.records import BulkUpdate, OnProgress, StudyRecord
from truetally.review.files.source import BLOCK_SIZE, SAVE_AS_UTF8, Source
from truetally.review.files.table import Table, find_header

Record = TypeVar("Record")

_NOT_AN_EXPORT = (
    "this is not an export of studies. Give a CSV or TSV file whose header has a Title or StudyId "
    "column, a RIS or PubMed file, EndNote or PubMed XML, or JSON Lines."
)
_NOT_AN_UPDATE = "this is not a bulk update. Give a CSV file whose header has a studyId column."


def read_studies(path: Path, on_progress: OnProgress | None = None) -> Iterator[StudyRecord]:
    """The studies in a SyRF export or upload file, RIS, EndNote XML or JSON Lines, in order."""
    return _read(path, on_progress, _studies)


def read_bulk_updates(path: Path, on_progress: OnProgress | None = None) -> Iterator[BulkUpdate]:
    """The rows of SyRF's bulk-update CSV, in order."""
    return _read(path, on_progress, _updates)


def read_documents(path: Path, on_progress: OnProgress | None = None) -> Iterator[dict[str, Any]]:
    """The documents in JSON Lines of any kind, as they are."""
    return (document for _, document in _read(path, on_progress, json_lines.documents))


def _read(
    path: Path, on_progress: OnProgress | None, reader: Callable[[Source], Iterator[Record]]
) -> Iterator[Record]:
    try:
        if path.exists() and not path.is_file():
            raise UnreadableFile("this is a folder, a pipe or a device. Name a file.")
        with io.BufferedReader(io.FileIO(path), BLOCK_SIZE) as file:
            source = Source(file, on_progress)
            if not source.head.strip():
                raise UnreadableFile("the file is empty. Export it again.")
            record = None
            for record in reader(source):
                yield record
            if record is None:
                raise UnreadableFile("the file holds no studies. Export it again with some.")
    except UnreadableFile as error:
        raise UnreadableFile(f"{path}: {error}") from None
    except OSError as error:
        raise UnreadableFile(f"{path}: {error.strerror}. Check the path and access.") from error
    except sqlite3.OperationalError as error:
        raise UnreadableFile(
            f"{path}: no temporary space to read it in ({error}). Free some, or set TMPDIR."
        ) from error


def _studies(source: Source) -> Iterator[StudyRecord]:
    head = source.head
    if re.match(r"\s*<[?!A-Za-z]", head):  # Ovid's RIS can start with "<1>"
        return xml_records.read(source)
    if re.match(r"\s*(\[\s*)?\{", head):
        return json_lines.read(source)
    # Whichever comes first: an abstract may hold a line that looks like the other.
    first_tag = tagged.FIRST_TAG.search(head)
    if header := find_header(head[: first_tag.start()] if first_tag else head):
        return syrf.read_studies(Table(source, header))
    if first_tag:
        return tagged.read(source, first_tag)
    raise _unrecognised(source, _NOT_AN_EXPORT)


def _updates(source: Source) -> Iterator[BulkUpdate]:
    if header := find_header(source.head):
        return syrf.read_updates(Table(source, header))
    raise _unrecognised(source, _NOT_AN_UPDATE)


def _unrecognised(source: Source, otherwise: str) -> UnreadableFile:
    if "\0" in source.head:
        return UnreadableFile(
            "the file is not UTF-8 text: it may be a workbook, an archive or UTF-16. "
            + SAVE_AS_UTF8
        )
    return UnreadableFile(otherwise)
