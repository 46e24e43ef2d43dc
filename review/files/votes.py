"""Votes as SyRF's screening exports write them: decisions beside the screeners' names."""

import re
import unicodedata
from collections.abc import Iterable

from truetally.review.files import headings
from truetally.review.files.faults import MAX_VOTES, fault, quoted
from truetally.review.files.records import Decision, Vote
from truetally.review.files.table import Table

_ZEROS = r"(?:[.,]0+)?(?:e\+?0+)?"  # a spreadsheet may write 1.00 or 1E+00
_VOTE = re.compile(rf"(?:(1{_ZEROS}|included?)|0{_ZEROS}|excluded?)\.?", re.IGNORECASE)
NO_VOTE = frozenset(("", "na", "n/a", "#n/a", "nan", "null"))  # as R, pandas and Excel write it


def decision_in(text: str) -> Decision | None:
    found = _VOTE.fullmatch(unicodedata.normalize("NFKC", text[:30]))
    return None if found is None else "include" if found[1] else "exclude"


def parse_decision(text: str, line: int, column: str, advice: str = "") -> Decision:
    if decision := decision_in(text):
        return decision
    problem = f"{quoted(text)} is not a vote. Write 1 or Included, 0 or Excluded, or nothing."
    raise fault(line, problem + advice, column)


def one_each(votes: Iterable[tuple[int, Vote]]) -> tuple[Vote, ...]:
    """One study's votes, given with their lines. A screener's second is refused, not chosen."""
    found: dict[str, tuple[int, Vote]] = {}
    for line, vote in votes:
        screener = vote.screener_id or vote.screener_name.casefold()
        if screener in found:
            raise fault(
                line,
                f"{quoted(vote.screener_name)} already voted on this study on line "
                f"{found[screener][0]}. Keep one vote, or tell two people apart by name.",
            )
        if len(found) == MAX_VOTES:
            raise fault(line, f"more votes on one study than the limit of {MAX_VOTES:,}.")
        found[screener] = line, vote
    return tuple([vote for _, vote in found.values()])


class ExportedVotes:
    """The decision column with its id column, its name column or both."""

    def __init__(self, table: Table, decisions: int) -> None:
        self._headings = table.headings
        self._decisions = decisions
        self._ids = table.find_only(headings.SCREENER_IDS)
        self._names = table.find_only(headings.SCREENER_NAMES)
        self.columns = {it for it in (decisions, self._ids, self._names) if it is not None}
        table.report.columns.update({table.headings[it]: "votes" for it in sorted(self.columns)})
        self.row_per_vote = table.plain_headings[decisions] == headings.ONE_DECISION
        self._separator = "," if headings.SCREENER_OF_2021 in table.plain_headings else ";"
        if self._ids is None and self._names is None:
            raise fault(
                table.header_line,
                "the votes have no InvestigatorId or InvestigatorName column. "
                "Export again at a level of blinding that keeps one of them.",
                table.headings[decisions],
            )

    def read(self, line: int, cells: list[str]) -> list[Vote]:
        decisions = self._split(cells, self._decisions)
        ids, names = self._split(cells, self._ids), self._split(cells, self._names)
        heading = self._headings[self._decisions]
        if self.row_per_vote and not decisions:
            return []
        for column, screeners in (self._ids, ids), (self._names, names):
            if column is not None and screeners and len(screeners) != len(decisions):
                raise fault(
                    line,
                    f"{quoted(cells[column])} lists {len(screeners)} screeners for the "
                    f"{len(decisions)} votes in {quoted(heading)}. Give each vote one screener, "
                    f"with no {quoted(self._separator)} in a name.",
                    self._headings[column],
                )
        votes = []
        for index, text in enumerate(decisions):
            screener_id = ids[index] if ids else ""
            name = (names[index] if names else "") or screener_id
            if not name:
                raise fault(line, f"the vote {quoted(text)} has no screener. Name one.", heading)
            votes.append(Vote(screener_id or None, name, parse_decision(text, line, heading)))
        return votes

    def _split(self, cells: list[str], column: int | None) -> list[str]:
        if column is None or cells[column].lower() in NO_VOTE:
            return []
        if self.row_per_vote:
            return [cells[column]]
        return list(map(str.strip, cells[column].split(self._separator)))
