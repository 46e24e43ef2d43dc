"""What one of `doctor`'s checks concludes."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

LISTED = 6


class Verdict(NamedTuple):
    result: Literal["ok", "finding", "unknown"]
    detail: str
    remedy: str | None = None


def judge(is_ok: bool, detail: str, remedy: str) -> Verdict:
    return Verdict("ok", detail) if is_ok else Verdict("finding", detail, remedy)


def first_few(items: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(items) - LISTED} more" if len(items) > LISTED else ""
    return separator.join(items[:LISTED]) + more
