"""Notices code that reads the time, whatever it then does with it."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from truetally.core.fingerprint import origins_of_constants

# Every way to read the time ends in one of these calls, Django's and Arrow's too.
_CLOCKS = frozenset(
    {"time.time", "time.time_ns", "time.clock_gettime", "time.clock_gettime_ns"}
    | {"datetime.now", "datetime.utcnow", "datetime.today", "date.today"}
)
# These read it only when called with so few arguments that no time is among them.
_CLOCKS_BY_DEFAULT = {
    "time.gmtime": 0,
    "time.localtime": 0,
    "time.ctime": 0,
    "time.asctime": 0,
    "time.strftime": 1,
}

# How the same calls end in source code, with Django's `localdate`.
_CLOCK_ATTRIBUTES = {"now", "utcnow", "today", "localdate", "time_ns"}


def clock_reads_at_import(code: object) -> Iterator[str]:
    """The constants that the code reads, and that were made from the time."""
    for constant, chains in origins_of_constants(code):
        if any(it == ("time", "time") or _CLOCK_ATTRIBUTES.intersection(it[1:]) for it in chains):
            yield constant


@contextmanager
def clock_reads() -> Iterator[list[str]]:
    """Lists this thread's reads of the time, each with its place. Log records do not count."""
    reads: list[str] = []

    def profile(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and frame.f_globals.get("__name__") != "logging":
            name = _name_of(function)
            if name in _CLOCKS or _lacks_a_time(name, frame):
                reads.append(f"{name}() at {frame.f_code.co_filename}:{frame.f_lineno}")

    previous = sys.getprofile()
    sys.setprofile(profile)
    try:
        yield reads
    finally:
        sys.setprofile(previous)


def _name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, type):  # perhaps a library's subclass of datetime
        owner = next((it for it in owner.__mro__ if it.__module__ == "datetime"), None)
    return f"{getattr(owner, '__name__', '')}.{function.__name__}"


def _lacks_a_time(name: str, caller: FrameType) -> bool:
    if name not in _CLOCKS_BY_DEFAULT:
        return False
    steps = dis.get_instructions(caller.f_code)
    call = next((step for step in steps if step.offset == caller.f_lasti), None)
    return call is not None and call.arg == _CLOCKS_BY_DEFAULT[name]
