"""Tagged text: RIS, and the formats of PubMed, Ovid and Web of Science, in any mixture.

rispy returns a whole file at once and passes over what it does not know, so records are cut out
here and handed to it one by one.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import rispy

from truetally.review.files.faults import MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.fields import from_tags
from truetally.review.files.headings import DATABASE_TAGS, PUBMED_TAGS, RIS_TAGS, Tags
from truetally.review.files.records import StudyRecord
from truetally.review.files.source import Source


class _Parser(rispy.RisParser):
    """Gives every tag as a list of lines: rispy keeps only the first of a repeated tag."""

    START_TAG = END_TAG = ""  # a record arrives between two empty strings
    UNKNOWN_TAG = "?"

    def __init__(self, tag: str, tags_by_field: Tags) -> None:
        tags = [name for names in tags_by_field.values() for name in names]
        mapping = {name: name for name in ("", "?", *tags)}
        super().__init__(mapping=mapping, list_tags=tags, delimiter_tags_mapping={})
        self.tags_by_field = tags_by_field
        self.match = re.compile(tag).match

    def parse_line(self, line: str) -> tuple[str, str] | tuple[None, str]:
        if found := self.match(line):
            return found[1], line[found.end() :].strip()
        return (None, line.strip()) if line else ("", "")

    def values(self, lines: list[str]) -> dict[str, list[str]]:
        # rispy is annotated to take a list, but calls next().
        record = self.parse_lines(iter(["", *lines, ""]))[0]  # type: ignore[arg-type]
        unknown = record.pop("?", {})
        return {**record, **unknown}


class _Format(NamedTuple):
    name: str
    start: re.Pattern[str]
    end: re.Pattern[str] | None
    parser: _Parser


# In these patterns, \s takes in the no-break spaces of text that was copied from a web page.
_EXACT_TAG = r"([A-Z][A-Z0-9])\s\s-"
_LOOSE_TAG = r"(?!ER\s-)([A-Z][A-Z0-9])\s{1,4}-(?!\S)"
_EXACT_RIS = _Parser(_EXACT_TAG, RIS_TAGS)
_RIS = _Format(
    "RIS",
    re.compile(r"\s*TY\s{1,4}-"),
    re.compile(r"\s*ER(?:\s{2,4}-|\s-\s*$)"),
    _Parser(_LOOSE_TAG, RIS_TAGS),
)
_PUBMED = _Format(
    "PubMed", re.compile("PMID-"), None, _Parser(r"(?=.{4}-)([A-Z]{2,4})\s*-", PUBMED_TAGS)
)
_OVID = _Format("Ovid", re.compile(r"VN\s+-\sOvid"), None, _Parser(_LOOSE_TAG, DATABASE_TAGS))
_WEB_OF_SCIENCE = _Format(
    "Web of Science",
    re.compile(r"PT\s[A-Z]\s*$"),
    re.compile(r"ER\s*$"),
    _Parser(r"([A-Z][A-Z0-9])\s", DATABASE_TAGS),
)
_FORMATS = (_RIS, _PUBMED, _OVID, _WEB_OF_SCIENCE)
_OVID_NUMBER = re.compile(r"<\d+\.?\s?>\s*$")
_BETWEEN_RECORDS = re.compile(rf"{_OVID_NUMBER.pattern}|\d+\.\s*$|FN \w|Provider: ")
_OVID_LINK = "Link to the Ovid Full Text"
# Signs of a record that would be lost: BibTeX, EndNote's tags, XML, JSON, or an end with no start.
_FOREIGN = re.compile(r'@\w+\s*\{|%0 |<\?xml|\{"|(?i:ER\s*(-\s*)?$)')
_PAST_A_RECORD = (_FOREIGN, _BETWEEN_RECORDS, *(it.start for it in _FORMATS))

FIRST_TAG = re.compile(
    rf"(?<![^\r\n])[ \t]{{0,8}}(TY\s{{1,4}}-|PMID-\s|PT\s[A-Z] *[\r\n]|{_EXACT_TAG})"
)


def read(source: Source) -> Iterator[StudyRecord]:
    names: dict[str, None] = {}
    for form, line, lines in _records(source):
        names[form.name] = None
        source.report.form = " and ".join(names)
        # Where a record keeps to two spaces, a wrapped line such as "CI - 95%" is text.
        is_exact = form is _RIS and all(map(_EXACT_RIS.match, lines[:2]))
        parser = _EXACT_RIS if is_exact else form.parser
        values = parser.values(lines)
        if form is _PUBMED:
            ids = (*values.get("AID", ()), *values.get("LID", ()))
            values["[doi]"] = [it.removesuffix(" [doi]") for it in ids if it.endswith(" [doi]")][:1]
        elif form is _WEB_OF_SCIENCE:
            values["DE"] = " ".join(values.get("DE", ())).split(";")
        yield from_tags(values, parser.tags_by_field, line, source.report)


def _records(source: Source) -> Iterator[tuple[_Format, int, list[str]]]:
    """Each with its format and the number of its first line."""
    form, previous = None, ""
    lines: list[str] = []
    start = size = 0
    for number, text in enumerate(source.lines(), 1):
        if not text.strip():
            continue
        if form and not form.end and _is_past_the_record(form, text, number):
            yield form, start, lines
            form = None
        if form is None and (form := _format_started(text, previous, number)):
            start, size, lines = number, 0, []
        previous = text
        if form is None or text.startswith(_OVID_LINK):
            source.report.leave_out("text outside any record", number)
        elif form.end and (end := form.end.match(text)):
            if "  -" in (rest := text[end.end() :].strip()):
                raise fault(number, f"{quoted(rest)} follows 'ER  -'. Put it on a line of its own.")
            yield form, start, lines
            form = None
        elif form.start.match(text) and any(map(form.start.match, lines)):
            problem = f"the record has no 'ER' line before the next, on line {number}."
            raise fault(start, f"{problem} Add one, or export the file again.")
        elif (size := size + len(text)) > MAX_RECORD_SIZE:
            raise too_large(start)
        else:
            lines.append(text.lstrip() if form is _RIS else text)
    if form and form.end:
        problem = "the file ends inside this record, before its 'ER' line. Export it again."
        raise fault(start, problem)
    if form:
        yield form, start, lines


def _format_started(text: str, previous: str, line: int) -> _Format | None:
    if _FOREIGN.match(text.lstrip()):
        problem = f"{quoted(text.strip())} belongs to a record that cannot be read."
        raise fault(line, f"{problem} Export that part again as RIS.")
    form = next((it for it in _FORMATS if it.start.match(text)), None)
    if form is None and _RIS.parser.match(text.lstrip()):  # some exporters leave out TY
        return _OVID if _OVID_NUMBER.match(previous) else _RIS
    return form


def _is_past_the_record(form: _Format, text: str, line: int) -> bool:
    """For the formats with no end mark. PubMed indents a wrapped line, and Ovid may not."""
    if text[0].isspace():
        return False
    is_past = any(it.match(text) for it in _PAST_A_RECORD)
    if form is _PUBMED and not is_past and not form.parser.match(text):
        raise fault(line, f"{quoted(text.strip())} is not in PubMed's format. Export it again.")
    return is_past
