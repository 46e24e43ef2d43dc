"""A Python value as text that is the same in every process and under every Python version."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import operator
import os
import re
import uuid
from collections import defaultdict, deque
from collections.abc import ItemsView, Mapping, Set, ValuesView
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Protocol

_PRINTABLE = (
    *(str, bytes, bytearray, int, float, complex, type(None), range, slice, uuid.UUID),
    *(decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
_MAX_DEPTH = 100


class Code(Protocol):
    """Knows whose code is whose, and follows the author's."""

    def is_authors(self, module: object) -> bool: ...

    def follow(self, code: FunctionType | type | ModuleType) -> str:
        """Takes in all that the author's `code` reaches, and returns what identifies it."""

    def notice(self, value: object) -> None:
        """Told of each string, and of each object of a library."""


class Description:
    """`is_complete` is false if the value holds a library's object, whose state is not read.

    Values are told apart by `type()`, because `isinstance` would wake a lazy proxy.
    """

    def __init__(self, value: object, code: Code) -> None:
        self._code = code
        self._seen: dict[int, tuple[int, object]] = {}
        self._depth = 0
        self.is_complete = True
        self.text = self._describe(value)

    def _describe(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            self._code.notice(value)
        if kind in _PRINTABLE:
            return ascii(value)
        if id(value) in self._seen:
            return f"#{self._seen[id(value)][0]}"
        if self._depth > _MAX_DEPTH:
            return self._unread(value)
        # Whether equal constants are one object is the compiler's choice.
        if kind not in (tuple, frozenset):
            self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        text = self._content(value)
        if self._code.is_authors(kind.__module__) and not issubclass(kind, type):
            text += self._code.follow(kind) + self._all(_state(value))
        self._depth -= 1
        return text

    def _all(self, *values: object) -> str:
        return f"({','.join(map(self._describe, values))})"

    def _content(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, enum.Enum):
            return self._all(kind.__name__, value.name, value.value)
        if issubclass(kind, Mapping) and value is not os.environ:
            default = value.default_factory if issubclass(kind, defaultdict) else None
            return "map" + self._all(default, *value.items())
        if issubclass(kind, tuple | list | deque | ValuesView | ItemsView):
            return "list" + self._all(*value)
        if issubclass(kind, Set):
            return f"set({','.join(sorted(map(self._member, value)))})"
        if issubclass(kind, FunctionType | type | ModuleType):
            return self._describe_code(value)
        if (parts := _parts(value)) is not None:
            return kind.__name__ + self._all(*parts)
        is_printable = issubclass(kind, _PRINTABLE) or kind.__module__.startswith("bson.")
        if is_printable and " at 0x" not in ascii(value):
            return ascii(value)
        return "" if self._code.is_authors(kind.__module__) else self._unread(value)

    def _member(self, value: object) -> str:
        """A set's order differs between processes, so no member may refer to an earlier one."""
        count = len(self._seen)
        text = self._describe(value)
        while len(self._seen) > count:
            self._seen.popitem()
        return text

    def _describe_code(self, code: Any) -> str:
        if isinstance(code, FunctionType):
            return self._describe_function(code)
        if self._code.is_authors(code.__module__ if isinstance(code, type) else code.__name__):
            return self._code.follow(code)
        self._code.notice(code)
        return str(code.__name__)

    def _describe_function(self, function: FunctionType) -> str:
        # `functools.wraps` copies `__module__`, so only the globals tell whose a wrapper is.
        if self._code.is_authors(function.__globals__.get("__name__")):
            defaults = function.__defaults__, function.__kwdefaults__
            written = {key: it for key, it in vars(function).items() if not key.startswith("__")}
            return self._code.follow(function) + self._all(defaults, _closure(function), written)
        self._code.notice(function)
        self.is_complete &= not function.__closure__
        inner = [vars(function).get(name) for name in ("__wrapped__", "registry")]
        return function.__name__ + self._all(*inner)

    def _unread(self, value: object) -> str:
        self._code.notice(value)
        self.is_complete = False
        return type(value).__name__


def _parts(value: Any) -> tuple[object, ...] | None:
    """What one of the standard library's holders holds."""
    kind = type(value)
    if kind is re.Pattern:
        return value.pattern, int(value.flags)
    if kind is SimpleNamespace:
        return (vars(value),)
    if kind in _GETTERS:
        return tuple(value.__reduce__())
    if issubclass(kind, functools.partial | functools.partialmethod):
        return value.func, value.args, value.keywords
    if kind is MethodType:
        return value.__func__, value.__self__
    if kind in (BuiltinMethodType, MethodWrapperType):
        owner = value.__self__
        return value.__name__, None if type(owner) is ModuleType else owner
    if issubclass(kind, property):
        return (value.fget,)
    if issubclass(kind, functools.cached_property):
        return (value.func,)
    if kind is functools.singledispatchmethod:
        return (value.dispatcher,)
    if kind in (staticmethod, classmethod) or "__wrapped__" in _attributes(value):
        return (value.__wrapped__,)
    if dataclasses.is_dataclass(kind) and not kind.__module__.startswith("truetally.core"):
        return tuple(getattr(value, field.name, None) for field in dataclasses.fields(kind))
    return None


def _closure(function: FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            values[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return dict(sorted(values.items()))


def _attributes(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _state(instance: object) -> dict[str, object]:
    """Its attributes and slots, without those that only remember a calculation."""
    if issubclass(type(instance), enum.Enum):
        return {}
    state = stored_attributes(instance)
    for owner in type(instance).__mro__:
        for name, member in vars(owner).items():
            if type(member) is MemberDescriptorType and not name.startswith("__"):
                state[name] = getattr(instance, name, None)
    return dict(sorted(state.items()))


def stored_attributes(instance: object) -> dict[str, Any]:
    """Its `__dict__`, without the results of cached properties, whichever library's they are."""
    members = {name: it for owner in type(instance).__mro__ for name, it in vars(owner).items()}
    return {
        name: value
        for name, value in _attributes(instance).items()
        if not name.startswith("__") and type(members.get(name)).__name__ != "cached_property"
    }
