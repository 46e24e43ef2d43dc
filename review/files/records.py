"""What the file readers yield."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

Decision = Literal["include", "exclude"]
OnProgress = Callable[[int], None]  # called with the number of bytes read so far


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
