"""JSON Lines of study documents, in MongoDB's Extended JSON."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated, Any

import bson
import orjson
from bson import DatetimeConversion, DatetimeMS, json_util
from bson.errors import BSONError
from pydantic import BaseModel, Field, ValidationError, model_validator

from truetally.review.fields import Integer
from truetally.review.files.faults import MAX_NESTING, fault, quoted
from truetally.review.files.fields import plain
from truetally.review.files.records import Decision, StudyRecord
from truetally.review.files.source import Source

_MAX_BSON_BYTES = 15_000_000  # MongoDB's limit, less room for what an import adds
_EXTENDED_JSON = json_util.JSONOptions(
    tz_aware=True, tzinfo=UTC, datetime_conversion=DatetimeConversion.DATETIME_AUTO
)
_Id = Annotated[str, Field(min_length=1)]


class _Counted(BaseModel, strict=True, extra="allow", arbitrary_types_allowed=True):
    @model_validator(mode="after")
    def _refuse_misspelling(self) -> _Counted:
        """`Screenings` or `Completed` would be kept as other data, and never counted."""
        if self.model_extra:
            names = {name.replace("_", ""): name for name in type(self).model_fields}
            for key in self.model_extra:
                if name := names.get(plain(key)):
                    raise ValueError(f"{quoted(key)} would not be counted. Spell it {name!r}")
        return self


class _Screening(_Counted):
    member_id: _Id
    stage_id: _Id | None = None
    decision: Decision


class _Work(_Counted):
    member_id: _Id
    stage_id: _Id


class _Session(_Work):
    completed: bool | None = None
    reconciliation: bool | None = None


class _Reservation(_Work):
    expires_at: datetime | DatetimeMS | None = None


class _Answer(_Work):
    question_id: _Id
    version: Annotated[Integer, Field(ge=1, lt=2**63)] | None = None
    suppressed: bool | None = None


class _Study(_Counted):
    screenings: list[_Screening] | None = None
    sessions: list[_Session] | None = None
    reservations: list[_Reservation] | None = None
    answers: list[_Answer] | None = None


_SIGNS_OF_A_STUDY = frozenset(("title", "doi", "abstract", "search_id", *_Study.model_fields))


def read(source: Source) -> Iterator[StudyRecord]:
    for line, study in documents(source):
        _check_study(study, line)
        for name in ("project_id", "search_id"):
            if study.pop(name, None) is not None:
                source.report.leave_out(f"field {name}")
        for vote in study.get("screenings") or ():
            source.report.count_vote(vote["member_id"])
        yield StudyRecord(line, study, ())


def _check_study(study: dict[str, Any], line: int) -> None:
    try:
        _Study.model_validate(study)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("missing", "value_error"):
            problem = f"{quoted(first['input'])} is not allowed. {problem}"
        raise fault(line, f"{problem}.", ".".join(map(str, first["loc"][:3])) or None) from None
    if _SIGNS_OF_A_STUDY.isdisjoint(study) and study.keys() != {"_id"}:
        problem = f"a document with the fields {quoted(list(study))} is not a study."
        raise fault(line, f"{problem} Give it a 'title'.")


def documents(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, and not yet checked as a study."""
    source.report.form = "JSON Lines"
    for line, text in enumerate(source.lines(), 1):
        if text.strip():
            yield line, _parse(text, line)


def _parse(text: str, line: int) -> dict[str, Any]:
    advice = "Write one whole study on each line, as mongoexport does without --jsonArray."
    try:
        study = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        column = min(error.pos, len(text.rstrip())) + 1
        raise fault(line, f"this is not JSON ({error.msg}). {advice}", column) from None
    # Most lines need neither converting nor measuring, and walking them is the main cost.
    if '"$' in text or "\\u0024" in text or text.count("{") + text.count("[") > MAX_NESTING:
        study = _convert(study, line, "", 1)
    if not isinstance(study, dict):
        raise fault(line, f"{quoted(study)} is not a study document. {advice}")
    try:
        size = len(bson.encode(study))
    except (BSONError, OverflowError) as error:
        raise fault(line, f"MongoDB cannot store this study: {error}. Correct it.") from None
    if size > _MAX_BSON_BYTES:
        raise fault(line, f"the study is over the limit of {_MAX_BSON_BYTES:,} bytes. Shorten it.")
    return study


def _convert(value: Any, line: int, name: str, depth: int) -> Any:
    """`value`, with each Extended JSON wrapper replaced by what it stands for."""
    if not isinstance(value, dict | list):
        return value
    if depth > MAX_NESTING:
        raise fault(line, f"the record nests deeper than the limit of {MAX_NESTING}. Flatten it.")
    if isinstance(value, list):
        return [_convert(item, line, name, depth + 1) for item in value]
    value = {key: _convert(item, line, key, depth + 1) for key, item in value.items()}
    return _unwrap(value, line, name) if any(key[:1] == "$" for key in value) else value


def _unwrap(wrapper: Any, line: int, name: str) -> Any:
    try:
        value = json_util.object_hook(wrapper, _EXTENDED_JSON)
    except ArithmeticError, AttributeError, BSONError, LookupError, TypeError, ValueError:
        value = wrapper
    if isinstance(value, dict):
        problem = (
            f"{quoted(wrapper)} is not Extended JSON. Write an id as "
            '{"$oid": "24 hex digits"} and a date as {"$date": "2030-01-31T12:00:00Z"}, '
            "and start no other name with $."
        )
        raise fault(line, problem, name or None)
    return value
