"""A sheet of an Excel or OpenDocument workbook, as a table."""

import zipfile
from itertools import islice

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from truetally.core.errors import UnreadableFile
from truetally.review.files.faults import MAX_WORKBOOK_BYTES, quoted
from truetally.review.files.source import Source
from truetally.review.files.table import LINES_ABOVE_HEADER, Rows, Table, header_score

_ZIP, _OLD_EXCEL = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def is_workbook(source: Source) -> bool:
    return source.file.peek().startswith((_ZIP, _OLD_EXCEL))


def table(source: Source) -> Table:
    """The chosen sheet, or else the only one that has a header."""
    sheets, chosen = _sheets(source), source.choices.sheet
    found = []
    for sheet in sheets:
        scores = [header_score(cells) for _, cells in islice(_rows(sheet), LINES_ABOVE_HEADER)]
        if any(scores) and chosen in (None, sheet.name):
            found.append((sheet, scores.index(max(scores)) + 1))
        elif sheet.height:
            source.report.leave_out(f"sheet {sheet.name}")
    if len(found) != 1:
        raise UnreadableFile(
            f"of the sheets {quoted([it.name for it in sheets])}, {len(found)} could be read. Name "
            "one with --sheet. Its header needs a Title or StudyId column."
        )
    sheet, header_line = found[0]
    source.report.form = "workbook"
    return Table(source, _rows(sheet), header_line)


def _sheets(source: Source) -> list[CalamineSheet]:
    try:
        if source.file.peek().startswith(_ZIP):
            with zipfile.ZipFile(source.file) as archive:
                if sum(it.file_size for it in archive.infolist()) > MAX_WORKBOOK_BYTES:
                    raise ValueError(f"it unpacks past the limit of {MAX_WORKBOOK_BYTES:,} bytes")
        source.file.seek(0)
        with CalamineWorkbook.from_filelike(source.file) as book:
            return [book.get_sheet_by_name(it, load_merged_cells=False) for it in book.sheet_names]
    except (CalamineError, zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        problem = f"the file cannot be read as a workbook ({error!s:.200})."
        raise UnreadableFile(f"{problem} Unpack it if it is an archive, or save as CSV.") from None


def _rows(sheet: CalamineSheet) -> Rows:
    for number, row in enumerate(sheet.iter_rows(), 1):
        # Every number is stored as a float.
        yield number, [str(it).removesuffix(".0") if type(it) is float else str(it) for it in row]
