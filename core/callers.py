"""Whose code is running: the author's of a catalogue, or a library's."""

import sys
from itertools import islice
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple


class Call(NamedTuple):
    module: str
    # The line and column of its closing bracket.
    end: tuple[int | None, int | None]


def calls_under_way() -> list[Call]:
    """Those that led to the caller, from the innermost to the first at a module's top level."""
    calls: list[Call] = []
    frame: FrameType | None = sys._getframe(2)
    while frame:
        # A compiled module's frame has no instruction, and so no place.
        places = islice(frame.f_code.co_positions(), max(frame.f_lasti, 0) // 2, None)
        _, line, _, column = next(places, (None,) * 4)
        calls.append(Call(str(frame.f_globals.get("__name__")), (line, column)))
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    return calls


def is_authors(module: object, own_package: str) -> bool:
    """Code in the author's own package, or outside every installed library."""
    name = str(module)
    package = name.partition(".")[0]
    if package == "truetally":
        return not name.startswith("truetally.core")
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if {"site-packages", "dist-packages"}.intersection(PurePath(file).parts):
        return package == own_package
    # An application's package may share its name with one of Python's, such as `code`.
    return package not in sys.stdlib_module_names or not _is_pythons(file)


def _is_pythons(file: str) -> bool:
    return not file or file.startswith((sys.base_prefix, sys.base_exec_prefix))
