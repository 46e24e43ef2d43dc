"""A header and numbered rows, and delimited text as such a table."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from truetally.review.files import headings
from truetally.review.files.faults import MAX_COLUMNS, MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.fields import plain
from truetally.review.files.source import Source

Rows = Iterator[tuple[int, list[str]]]  # each with the line on which it starts

LINES_ABOVE_HEADER = 50
_TOTALS = re.compile(r"((grand |sub)?totals?|sum)[\d\W]*", re.IGNORECASE)


def header_score(cells: Iterable[str]) -> int:
    """The number of known headings, or 0 if none of them could name a study."""
    names = set(map(plain, cells))
    if not names.isdisjoint(headings.TITLE + headings.STUDY_ID):
        return len(names & headings.KNOWN)
    return len(names & headings.KNOWN_TAGS) if "ti" in names and len(names) > 1 else 0


class Table:
    def __init__(self, source: Source, rows: Rows, header_line: int) -> None:
        self.choices, self.report = source.choices, source.report
        self.header_line = header_line
        self._rows = rows
        for line, cells in rows:
            if line == header_line:
                break
            if any(map(str.strip, cells)):
                self.report.leave_out("text above the header", line)
        self.headings = list(map(_tidy, cells))
        self.plain_headings = list(map(plain, self.headings))
        if len(cells) > MAX_COLUMNS:
            problem = f"more columns than the limit of {MAX_COLUMNS:,}. Remove those not needed."
            raise fault(header_line, problem)
        if not header_score(cells):
            problem = "the header has no Title or StudyId column. Check its quotes and separators."
            raise fault(header_line, problem)
        # Beside Title, a heading such as AB is more likely someone's initials than a tag.
        is_tagged = "ti" in self.plain_headings and set(headings.TITLE).isdisjoint(
            self.plain_headings
        )
        self.field_headings = headings.TAG_HEADINGS if is_tagged else headings.FIELD_HEADINGS
        self.numbers = re.compile(headings.NUMBER_TAGS if is_tagged else headings.NUMBERS)

    def find(self, names: Sequence[str]) -> int | None:
        """The position of the first of these headings that the table has."""
        return next((self.find_only([it]) for it in names if it in self.plain_headings), None)

    def find_only(self, names: Sequence[str]) -> int | None:
        """The same, for headings that mean one thing and so cannot stand together."""
        found = [index for index, name in enumerate(self.plain_headings) if name in names]
        if len(found) > 1:
            problem = f"columns {found[0] + 1} and {found[1] + 1} mean the same. Keep one of them."
            raise fault(self.header_line, problem, self.headings[found[1]])
        return found[0] if found else None

    def __iter__(self) -> Rows:
        """Each row that says something, stripped and as wide as the header."""
        width = len(self.headings)
        named = max(index for index, heading in enumerate(self.headings, 1) if heading)
        for line, row in self._rows:
            cells = list(map(str.strip, row))
            if not any(cells):
                continue
            if cells[0] == self.headings[0] and list(map(_tidy, cells)) == self.headings:
                self.report.leave_out("repeated header", line)
                continue
            if not named <= len(cells) <= width:
                raise fault(
                    line,
                    f"the row that starts {quoted(cells[0])} has {len(cells)} cells, but the "
                    f"header has {width}. Put quotes around text that holds the separator, give "
                    "every column a cell, and remove rows that are not studies.",
                )
            label = next(filter(None, cells))
            if _TOTALS.fullmatch(label) and _TOTALS.fullmatch(" ".join(cells).strip()):
                raise fault(line, f"the row {quoted(label)} holds totals, not a study. Remove it.")
            yield line, cells + [""] * (width - len(cells))


def delimited_table(source: Source, head: str) -> Table | None:
    """Its header is the first line, with the first separator, to give the most known headings."""
    lines = islice(io.StringIO(head, newline=""), LINES_ABOVE_HEADER)
    tried = [(number, it, line) for number, line in enumerate(lines, 1) for it in ",\t;|"]
    scores = [header_score(line.split(separator)) for _, separator, line in tried]
    if not any(scores):
        return None
    header_line, separator, header = tried[scores.index(max(scores))]
    source.report.form = "table"
    return Table(source, _rows(source, header_line, separator, header), header_line)


def _rows(source: Source, header_line: int, separator: str, header: str) -> Rows:
    lines = source.lines()
    # Text above the header need not keep to the rules for quotes.
    for number, line in enumerate(islice(lines, header_line - 1), 1):
        yield number, line.split(separator)
    start, size = header_line, 0

    def bounded() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_RECORD_SIZE:
                raise too_large(start)
            yield line

    # Web of Science quotes nothing, and ends each row but the header with a tab.
    is_web_of_science = header.startswith("PT\tAU\t")
    # The limit is shared by the whole process, so it is only ever raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    reader = csv.reader(
        bounded(),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
        quoting=csv.QUOTE_NONE if is_web_of_science else csv.QUOTE_MINIMAL,
    )
    try:
        for row in reader:
            yield start, [*row, ""] if is_web_of_science and start == header_line else row
            start, size = header_line + reader.line_num, 0
    except csv.Error as error:
        raise fault(
            start,
            f"a quoted cell is not closed properly ({error}). Double each quote inside a "
            "cell or, if the file is cut short, export it again.",
        ) from None


def _tidy(heading: str) -> str:
    return " ".join(heading.split())
