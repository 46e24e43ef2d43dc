"""Bibliographic text, from any form, as fields of a study document."""

import re
from collections.abc import Iterable
from typing import Any

from truetally.review.files.faults import MAX_LIST_LENGTH, fault
from truetally.review.files.headings import Tags
from truetally.review.files.records import Report, StudyRecord

LIST_FIELDS = ("authors", "keywords")
_YEAR = re.compile(r"(?<![0-9])(?:1[5-9]|2[01])[0-9]{2}(?:(?![0-9])|(?=[01][0-9][0-3][0-9]$))")
_NOT_IN_A_NAME = re.compile(r"[\W_]+")


def plain(name: str) -> str:
    """A name without its case, spaces and punctuation: `PDF Relative_Path` is `pdfrelativepath`."""
    return _NOT_IN_A_NAME.sub("", name).casefold()


def keep_as_extra(fields: dict[str, Any], name: str, value: str) -> None:
    # Pairs, so that a user's heading never becomes a field name.
    fields.setdefault("extra", []).append({"name": name, "value": value})


def set_list(fields: dict[str, Any], name: str, items: Iterable[str], line: int) -> None:
    kept = fields[name] = list(filter(None, map(str.strip, items)))
    if len(kept) > MAX_LIST_LENGTH:
        raise fault(line, f"more {name} than the limit of {MAX_LIST_LENGTH:,}. Remove some.")
    if not kept:
        del fields[name]


def parse_year(fields: dict[str, Any]) -> None:
    """Turn the text of `year`, which may be a whole date in any spelling, into a number."""
    text = fields.pop("year", "0")
    if found := _YEAR.search(text):
        fields["year"] = int(found[0])
    elif text.strip("0.,"):  # 0 is SyRF's way to say unknown
        keep_as_extra(fields, "year", text)


def from_tags(
    values: dict[str, list[str]], tags_by_field: Tags, line: int, report: Report
) -> StudyRecord:
    """Each field from the first of its tags that has text. The other tags are reported."""
    fields: dict[str, Any] = {}
    for name, tags in tags_by_field.items():
        for tag in tags:
            if tag in values and (texts := list(filter(None, values.pop(tag)))):
                if name in LIST_FIELDS:
                    set_list(fields, name, texts, line)
                elif name in ("url", "doi", "pdf_relative_path"):
                    fields[name], values[tag] = texts[0], texts[1:]
                else:
                    fields[name] = " ".join(texts)
                break
    if not fields:
        raise fault(line, "the record has no field of a reference. Remove it, or export again.")
    for tag, texts in values.items():
        if any(texts):
            report.leave_out(f"tag {tag[-80:]}")
    parse_year(fields)
    return StudyRecord(line, fields, ())
