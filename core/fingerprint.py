"""A digest of a classifier's code, so that an edit rebuilds its family with no version to bump.

It covers the source text of the function, and the constants, functions and classes that it
reaches by name. Source text is the same under every Python version; bytecode is not.
"""

import dataclasses
import datetime
import decimal
import dis
import enum
import fractions
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from truetally.core.keys import digest

_PRINTABLE = (
    *(str, bytes, int, float, type(None), range, enum.Enum, re.Pattern),
    *(decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
)


def fingerprint(function: object, *facts: object) -> str:
    target = getattr(function, "func", function)
    walk = _Walk(str(getattr(target, "__module__", "")).partition(".")[0])
    return digest(walk.describe((function, facts)).encode(errors="backslashreplace"))


class _Walk:
    def __init__(self, package: str) -> None:
        self._package = package
        self._open: set[int] = set()

    def describe(self, value: Any) -> str:
        if isinstance(value, _PRINTABLE):
            return repr(value)
        if id(value) in self._open:
            return "recursion"
        self._open.add(id(value))
        try:
            return self._describe_parts(value)
        finally:
            self._open.remove(id(value))

    def _describe_parts(self, value: Any) -> str:
        if isinstance(value, set | frozenset):
            return repr(sorted(map(self.describe, value)))
        if isinstance(value, tuple | list):
            return f"({','.join(map(self.describe, value))})"
        if isinstance(value, Mapping):
            return self.describe(list(value.items()))
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, value.keywords))
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.describe(value.fget)
        if callable(value) and hasattr(value, "__wrapped__"):
            return self.describe(value.__wrapped__)
        if not self._is_authors(value):
            return str(getattr(value, "__name__", type(value).__name__))
        if isinstance(value, FunctionType):
            return _source(value) + self.describe(list(self._reached(value)))
        if isinstance(value, type):
            members = {name: it for name, it in vars(value).items() if _is_written(name, it)}
            return self.describe((value.__name__, value.__bases__, members))
        if dataclasses.is_dataclass(value):
            state = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            return self.describe((type(value), state))
        return self.describe((type(value), getattr(value, "__dict__", None)))

    def _is_authors(self, value: object) -> bool:
        """Code in the classifier's own package or outside every installed library."""
        if isinstance(value, ModuleType):
            return False
        return self._is_authors_module(str(getattr(value, "__module__", "builtins")))

    def _is_authors_module(self, name: str) -> bool:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or name.startswith("truetally.core"):
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        installed = {"site-packages", "dist-packages"} & set(PurePath(file).parts)
        return package == self._package or not installed

    def _reached(self, function: FunctionType) -> Iterator[object]:
        yield function.__defaults__, function.__kwdefaults__
        steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = sorted({name for code in _codes(function.__code__) for name in code.co_names})
        values = [function.__globals__[name] for name in sorted(names & set(function.__globals__))]
        values += [cell.cell_contents for cell in function.__closure__ or ()]
        for value in values:
            if isinstance(value, ModuleType) and self._is_authors_module(value.__name__):
                yield [vars(value)[name] for name in attributes if name in vars(value)]
            else:
                yield value


def _is_written(name: str, member: object) -> bool:
    """Leaves out what Python generates for a class, which differs between versions."""
    if isinstance(member, FunctionType):
        file = member.__code__.co_filename
        generated = str(member.__module__).partition(".")[0] in sys.stdlib_module_names
        return not generated and not file.startswith("<") and not hasattr(member, "__wrapped__")
    return not name.startswith("_") or (name.isupper() and not name.endswith("_"))


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _source(function: FunctionType) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        # Typed into an interpreter: there is no text, only bytecode.
        return repr(
            [
                (code.co_code, code.co_names, [c for c in code.co_consts if not inspect.iscode(c)])
                for code in _codes(function.__code__)
            ]
        )
