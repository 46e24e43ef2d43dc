"""What a caller asks for: a metric at a scope, written `metric@kind:argument:argument`."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from truetally.core.errors import InvalidSelection


class Selection(NamedTuple):
    metric: str
    scope: str

    def __str__(self) -> str:
        return f"{self.metric}@{self.scope}"


SelectionLike = Selection | str | Mapping[str, str]


def as_selection(item: SelectionLike) -> Selection:
    if isinstance(item, Selection):
        return item
    if isinstance(item, str) and "@" in item:
        return Selection(*item.split("@", 1))
    if isinstance(item, Mapping) and set(item) == {"metric", "scope"}:
        metric, scope = item["metric"], item["scope"]
        if isinstance(metric, str) and isinstance(scope, str):
            return Selection(metric, scope)
    raise InvalidSelection(f"{item!r:.80} is not a selection. Write it as METRIC@SCOPE.")


def scope_of(kind: str, arguments: Iterable[object] = ()) -> str:
    """A scope's text, with the colons inside its arguments escaped."""
    escaped = (str(argument).replace("%", "%25").replace(":", "%3A") for argument in arguments)
    return ":".join((kind, *escaped))


def arguments_of(scope: str, count: int) -> tuple[str, ...]:
    """The last argument takes the rest of the text, so its colons need no escape."""
    parts = scope.split(":", max(count, 1))[1:]
    return tuple(part.replace("%3A", ":").replace("%25", "%") for part in parts)
