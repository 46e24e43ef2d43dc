"""Partitions are hidden by their spelling, so "7" stands for the number 7 as well."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from bson import Binary, Decimal128, Int64, ObjectId
from bson.binary import OLD_UUID_SUBTYPE
from bson.errors import InvalidId

from truetally.core.footprint import plain_number
from truetally.core.keys import encode_partition, spell


def _binary(text: str) -> bytes:
    subtype, digits = text.removeprefix("binary").split("-")
    return Binary(bytes.fromhex(digits), int(subtype))


def _int64(text: str) -> Int64:
    if not -(2**63) <= int(text) < 2**63:
        raise ValueError(text)
    return Int64(text)


_READINGS: tuple[Callable[[str], Any], ...] = (
    *(str, ObjectId, _int64, float, Decimal128, _binary, datetime.fromisoformat),
    lambda text: Binary.from_uuid(UUID(text)),
    lambda text: Binary(UUID(text).bytes, OLD_UUID_SUBTYPE),
    lambda text: text == "True",
)


def spelled_alike(partitions: Iterable[Any]) -> list[Any]:
    """Every stored value that is hidden along with these, for `$in` or `$nin`."""
    values: dict[str, Any] = {}
    for partition in partitions:
        values[repr(partition)] = partition
        text, key = spell(plain_number(partition)), encode_partition(partition)
        for read in _READINGS:
            with suppress(ValueError, ArithmeticError, InvalidId):
                if encode_partition(value := read(text)) == key:
                    values[repr(value)] = value
    return list(values.values())
