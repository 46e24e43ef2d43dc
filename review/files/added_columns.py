"""Columns that a user added to a table: a screener's votes, or something else.

SyRF's files head a vote column with nothing but the screener's name. So a column counts as votes
when its heading says so, or when it could be a name and the column holds only votes. Whatever
could be taken both ways is refused.
"""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from truetally.core.errors import UnreadableFile
from truetally.review.files import headings
from truetally.review.files.faults import fault, quoted
from truetally.review.files.fields import keep_as_extra, plain
from truetally.review.files.records import Vote
from truetally.review.files.table import Table
from truetally.review.files.votes import NO_VOTE, decision_in, parse_decision

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SCREENER_PREFIX = re.compile(r"screener\s*(:\s*|_(?=\D))", re.IGNORECASE)
_STAGE_SUFFIX = re.compile(r"[ _](title_?abstract|full_?text)$", re.IGNORECASE)
_NOTE_PREFIX = re.compile(r"note\s*:\s*", re.IGNORECASE)
_ROLE_WORDS = re.compile("screener|reviewer|rater|vote")
_BIBLIOGRAPHIC = re.compile(
    "volume|issue|number|edition|pages?|page(start|end|count)|(start|end|num)pages?|month|day|"
    "series(number)?|numberofvolumes|citedby|timescited|citations|id|key|index|row|no|unnamed0|"
    "rec(ord)?(id|number)|pmid|pmcid|pubmedid|issn|isbn|language|publisher|version"
)
# Words that describe a study or a verdict, and so make a heading unlikely to be a name.
_NOT_A_NAME = re.compile(
    "is|has|have|can|was|in|of|flag(ged)?|dup(licate)?[sd]?|open|access|oa|pdf|full|text|english|"
    "peer|retracted|retrieved|available|eligible|relevant|checked|done|random(i[sz]ed)?|rct|"
    "blind(ed|ing)|human|animal|reviewed|screened|published|preprint|priority|score|rank|rating|"
    "count|total|size|number|id|group|batch|round|stage|type|source|database|date|time|name|"
    "notes?|comments?|remarks?|reasons?|tags?|labels?|status|final|consensus|conflict|agreement|"
    "result|decision|verdict|outcome|(in|ex)clu(ded?|sion)|unnamed|column"
)
_NEAR_VOTES = re.compile(
    r"y(es)?|no?|true|false|maybe|unsure|unclear|in|out|inc|excl?|[iexlo?✓✔✗]|\W*[01]([.,]0*)?\W*"
)


class AddedColumn:
    def __init__(self, position: int, heading: str, *, votes_only: bool) -> None:
        self.position = position
        self.heading = heading
        self.screener = _STAGE_SUFFIX.sub("", _without(_SCREENER_PREFIX, heading))
        self._usual_votes = {
            "1": Vote(None, self.screener, "include"),
            "0": Vote(None, self.screener, "exclude"),
        }
        words = [word.lower() for word in _WORD.findall(self.screener)]
        named_screener = bool(_SCREENER_PREFIX.match(heading))
        self._could_be_a_name = named_screener or not any(map(_NOT_A_NAME.fullmatch, words))
        self._is_note = bool(
            _NOTE_PREFIX.match(heading)
            or _BIBLIOGRAPHIC.fullmatch(plain(heading))
            or plain(heading) in headings.KNOWN
        )
        self._holds_votes = named_screener or (
            self._could_be_a_name
            and not self._is_note
            and (votes_only or any(map(_ROLE_WORDS.fullmatch, words)))
        )
        self._votes_only = votes_only
        self._first_text: tuple[int, str] | None = None

    def read(self, line: int, cell: str, fields: dict[str, Any]) -> Vote | None:
        """The vote in a cell that is not blank. Any other value goes into `fields`."""
        if self._holds_votes and cell in self._usual_votes:
            return self._usual_votes[cell]
        text = cell.lower()
        if not plain(self.heading):
            problem = f"{quoted(cell)} is in a column with no heading. Head it, or remove it."
            raise fault(line, problem, self.position + 1)
        if text in NO_VOTE:
            return None
        if self._holds_votes:
            return Vote(None, self.screener, parse_decision(cell, line, self.heading))
        if not self._is_note and len(text) <= 24 and _resembles_a_vote(text):
            if self._could_be_a_name and not self._first_text and (decision := decision_in(text)):
                self._holds_votes = True
                return Vote(None, self.screener, decision)
            if self._could_be_a_name or not self._first_text:
                raise self._ambiguous(*(self._first_text or (line, cell)))
        if self._votes_only:
            raise self._ambiguous(line, cell)
        self._first_text = self._first_text or (line, cell)
        keep_as_extra(fields, _without(_NOTE_PREFIX, self.heading), cell)
        return None

    def _ambiguous(self, line: int, cell: str) -> UnreadableFile:
        if self._could_be_a_name and not self._is_note:
            problem = (
                f"{quoted(cell)} is not a vote, in a column that seems to hold votes. "
                "Write 1 or Included, 0 or Excluded, or nothing."
            )
        else:
            problem = (
                f"{quoted(cell)} could be a vote, but the heading is not plainly a screener's. "
                "If these are one person's votes, head the column 'Screener: NAME'."
            )
        otherwise = (
            "remove it" if self._votes_only else f"head it {quoted('Note: ' + self.heading)}"
        )
        return fault(line, f"{problem} If the column is something else, {otherwise}.", self.heading)


def added_columns(
    table: Table, taken: set[int | None], *, votes_only: bool = False
) -> list[AddedColumn]:
    columns = [
        AddedColumn(position, heading, votes_only=votes_only)
        for position, heading in enumerate(table.headings)
        # R and pandas put row numbers first, under no heading.
        if position not in taken and (position or heading)
    ]
    seen: dict[str, AddedColumn] = {}
    for column in columns:
        other = seen.setdefault(plain(column.screener), column)
        if other is not column and plain(column.screener):
            problem = (
                f"this and {quoted(other.heading)} name the same screener, who has one vote "
                "per study. Keep one of the two."
            )
            raise fault(table.header_line, problem, column.heading)
    return columns


def _without(prefix: re.Pattern[str], heading: str) -> str:
    found = prefix.match(heading)
    return (heading[found.end() :] if found else "") or heading


@lru_cache(maxsize=4096)
def _resembles_a_vote(text: str) -> bool:
    if decision_in(text) or _NEAR_VOTES.fullmatch(text):
        return True
    could_be_misspelt = "u" in text or "cl" in text  # spares most text the slow comparison
    return could_be_misspelt and bool(get_close_matches(text, ("included", "excluded"), 1, 0.75))
