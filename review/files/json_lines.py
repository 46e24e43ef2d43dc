"""JSON Lines of study documents, in MongoDB's Extended JSON."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, NamedTuple

import bson
import orjson
from bson import json_util
from bson.errors import BSONError

from truetally.review.files.faults import MAX_NESTING, fault, quoted, too_deep
from truetally.review.files.fields import plain
from truetally.review.files.records import StudyRecord
from truetally.review.files.scratch import Scratch
from truetally.review.files.source import Source

_MAX_BSON_BYTES = 15_000_000  # MongoDB's limit, less room for what an import adds
_CONTAINERS = (dict, list)
_EXTENDED_JSON = json_util.JSONOptions(tz_aware=True, tzinfo=UTC)


class _Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    wanted: str
    required: bool = False


_ID = _Rule(lambda value: isinstance(value, str) and value != "", "an id as text", required=True)
_FLAG = _Rule(lambda value: isinstance(value, bool), "true or false")
_DECISION = _Rule(lambda value: value in ("include", "exclude"), '"include" or "exclude"', True)
_VERSION = _Rule(
    lambda value: isinstance(value, int) and not isinstance(value, bool) and value >= 1,
    "a whole number from 1",
)
_DATE = _Rule(lambda value: isinstance(value, datetime), '{"$date": "2030-01-31T12:00:00Z"}')
_WHO = {"member_id": _ID, "stage_id": _ID}
_ARRAYS = {
    "screenings": {**_WHO, "stage_id": _ID._replace(required=False), "decision": _DECISION},
    "sessions": {**_WHO, "completed": _FLAG, "reconciliation": _FLAG},
    "reservations": {**_WHO, "expires_at": _DATE},
    "answers": {**_WHO, "question_id": _ID, "version": _VERSION, "suppressed": _FLAG},
}
_SIGNS_OF_A_STUDY = frozenset(("title", "doi", "abstract", "search_id", *_ARRAYS))


def read(source: Source) -> Iterator[StudyRecord]:
    with closing(Scratch()) as scratch:
        spelling = _Spelling()
        for line, study in documents(source):
            _check_study(study, line, spelling)
            study.pop("project_id", None)
            study.pop("search_id", None)
            if "_id" in study:
                scratch.refuse_repeat(_id_key(study["_id"], line), line, "_id", study["_id"])
            yield StudyRecord(line, study, ())


def documents(source: Source) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line, and not yet checked as a study."""
    for line, text in enumerate(source.lines(), 1):
        if not text.isspace():
            yield line, _parse(text.lstrip("\ufeff"), line)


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
    if not isinstance(value, _CONTAINERS):
        return value
    if depth > MAX_NESTING:
        raise too_deep(line)
    if isinstance(value, list):
        return [_convert(item, line, name, depth + 1) for item in value]
    wrapper = False
    for key, item in value.items():
        wrapper = wrapper or key[:1] == "$"
        if isinstance(item, _CONTAINERS):
            value[key] = _convert(item, line, name if wrapper else key, depth + 1)
    return _unwrap(value, line, name) if wrapper else value


def _unwrap(wrapper: Any, line: int, name: str) -> Any:
    try:
        value = json_util.object_hook(wrapper, _EXTENDED_JSON)
    except (ArithmeticError, AttributeError, BSONError, LookupError, TypeError, ValueError):
        value = wrapper
    if isinstance(value, dict):
        problem = (
            f"{quoted(wrapper)} is not Extended JSON. Write an id as "
            '{"$oid": "24 hex digits"} and a date as {"$date": "2030-01-31T12:00:00Z"}, '
            "and start no other name with $."
        )
        raise fault(line, problem, name or None)
    return value


def _id_key(value: Any, line: int) -> str | bytes:
    if isinstance(value, str):
        return value
    if value is None or isinstance(value, list | bson.Regex):
        raise fault(line, f"{quoted(value)} cannot be an id. Change it or leave it out.", "_id")
    return bson.encode({"": value})


class _Spelling:
    """Refuses `Screenings` or `memberId`, which would be kept as other data and never counted."""

    def __init__(self) -> None:
        self._passed: dict[str, set[str]] = {}

    def check(
        self, document: Mapping[str, Any], names: Mapping[str, Any], line: int, at: str
    ) -> None:
        passed = self._passed.setdefault(at, set())
        if passed.issuperset(document):
            return
        right = {plain(name): name for name in names}
        for key in document:
            if (name := right.get(plain(key), key)) != key:
                raise fault(
                    line, f"{quoted(key)} would not be counted. Spell it {name!r}.", at or key
                )
        if len(passed) < 1000:
            passed.update(key for key in document if len(key) < 100)


def _check_study(study: dict[str, Any], line: int, spelling: _Spelling) -> None:
    spelling.check(study, _ARRAYS, line, "")
    if _SIGNS_OF_A_STUDY.isdisjoint(study) and study.keys() != {"_id"}:
        problem = f"a document with the fields {quoted(list(study))} is not a study."
        raise fault(line, f"{problem} Give it a 'title'.")
    for array, rules in _ARRAYS.items():
        entries = study.get(array)
        if entries is None:
            continue
        if not isinstance(entries, list):
            raise fault(line, f"{quoted(entries)} is not an array. Write [{{…}}, …].", array)
        for index, entry in enumerate(entries):
            if not isinstance(entry, dict):
                problem = f"{quoted(entry)} is not an object. Give {', '.join(rules)}."
                raise fault(line, problem, f"{array}[{index}]")
            spelling.check(entry, rules, line, array)
            for name, rule in rules.items():
                value = entry.get(name)
                if rule.required if value is None else not rule.accepts(value):
                    found = "it is missing" if value is None else f"{quoted(value)} is not allowed"
                    raise fault(line, f"{found}. Write {rule.wanted}.", f"{array}[{index}].{name}")
