"""A delimited file as a header and numbered rows."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from truetally.review.files import headings
from truetally.review.files.faults import MAX_COLUMNS, MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.fields import plain
from truetally.review.files.source import Source

_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 50
_TOTALS = re.compile(r"((grand |sub)?totals?|sum)[\d\W]*", re.IGNORECASE)


class Header(NamedTuple):
    line: int
    separator: str


def find_header(head: str) -> Header | None:
    """The first line and separator that give the most known headings, a study's among them."""
    best, most = None, 0
    for number, line in enumerate(islice(io.StringIO(head, newline=""), _LINES_ABOVE_HEADER), 1):
        for separator in _SEPARATORS:
            known = headings.KNOWN.intersection(map(plain, line.split(separator)))
            if len(known) > most and known.intersection(headings.TITLE + headings.STUDY_ID):
                best, most = Header(number, separator), len(known)
    return None if "\0" in head[:100] else best


class Table:
    def __init__(self, source: Source, header: Header) -> None:
        self.header_line = header.line
        self._row_line = header.line
        self._row_size = 0
        self._rows = self._parse(islice(source.lines(), header.line - 1, None), header.separator)
        self.headings = [_tidy(cell) for cell in next(self._rows)]
        self.plain_headings = [plain(heading) for heading in self.headings]
        self._check_headings()

    def find(self, names: Sequence[str]) -> int | None:
        """The position of the first of these headings that the table has."""
        return next((self.plain_headings.index(n) for n in names if n in self.plain_headings), None)

    def find_only(self, names: Sequence[str]) -> int | None:
        """The same, for headings that mean one thing and so cannot stand together."""
        found = [index for index, name in enumerate(self.plain_headings) if name in names]
        if len(found) > 1:
            first, second = (self.headings[index] for index in found[:2])
            problem = f"this contradicts the column {quoted(first)}. Remove one of the two."
            raise fault(self.header_line, problem, second)
        return found[0] if found else None

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        """Each row that says something, with its line, stripped and as wide as the header."""
        width = len(self.headings)
        named = max(index for index, heading in enumerate(self.headings, 1) if heading)
        first = self.headings[0]
        for row in self._rows:
            cells = list(map(str.strip, row))
            if not any(cells):
                continue
            if cells[0].endswith(first) and list(map(_tidy, cells)) == self.headings:
                continue  # files joined end to end repeat the header
            if not named <= len(cells) <= width:
                raise fault(
                    self._row_line,
                    f"the row that starts {quoted(cells[0])} has {len(cells)} cells, but the "
                    f"header has {width}. Put quotes around text that holds the separator, give "
                    "every column a cell, and remove rows that are not studies.",
                )
            label = next(filter(None, cells))
            if _TOTALS.fullmatch(label) and _TOTALS.fullmatch(" ".join(cells).strip()):
                problem = f"the row {quoted(label)} holds totals, not a study. Remove it."
                raise fault(self._row_line, problem)
            yield self._row_line, cells + [""] * (width - len(cells))

    def _parse(self, lines: Iterator[str], separator: str) -> Iterator[list[str]]:
        # The limit is shared by the whole process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
        reader = csv.reader(
            self._bounded(lines), delimiter=separator, skipinitialspace=True, strict=True
        )
        try:
            for row in reader:
                yield row
                self._row_line = self.header_line + reader.line_num
                self._row_size = 0
        except csv.Error as error:
            raise fault(
                self._row_line,
                f"a quoted cell is not closed properly ({error}). Double each quote inside a "
                "cell or, if the file is cut short, export it again.",
            ) from None

    def _bounded(self, lines: Iterator[str]) -> Iterator[str]:
        for line in lines:
            self._row_size += len(line)
            if self._row_size > MAX_RECORD_SIZE:
                raise too_large(self._row_line)
            yield line

    def _check_headings(self) -> None:
        if len(self.headings) > MAX_COLUMNS:
            problem = f"more columns than the limit of {MAX_COLUMNS:,}. Remove those not needed."
            raise fault(self.header_line, problem)
        if self.find(headings.TITLE + headings.STUDY_ID) is None:
            problem = "the header has no Title or StudyId column. Check its quotes and separators."
            raise fault(self.header_line, problem)
        positions: dict[str, int] = {}
        for position, name in enumerate(self.plain_headings, 1):
            if name and positions.setdefault(name, position) != position:
                raise fault(
                    self.header_line,
                    f"columns {positions[name]} and {position} have the same heading. "
                    "Rename or remove one.",
                    self.headings[position - 1],
                )


def _tidy(heading: str) -> str:
    return " ".join(heading.lstrip("\ufeff").split())
