"""Bucket, row and partition keys as text that is safe as a MongoDB field name."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import orjson
from bson import Binary, ObjectId
from bson.binary import UUID_SUBTYPE

from truetally.core.footprint import plain_number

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


def _spell_id(value: object) -> str:
    if isinstance(value, ObjectId | bytes):
        return spell(value)
    raise TypeError(f"a {type(value).__name__} cannot be part of a key")


def encode_key(key: Key) -> str:
    # The bracket keeps "$" from the start, JSON escapes NUL, and a dot would split the path.
    return orjson.dumps(key, _spell_id).decode().replace("%", "%25").replace(".", "%2E")


@lru_cache(maxsize=1 << 14)
def _decode_short_key(text: str) -> Key:
    return tuple(orjson.loads(text.replace("%2E", ".").replace("%25", "%")))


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
    text = spell(value)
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


def to_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=spell, option=orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError:
        # orjson stops at 64 bits, and sums are exact at any size.
        return json.dumps(value, default=spell, separators=(",", ":")).encode()


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
