"""What a view returns, made ready for JSON without losing or merging anything."""

import dataclasses
import datetime
import enum
from collections.abc import Mapping
from typing import Any

import orjson

from truetally.core.keys import json_scalar, to_json
from truetally.core.numbers import Real

_NATIVE = (str, int, float, type(None), datetime.date, datetime.time, enum.Enum)


class UnfitValues(Exception):
    """Its text completes "The view returned"."""


def json_ready(values: object) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise UnfitValues(
            f"a {type(values).__name__}. Return a dict, such as {{'rows': [...]}} for a list"
        )
    ready = dict(values)
    try:
        orjson.dumps(ready)
    except orjson.JSONEncodeError:
        ready = _object(ready)
    return ready


def _object(values: Mapping[Any, Any]) -> dict[str, Any]:
    ready = {}
    for key, value in values.items():
        name = _name(key)
        if name in ready:
            raise UnfitValues("two keys that JSON spells alike. Return a list of rows in a dict")
        ready[name] = _value(value)
    return ready


def _name(key: object) -> str:
    if isinstance(key, tuple):
        raise UnfitValues("a tuple as a key. Unpack it, as in `for (state,), n in row.items()`")
    plain = _value(key)
    return plain if type(plain) is str else to_json(plain).decode().strip('"')


def _value(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _object(value)
    if hasattr(value, "_asdict"):
        return _object(value._asdict())
    if isinstance(value, list | tuple):
        return [_value(it) for it in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _object(dataclasses.asdict(value))
    if isinstance(value, _NATIVE) and not isinstance(value, Real):
        return value
    has_text_form = any("__str__" in vars(owner) for owner in type(value).__mro__[:-1])
    if isinstance(value, Real) or has_text_form:
        return json_scalar(value)
    raise UnfitValues(f"a {type(value).__name__}, which JSON cannot hold. Use a list or a dict")
