"""The limits of a readable file, and how a fault is worded."""

from truetally.core.errors import UnreadableFile

MAX_RECORD_SIZE = 4_000_000  # characters, or bytes of XML
MAX_WORKBOOK_BYTES = 500_000_000  # unpacked
MAX_NESTING = 50  # in JSON
MAX_COLUMNS = 1_000
MAX_VOTES = 1_000  # on one study
MAX_LIST_LENGTH = 50_000  # authors or keywords of one study


def fault(line: int, problem: str, column: str | int | None = None) -> UnreadableFile:
    """`column` is a heading, a field's path or a position."""
    place = f"line {line}" if column is None else f"line {line}, column {quoted(column)}"
    return UnreadableFile(f"{place}: {problem}")


def quoted(value: object) -> str:
    """The user's value, short and with control characters spelled out."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:76]}…{text[-1]}"


def too_large(line: int) -> UnreadableFile:
    return fault(
        line,
        f"the record is longer than the limit of {MAX_RECORD_SIZE:,} characters. "
        "Shorten it, or look there for a quote or tag that is never closed.",
    )
