"""The columns of a table that are not fields: a screener's votes, or extra data.

Values never make a column a screener's, since a flag of 1 and 0 looks just like votes. They only
decide whether the user has to say which it is.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from truetally.review.files.faults import fault, quoted
from truetally.review.files.fields import keep_as_extra, plain
from truetally.review.files.records import Vote
from truetally.review.files.table import Table
from truetally.review.files.votes import NO_VOTE, decision_in, parse_decision

_PREFIX = re.compile(r"(screener|reviewer)\s*:\s*(?=.)|screener_(?=\D)", re.IGNORECASE)
_NUMBERED = re.compile(r"(screener|reviewer)[\s_#-]*\d+", re.IGNORECASE)
_STAGE_SUFFIX = re.compile(r"[ _](title_?abstract|full_?text)$", re.IGNORECASE)
_NOTE_PREFIX = re.compile(r"^note\s*:\s*(?=.)", re.IGNORECASE)
_OTHERWISE = " For a column of other data, pass --not-screener."


class OtherColumns:
    """`screeners` says how many of them the table's form allows to be screeners'."""

    def __init__(
        self, table: Table, taken: set[int], screeners: Literal["none", "some", "all"]
    ) -> None:
        self._table = table
        self._screeners: dict[int, str] = {}
        self._extra: dict[int, str] = {}
        self._doubtful: dict[int, Counter[bool]] = {}  # filled cells, by whether they are votes
        choices = table.choices
        others = {at: it for at, it in enumerate(table.headings) if at not in taken}
        if not table.headings[0]:  # R and pandas put row numbers first, under no heading
            table.report.leave_out("column 1, which has no heading")
            del others[0]
        if choices.screeners and screeners == "none":
            problem = "the file has a decisions column, and so no other votes. Drop --screener."
            raise fault(table.header_line, problem)
        chosen, refused = map(_keys, (choices.screeners, choices.not_screeners))
        if wrong := (chosen | refused) - _keys(others.values()) or chosen & refused:
            problem = f"{quoted(min(wrong))} must be one of the columns that are not fields"
            raise fault(table.header_line, f"{problem}, and in one option. Correct the option.")
        members = _keys(choices.members)
        for position, heading in others.items():
            prefix, key = _PREFIX.match(heading), name_key(heading)
            name = _STAGE_SUFFIX.sub("", heading[prefix.end() :] if prefix else heading)
            is_named = (
                prefix or _NUMBERED.fullmatch(name) or key in chosen or name_key(name) in members
            )
            may_vote = screeners != "none" and heading and key not in refused
            if may_vote and (is_named or screeners == "all"):
                self._add_screener(position, name)
            elif heading and screeners == "all":
                table.report.leave_out(f"column {heading}")
            else:
                self._extra[position] = _NOTE_PREFIX.sub("", heading)
                is_explained = _NOTE_PREFIX.match(heading) or table.numbers.fullmatch(plain(name))
                if may_vote and not chosen and not is_explained:
                    self._doubtful[position] = Counter()
                if heading:
                    table.report.columns.setdefault(heading, "extra")

    def _add_screener(self, position: int, name: str) -> None:
        table = self._table
        if name_key(name) in _keys(self._screeners.values()):
            problem = f"{quoted(name)} has an earlier column, and one vote per study. Keep one."
            raise fault(table.header_line, problem, table.headings[position])
        self._screeners[position] = name
        table.report.columns[table.headings[position]] = "votes"

    def read(self, line: int, cells: list[str], fields: dict[str, Any]) -> list[Vote]:
        """The row's votes. Its other values go into `fields`."""
        for position, name in self._extra.items():
            if cell := cells[position]:
                if not name:
                    problem = f"{quoted(cell)} is in a column with no heading. Give it one."
                    raise fault(line, problem, position + 1)
                keep_as_extra(fields, name, cell)
                if position in self._doubtful and cell.lower() not in NO_VOTE:
                    self._doubtful[position][decision_in(cell) is not None] += 1
        return [
            Vote(None, name, parse_decision(cells[at], line, self._table.headings[at], _OTHERWISE))
            for at, name in self._screeners.items()
            if cells[at].lower() not in NO_VOTE
        ]

    def refuse_doubtful(self) -> None:
        """Call it after the last row. A few misspelt votes must not hide a screener."""
        counts, headings = self._doubtful, self._table.headings
        if found := [headings[at] for at, it in counts.items() if it[True] >= max(it[False], 1)]:
            example = shlex.quote(found[0][:80])
            raise fault(
                self._table.header_line,
                f"screeners' votes, or other data? It is unclear in {', '.join(map(quoted, found))}"
                f". Name each screener's column, as in --screener {example}, or head it "
                f"'Screener: NAME'. If there is none, name the others: --not-screener {example}.",
            )


def name_key(name: str) -> str:
    return " ".join(name.casefold().split())


def _keys(names: Iterable[str]) -> set[str]:
    return set(map(name_key, names))
