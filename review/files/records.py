"""What the file readers take and give."""

from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

Decision = Literal["include", "exclude"]
OnProgress = Callable[[int], None]  # called with the number of bytes read so far

_MAX_OMISSIONS = 200
_LINES_NAMED = 10


class Vote(NamedTuple):
    screener_id: str | None  # the file's own id for the person, where it has one
    screener_name: str
    decision: Decision


class StudyRecord(NamedTuple):
    line: int  # where the study starts in the file
    fields: dict[str, Any]  # of the study document; never project_id or search_id
    votes: tuple[Vote, ...]  # at most one per screener


class BulkUpdate(NamedTuple):
    line: int
    study_id: str
    set_fields: dict[str, Any]
    unset_fields: tuple[str, ...]
    votes: tuple[Vote, ...]


class Choices(NamedTuple):
    """What a file cannot say about itself."""

    screeners: Collection[str] = ()  # headings; given any, no other column is in doubt
    not_screeners: Collection[str] = ()
    members: Collection[str] = ()  # ids and names, which make a column a screener's
    encoding: str | None = None
    sheet: str | None = None


@dataclass
class Omission:
    count: int = 0
    lines: list[int] = field(default_factory=list)  # the first few


@dataclass
class Report:
    """What was read and what was left out."""

    is_complete: bool = False  # whether the file has been read to its end
    form: str = ""
    encoding: str | None = None
    records: int = 0
    votes: dict[str, int] = field(default_factory=dict)  # by screener
    columns: dict[str, str] = field(default_factory=dict)  # a field, "votes" or "extra", by heading
    left_out: dict[str, Omission] = field(default_factory=dict)

    def leave_out(self, what: str, line: int | None = None) -> None:
        if what not in self.left_out:
            what = what if len(self.left_out) < _MAX_OMISSIONS else "other things"
            self.left_out.setdefault(what, Omission())
        omission = self.left_out[what]
        omission.count += 1
        if line and len(omission.lines) < _LINES_NAMED:
            omission.lines.append(line)

    def count_vote(self, screener: str) -> None:
        self.votes[screener] = self.votes.get(screener, 0) + 1

    def if_complete(self) -> dict[str, Any] | None:
        document = asdict(self)
        return document if document.pop("is_complete") else None
