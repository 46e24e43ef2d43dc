"""Checks a request's selections, before any database call."""

from collections.abc import Iterable, Mapping
from itertools import islice

from truetally.core.catalogue import Catalogue, Target
from truetally.core.errors import InvalidSelection, StatisticsSelectionCapacityExceeded
from truetally.core.selection import Selection, SelectionLike, as_selection
from truetally.store.config import Config

Selections = Iterable[SelectionLike] | SelectionLike | None


def resolve(catalogue: Catalogue, config: Config, selections: Selections) -> tuple[Target, ...]:
    """Drops duplicates and keeps the order. No selection at all stands for the overview."""
    if selections is None:
        return ()
    if isinstance(selections, str | Selection | Mapping):
        selections = [selections]
    items = list(islice(selections, config.max_selections + 1))
    if len(items) > config.max_selections:
        raise StatisticsSelectionCapacityExceeded(
            f"A query takes at most {config.max_selections} selections. Split it."
        )
    parsed = [as_selection(item) for item in items]
    try:
        size = sum(len((metric + scope).encode()) for metric, scope in parsed)
    except UnicodeEncodeError:
        raise InvalidSelection("A selection is not valid Unicode. Correct it.") from None
    if size > config.max_selection_bytes:
        raise StatisticsSelectionCapacityExceeded(
            f"A query's selections take at most {config.max_selection_bytes} bytes. Split it."
        )
    return tuple(map(catalogue.resolve, dict.fromkeys(parsed)))
