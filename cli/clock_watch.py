"""Notices code that reads the time, whatever it then does with it."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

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

# Libraries' names for such a call.
_WRAPPERS = frozenset({"now", "utcnow", "utc_now", "today", "localdate"})


def is_clock(name: str, arguments: int | None) -> bool:
    """Whether the function of this full name reads the time, when given so many arguments."""
    *_, owner, function = ["", *name.split(".")]
    short = f"{owner}.{function}"
    lacks_a_time = short in _CLOCKS_BY_DEFAULT and _CLOCKS_BY_DEFAULT[short] == arguments
    return short in _CLOCKS or function in _WRAPPERS or lacks_a_time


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
