"""Bucket, row and partition keys as text that is safe as a MongoDB field name."""

import hashlib
import json
import math
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import orjson
from bson import Binary, Decimal128, ObjectId
from bson.binary import UUID_SUBTYPE

from truetally.core.numbers import Real, plain_number

Key = tuple[Any, ...]
Buckets = dict[str, int]

_MAX_ROW_PART = 200


def spell(value: object) -> str:
    """The one text form of an id."""
    if isinstance(value, Binary) and value.subtype == UUID_SUBTYPE and len(value) == 16:
        return str(value.as_uuid())
    if isinstance(value, bytes):
        return f"binary{getattr(value, 'subtype', 0)}-{value.hex()}"
    return str(value)


class _Bucket(tuple[Any, ...]):
    """A key that keeps true from 1 and false from 0, as MongoDB does and Python does not."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: Any) -> bool:
        if tuple.__eq__(self, other) is not True:
            return False
        return all((type(a) is bool) == (type(b) is bool) for a, b in zip(self, other, strict=True))

    def __ne__(self, other: object) -> bool:
        return not self == other


def encode_key(key: Key) -> str:
    try:
        encoded = orjson.dumps(key)
    except orjson.JSONEncodeError:
        encoded = None
    # orjson writes NaN and the infinities as null.
    if encoded is None or b"null" in encoded:
        encoded = orjson.dumps([_encode_part(part) for part in key])
    # The bracket keeps "$" from the start, JSON escapes NUL, and a dot would split the path.
    return encoded.decode().replace("%", "%25").replace(".", "%2E")


def _encode_part(part: object) -> object:
    """A number that JSON cannot hold exactly becomes {"number": text}."""
    part = plain_number(part)
    if isinstance(part, ObjectId | bytes):
        return spell(part)
    if isinstance(part, float) and math.isfinite(part):
        return float(part)
    if isinstance(part, float | Decimal) or (type(part) is int and not -(2**63) <= part < 2**64):
        return {"number": str(part)}
    return part


def _decode_part(part: Any) -> Any:
    if type(part) is dict and "number" in part:
        try:
            return plain_number(Decimal(part["number"]))
        except ArithmeticError, TypeError:
            raise ValueError(f"{part} is not a number") from None
    return Real(part) if type(part) is float else part


@lru_cache(maxsize=1 << 14)
def _decode_short_key(text: str) -> Key:
    parts = tuple(map(_decode_part, orjson.loads(text.replace("%2E", ".").replace("%25", "%"))))
    return _Bucket(parts) if 0 in parts or 1 in parts else parts


def decode_key(text: str) -> Key:
    is_short = len(text) <= _MAX_ROW_PART
    return _decode_short_key(text) if is_short else _decode_short_key.__wrapped__(text)


def encode_row(key: Key) -> str:
    """Rows are addressed by scope arguments, which are text, so 7 and "7" are one row."""
    for part in key:
        if type(part) is not str or len(part) > _MAX_ROW_PART:
            return encode_key(tuple(map(_row_part, key)))
    return _encode_short_row(key)


_encode_short_row = lru_cache(maxsize=1 << 14)(encode_key)


def _row_part(value: object) -> str:
    # A document may hold megabytes here, and rows are only ever looked up.
    text = spell(plain_number(value) if isinstance(value, Decimal | Decimal128) else value)
    return text if len(text) <= _MAX_ROW_PART else text[:_MAX_ROW_PART] + digest(text.encode())


def encode_partition(value: object) -> str:
    if type(value) is str:
        return encode_row((value,))
    if value is None or isinstance(value, list | Mapping):
        return "[]"
    return encode_row((plain_number(value),))


def add_buckets(target: Buckets, delta: Mapping[str, int], sign: int = 1) -> None:
    for bucket, amount in delta.items():
        if total := target.get(bucket, 0) + sign * amount:
            target[bucket] = total
        else:
            target.pop(bucket, None)


def json_scalar(value: object) -> float | str:
    """Stands in for what JSON lacks. Decimals become text, so that they stay exact."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(Decimal(value))
    return spell(value)


def to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=json_scalar, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        # orjson stops at 64 bits, and sums are exact at any size.
        return json.dumps(value, default=spell, separators=(",", ":")).encode()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
