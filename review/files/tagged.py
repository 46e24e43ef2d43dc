"""RIS, and PubMed's own format, which it offers in place of RIS.

rispy returns a whole file at once and drops an unfinished record, so records are cut out here
and handed to it one by one.
"""

import re
from collections.abc import Iterator, Mapping

import rispy

from truetally.review.files.faults import MAX_RECORD_SIZE, fault, quoted, too_large
from truetally.review.files.fields import from_tags
from truetally.review.files.records import StudyRecord
from truetally.review.files.source import Source

FIRST_TAG = re.compile(r"(?<![^\r\n])[ \t]{0,8}(?:TY {1,2}-|(?P<pubmed>PMID)- )")

_RIS_TAGS = {
    "title": ("TI", "T1", "CT", "BT"),
    "authors": ("AU", "A1"),
    "publication_name": ("JF", "T2", "JO"),
    "alternate_name": ("J2", "JA", "J1"),
    "abstract": ("AB", "N2"),
    "url": ("UR",),
    "author_address": ("AD",),
    "year": ("PY", "Y1", "DA"),
    "doi": ("DO", "DI"),
    "reference_type": ("TY",),
    "keywords": ("KW",),
    "reference_id": ("ID", "AN"),
}
_PUBMED_TAGS = {
    "title": ("TI", "BTI"),
    "authors": ("FAU", "AU", "CN"),
    "publication_name": ("JT",),
    "alternate_name": ("TA",),
    "abstract": ("AB",),
    "year": ("DP",),
    "doi": ("AID", "LID"),
    "keywords": ("OT", "MH"),
    "reference_id": ("PMID",),
}
_RIS_TAG = re.compile(r"([A-Z][A-Z0-9])  -")
_LOOSE_RIS_TAG = re.compile(r"(?!ER -)([A-Z][A-Z0-9]) {1,2}-(?!\S)")
_RIS_BOUNDARY = re.compile(r"(TY) {1,2}-|ER(?:  -| -\s*$)")
_PUBMED_TAG = re.compile(r"(?=.{4}-)([A-Z]{2,4}) *-")
_END = "ER  -"
_OVID_LINK = "Link to the Ovid Full Text"

Lines = tuple[int, list[str]]  # one record: the number of its first line, and its lines


class _Parser(rispy.RisParser):
    """Gives every wanted tag as a list of lines: rispy keeps only the first of a repeated tag."""

    def __init__(
        self, tags_by_field: Mapping[str, tuple[str, ...]], start_tag: str, tag: re.Pattern[str]
    ) -> None:
        tags = [name for names in tags_by_field.values() for name in names]
        super().__init__(
            mapping={name: name for name in tags},
            list_tags=tags,
            delimiter_tags_mapping={},
            skip_unknown_tags=True,
        )
        self.START_TAG = start_tag
        self._match = tag.match

    def parse_line(self, line: str) -> tuple[str, str] | tuple[None, str]:
        if found := self._match(line):
            return found[1], line[found.end() :].strip()
        return None, line.strip()

    def values(self, lines: list[str]) -> dict[str, list[str]]:
        # rispy is annotated to take a list, but calls next().
        record = self.parse_lines(iter([*lines, _END]))[0]  # type: ignore[arg-type]
        start = record[self.START_TAG]
        return {**record, self.START_TAG: [start] if isinstance(start, str) else start[:1]}


def read(source: Source, first_tag: re.Match[str]) -> Iterator[StudyRecord]:
    return _read_pubmed(source) if first_tag["pubmed"] else _read_ris(source)


def _read_ris(source: Source) -> Iterator[StudyRecord]:
    exact, loose = _Parser(_RIS_TAGS, "TY", _RIS_TAG), _Parser(_RIS_TAGS, "TY", _LOOSE_RIS_TAG)
    for line, lines in _ris_records(source):
        # Where a record keeps to two spaces, a wrapped line such as "CI - 95%" is text.
        parser = exact if lines[0].startswith("TY  -") else loose
        yield StudyRecord(line, from_tags(parser.values(lines), _RIS_TAGS, line), ())


def _ris_records(source: Source) -> Iterator[Lines]:
    lines: list[str] = []
    start = size = 0
    opened = False
    for number, raw in enumerate(source.lines(), 1):
        text = raw.lstrip("\ufeff \t")  # files joined end to end keep their byte-order marks
        if not lines:
            if not _LOOSE_RIS_TAG.match(text) and not _RIS_BOUNDARY.match(text):
                continue  # a provider's header, a record's number or a link
            start, size = number, 0
        size += len(raw)
        if size > MAX_RECORD_SIZE:
            raise too_large(start)
        if not (text.startswith(("TY", "ER")) and (found := _RIS_BOUNDARY.match(text))):
            if not text.startswith(_OVID_LINK):
                lines.append(text)
        elif found[1] == "TY":
            if opened:
                problem = f"the record has no 'ER  -' line before the next, on line {number}."
                raise fault(start, f"{problem} Add one, or export the file again.")
            lines.insert(0, text)
            opened = True
        else:
            if not opened:
                raise fault(start, "the record has no 'TY  -' line. Start it with 'TY  - JOUR'.")
            if "  -" in (rest := text[found.end() :].strip()):
                raise fault(number, f"{quoted(rest)} follows 'ER  -'. Put it on a line of its own.")
            yield start, lines
            lines, opened = [], False
    if lines:
        problem = "the file ends inside this record, before its 'ER  -' line. Export it again."
        raise fault(start, problem)


def _read_pubmed(source: Source) -> Iterator[StudyRecord]:
    parser = _Parser(_PUBMED_TAGS, "PMID", _PUBMED_TAG)
    for line, lines in _pubmed_records(source):
        values = parser.values(lines)
        for tag in _PUBMED_TAGS["doi"]:
            ids = values.get(tag, [])
            values[tag] = [each.removesuffix(" [doi]") for each in ids if each.endswith(" [doi]")]
        yield StudyRecord(line, from_tags(values, _PUBMED_TAGS, line), ())


def _pubmed_records(source: Source) -> Iterator[Lines]:
    lines: list[str] = []
    start = size = 0
    for number, raw in enumerate(source.lines(), 1):
        text = raw.lstrip("\ufeff")
        if text.startswith("PMID-"):
            if lines:
                yield start, lines
            lines, start, size = [text], number, 0
        elif lines:
            size += len(text)
            if size > MAX_RECORD_SIZE:
                raise too_large(start)
            if not (text[:1].isspace() or _PUBMED_TAG.match(text)) or text.startswith("TY  -"):
                problem = f"{quoted(text.strip())} is not a line of PubMed's format."
                raise fault(number, f"{problem} Export again, one format to a file.")
            lines.append(text)
    if lines:
        yield start, lines
