"""Runs views over rows. Stored and live rows take this one path."""

from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import InvalidOperation
from functools import partial
from typing import Any

from bson.errors import InvalidId

from truetally.core.catalogue import Catalogue, Metric, Target
from truetally.core.errors import InvalidCatalogue, InvalidSelection, TruetallyError
from truetally.core.family import Context, DecodedRow, Values, utc_now
from truetally.core.interruptions import fails_again
from truetally.core.keys import Buckets
from truetally.core.row import Row
from truetally.core.selection import Selection, scope_of
from truetally.core.values import UnfitValues, json_ready

# What parsing some text, or looking it up, raises.
BAD_ARGUMENT = (ValueError, LookupError, OverflowError, InvalidOperation, InvalidId)


class Renderer:
    """Views name their rows by reading them, so they declare nothing.

    `lookup` returns None for a row that is not loaded yet. It then reads as empty and is noted
    in `missing`: the caller loads those rows, discards the results and renders again.
    `decoded` carries rows over from earlier renderers, for as long as they are unchanged.
    Once `has_read_clock` is set, the results hold for `now` only and must not be kept.
    """

    def __init__(
        self,
        settings: Any,
        flags: frozenset[str],
        lookup: Callable[[tuple[str, str]], Buckets | None],
        decoded: dict[tuple[str, str], DecodedRow] | None = None,
        now: datetime | None = None,
    ) -> None:
        self._settings = settings
        self._flags = flags
        self._lookup = lookup
        self._decoded = {} if decoded is None else decoded
        self._now = now
        self.has_read_clock = False
        self.missing: set[tuple[str, str]] = set()

    def values(self, target: Target) -> Values:
        metric = target.metric
        try:
            return self._render(target)
        except Exception as error:
            if not fails_again(partial(self._render, target), error):
                raise
            if not self._is_callers_fault(target, error):
                self._fail(metric, error)
            elif not self.missing:
                raise InvalidSelection(
                    f"{metric.family.name} cannot read the scope {target.selection.scope!r:.80} "
                    f"({type(error).__name__}). Write it as {metric.pattern}."
                ) from error
            return {}

    def _render(self, target: Target) -> Values:
        metric = target.metric
        return json_ready(metric.view.render(self._context(metric), *target.arguments))

    def selections(self, catalogue: Catalogue) -> list[Selection]:
        """Every selection that exists and that the catalogue can list."""
        return [
            Selection(metric.family.name, scope_of(metric.kind, arguments))
            for metric in catalogue.metrics.values()
            for arguments in self._arguments(metric)
        ]

    def _arguments(self, metric: Metric) -> list[Sequence[object]]:
        scopes = metric.view.scopes
        if scopes is None:
            return [] if metric.arity else [()]

        def listed() -> list[Sequence[object]]:
            return list(scopes(self._context(metric)))

        try:
            return listed()
        except Exception as error:
            if not fails_again(listed, error):
                raise
            self._fail(metric, error)
            return []

    def _is_callers_fault(self, target: Target, error: Exception) -> bool:
        """Whether the view failed on an argument that it was never meant to get."""
        metric = target.metric
        if not metric.arity or isinstance(error, TruetallyError | UnfitValues):
            return False
        if metric.view.scopes is None:
            return isinstance(error, BAD_ARGUMENT)
        return all(tuple(map(str, it)) != target.arguments for it in self._arguments(metric))

    def _fail(self, metric: Metric, error: Exception) -> None:
        """Raises, unless the view saw an empty stand-in for a row and will run again."""
        if self.missing:
            return
        if isinstance(error, TruetallyError):
            raise error
        outcome = (
            f"returned {error}"
            if isinstance(error, UnfitValues)
            else f"raised {error!r}. Correct it"
        )
        raise InvalidCatalogue(
            f"The view {metric.family.name}@{metric.pattern} {outcome}."
        ) from error

    def _context(self, metric: Metric) -> Context[Any]:
        return Context(self._settings, self._flags, metric.family, self._read, self._clock)

    def _clock(self) -> datetime:
        self.has_read_clock = True
        self._now = self._now or utc_now()
        return self._now

    def _read(self, family: str, row: str) -> DecodedRow:
        key = family, row
        if known := self._decoded.get(key):
            return known
        buckets = self._lookup(key)
        if buckets is None:
            self.missing.add(key)
            return DecodedRow(Row(), {})
        decoded = self._decoded[key] = DecodedRow(Row.of(buckets), {})
        return decoded
