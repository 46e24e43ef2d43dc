"""BSON values as mongosh's constructors and Extended JSON spell them.

Everything here raises ValueError, with a remedy, for a spelling that it cannot read.
"""

import re
from base64 import b64decode
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import DecimalException
from typing import Any, NamedTuple
from uuid import UUID

from bson import (
    Binary,
    DatetimeMS,
    Decimal128,
    Int64,
    MaxKey,
    MinKey,
    ObjectId,
    Regex,
    Timestamp,
    json_util,
)
from bson.errors import BSONError

from truetally.rollup.pipelines import CODEC, Document

# $regex is left out: it is also a query operator, and may stand beside others.
_WRAPPERS = frozenset(
    {
        *("$oid", "$date", "$numberInt", "$numberLong", "$numberDouble", "$numberDecimal"),
        *("$binary", "$uuid", "$regularExpression", "$timestamp", "$minKey", "$maxKey"),
        *("$code", "$symbol", "$undefined", "$dbPointer"),
    }
)
_JSON_OPTIONS = json_util.RELAXED_JSON_OPTIONS.with_options(
    datetime_conversion=CODEC.datetime_conversion
)
_BAD_VALUE = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_ISO_DATE = re.compile(r"\d{4}-?\d\d-?\d\d([T ]\d.*)?")


class Constructor(NamedTuple):
    build: Callable[..., Any]
    example: str


def construct(name: str, arguments: list[Any]) -> Any:
    build, example = CONSTRUCTORS[name]
    try:
        return build(*arguments)
    except (*_BAD_VALUE, BSONError, DecimalException):
        raise ValueError(f"{name} cannot take this value. Write it as in {example}.") from None


def from_extended_json(document: Document) -> Any:
    """The value that a wrapper such as {"$oid": ...} stands for. Other documents stay."""
    if _WRAPPERS.isdisjoint(document):
        return document
    name = min(_WRAPPERS.intersection(document))
    try:
        if list(document) == ["$date"]:
            return _date(document[name])
        if list(document) == ["$numberInt"]:
            return _integer(document[name], 32)
        if list(document) == ["$numberLong"]:
            return _long(document[name])
        if list(document) == ["$oid"]:
            return _OBJECT_ID.build(document[name])
        return json_util.object_hook(document, _JSON_OPTIONS)
    except (*_BAD_VALUE, BSONError, DecimalException):
        example = '{"$date": "2026-03-01T00:00:00Z"}' if name == "$date" else None
        remedy = f"Write it as in {example}." if example else "Check it against Extended JSON v2."
        raise ValueError(f"this {name} is malformed. {remedy}") from None


def number(text: str) -> int | float:
    """By Extended JSON's rule: a point or an exponent makes a double, as does overflow."""
    digits = text.replace("_", "")
    if digits[:2].lower() == "0x":
        return _long_or_double(int(digits, 16))
    return _long_or_double(int(digits)) if digits.isdigit() and len(digits) < 20 else float(digits)


def negated(value: int | float) -> int | float:
    return -(1 << 63) if value == 1 << 63 else -value


def regex(pattern: str | Regex[str], flags: str = "") -> Regex[str]:
    if isinstance(pattern, Regex):
        return regex(pattern.pattern, flags) if flags else pattern
    if not isinstance(pattern, str) or set(flags) - set("gimsux"):
        raise ValueError("MongoDB's regular expressions take only the flags i, m, s, u and x.")
    return Regex(pattern, flags.replace("g", ""))


def milliseconds(date: datetime | DatetimeMS) -> int:
    return int(date if isinstance(date, DatetimeMS) else DatetimeMS(date))


def _long_or_double(value: int) -> int | float:
    return value if value < 1 << 63 else float(value)


def _date(value: Any) -> datetime | DatetimeMS:
    """A time with no zone is UTC."""
    if isinstance(value, datetime | DatetimeMS):
        return value
    if not isinstance(value, str):
        stamp = DatetimeMS(_integer(int(value) if isinstance(value, float) else value, 64))
        try:
            return stamp.as_datetime(CODEC)
        except OverflowError, BSONError:
            return stamp
    if not _ISO_DATE.fullmatch(value):
        raise ValueError(value)
    date = datetime.fromisoformat(value)
    return date.astimezone(UTC).replace(tzinfo=None) if date.tzinfo else date


def _javascript_date(value: Any) -> datetime | DatetimeMS:
    """JavaScript reads a time with no zone on the clock of whichever machine runs it."""
    has_time = isinstance(value, str) and len(value) != len("2026-03-01")
    if has_time and datetime.fromisoformat(value).tzinfo is None:
        raise ValueError(value)
    return _date(value)


def _integer(value: Any, bits: int) -> int:
    whole = int(value)
    is_whole = isinstance(value, str) or (whole == value and not isinstance(value, bool))
    if not is_whole or not -(1 << bits - 1) <= whole < 1 << bits - 1:
        raise ValueError(value)
    return whole


def _long(value: Any) -> Int64:
    return Int64(_integer(value, 64))


def _timestamp(time: Any, increment: Any = None) -> Timestamp:
    if increment is None:
        return Timestamp(time["t"], time["i"])
    return Timestamp(time, increment)


def _binary(text: str, subtype: int = 0) -> Binary:
    return Binary(b64decode(text, validate=True), subtype)


_OBJECT_ID = Constructor(
    lambda text: ObjectId(bytes.fromhex(text)), 'ObjectId("65a000000000000000000001")'
)
_INT = Constructor(lambda value: _integer(value, 32), "Int32(5)")
_LONG = Constructor(_long, 'Long("5")')
_DECIMAL = Constructor(lambda value: Decimal128(str(value)), 'Decimal128("9.99")')
_REGEX = Constructor(regex, 'RegExp("^a", "i")')

CONSTRUCTORS = {
    "ISODate": Constructor(_date, 'ISODate("2026-03-01T00:00:00Z")'),
    "Date": Constructor(_javascript_date, 'new Date("2026-03-01T00:00:00Z"), with its time zone'),
    **dict.fromkeys(("ObjectId", "ObjectID", "ObjectId.createFromHexString"), _OBJECT_ID),
    **dict.fromkeys(("NumberInt", "Int32"), _INT),
    **dict.fromkeys(("NumberLong", "Long", "Long.fromString", "Long.fromNumber"), _LONG),
    **dict.fromkeys(("NumberDecimal", "Decimal128", "Decimal128.fromString"), _DECIMAL),
    **dict.fromkeys(("RegExp", "BSONRegExp"), _REGEX),
    "Double": Constructor(lambda value: float(value), "Double(5)"),
    "UUID": Constructor(
        lambda text: Binary.from_uuid(UUID(text)), 'UUID("3b241101-e2bb-4255-8caf-4136c566a962")'
    ),
    "BinData": Constructor(lambda subtype, text: _binary(text, subtype), 'BinData(0, "AQI=")'),
    "Binary.createFromBase64": Constructor(_binary, 'Binary.createFromBase64("AQI=", 0)'),
    "Timestamp": Constructor(_timestamp, "Timestamp({t: 1772323200, i: 1})"),
    "MinKey": Constructor(MinKey, "MinKey()"),
    "MaxKey": Constructor(MaxKey, "MaxKey()"),
}
