"""Tells a file's form from its content and hands it to that form's reader."""

import io
import re
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetally.core.errors import UnreadableFile
from truetally.review.files import json_lines, syrf, tagged, workbook, xml_records
from truetally.review.files.records import BulkUpdate, Choices, OnProgress, Report, StudyRecord
from truetally.review.files.source import BLOCK_SIZE, Source
from truetally.review.files.table import delimited_table

_NOT_AN_EXPORT = (
    "this is not an export of studies. Give a table whose header has a Title or StudyId column, "
    "RIS, the tagged text of PubMed, Ovid or Web of Science, EndNote or PubMed XML, or JSON Lines."
)
_NOT_AN_UPDATE = "this is not a bulk update. Give a table whose header has a studyId column."


@dataclass
class FileReader[Record]:
    read: Callable[[Source], Iterator[Record]]

    def __call__(
        self,
        path: Path,
        on_progress: OnProgress | None = None,
        choices: Choices | None = None,
        report: Report | None = None,
    ) -> Iterator[Record]:
        """The file's records, in order. `report` is filled in on the way."""
        report = report or Report()
        try:
            if path.exists() and not path.is_file():
                raise UnreadableFile("this is a folder, a pipe or a device. Name a file.")
            with io.BufferedReader(io.FileIO(path), BLOCK_SIZE) as file:
                source = Source(file, on_progress, choices or Choices(), report)
                if not workbook.is_workbook(source) and not source.head.strip():
                    raise UnreadableFile("the file is empty. Export it again.")
                for record in self.read(source):
                    report.records += 1
                    for vote in getattr(record, "votes", ()):
                        report.count_vote(vote.screener_name)
                    yield record
                if not report.records:
                    raise UnreadableFile("the file holds no studies. Export it again with some.")
                report.is_complete = True
        except UnreadableFile as error:
            raise UnreadableFile(f"{path}: {error}") from None
        except OSError as error:
            raise UnreadableFile(f"{path}: {error.strerror}. Check the path and access.") from error
        except sqlite3.OperationalError as error:
            raise UnreadableFile(
                f"{path}: no temporary space to read it in ({error}). Free some, or set TMPDIR."
            ) from error


@FileReader
def read_studies(source: Source) -> Iterator[StudyRecord]:
    if workbook.is_workbook(source):
        return syrf.read_studies(workbook.table(source))
    head = source.head
    if re.match(r"\s*<[?!A-Za-z]", head):  # Ovid's text starts with "<1>"
        return xml_records.read(source)
    if re.match(r"\s*(\[\s*)?\{", head):
        return json_lines.read(source)
    # Whichever comes first: an abstract may hold a line that looks like the other.
    first_tag = tagged.FIRST_TAG.search(head)
    if table := delimited_table(source, head[: first_tag.start()] if first_tag else head):
        return syrf.read_studies(table)
    if first_tag:
        return tagged.read(source)
    raise UnreadableFile(_NOT_AN_EXPORT)


@FileReader
def read_bulk_updates(source: Source) -> Iterator[BulkUpdate]:
    is_workbook = workbook.is_workbook(source)
    if table := workbook.table(source) if is_workbook else delimited_table(source, source.head):
        return syrf.read_updates(table)
    raise UnreadableFile(_NOT_AN_UPDATE)


@FileReader
def read_documents(source: Source) -> Iterator[dict[str, Any]]:
    """JSON Lines of any kind, as they are."""
    return (document for _, document in json_lines.documents(source))
