"""Runs views over rows. Stored and live rows take this one path."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from truetally.core.catalogue import Catalogue, Metric, Target
from truetally.core.errors import InvalidCatalogue, TruetallyError
from truetally.core.family import Context, DecodedRow, Values
from truetally.core.keys import Buckets, decode_key
from truetally.core.selection import Selection, scope_of


class Renderer:
    """Views name their rows by reading them, so they declare nothing.

    `lookup` returns None for a row that is not loaded yet. It then reads as empty and is noted
    in `missing`: the caller loads those rows, discards the results and renders again.
    `decoded` carries rows over from earlier renderers, for as long as they are unchanged.
    """

    def __init__(
        self,
        settings: Any,
        flags: frozenset[str],
        lookup: Callable[[tuple[str, str]], Buckets | None],
        decoded: dict[tuple[str, str], DecodedRow] | None = None,
    ) -> None:
        self._settings = settings
        self._flags = flags
        self._lookup = lookup
        self._decoded = {} if decoded is None else decoded
        self.missing: set[tuple[str, str]] = set()

    def values(self, target: Target) -> Values:
        metric = target.metric
        values: Values = self._guarded(
            metric, {}, lambda context: dict(metric.view.render(context, *target.arguments))
        )
        return values

    def selections(self, catalogue: Catalogue) -> list[Selection]:
        """Every selection that exists and that the catalogue can list."""
        return [
            Selection(metric.family.name, scope_of(metric.kind, arguments))
            for metric in catalogue.metrics.values()
            for arguments in self._arguments(metric)
        ]

    def _arguments(self, metric: Metric) -> Any:
        scopes = metric.view.scopes
        if scopes is None:
            return [] if metric.arity else [()]
        return self._guarded(metric, [], lambda context: list(scopes(context)))

    def _guarded(self, metric: Metric, nothing: Any, run: Callable[[Context[Any]], Any]) -> Any:
        try:
            return run(Context(self._settings, self._flags, metric.family, self._read))
        except Exception as error:
            if self.missing:
                return nothing
            if isinstance(error, TruetallyError):
                raise
            raise InvalidCatalogue(
                f"The view {metric.family.name}@{metric.pattern} raised {error!r}. Correct it."
            ) from error

    def _read(self, family: str, row: str) -> DecodedRow:
        key = family, row
        if known := self._decoded.get(key):
            return known
        buckets, decoded = self._lookup(key), DecodedRow(Counter(), {})
        if buckets is None:
            self.missing.add(key)
            return decoded
        for bucket, amount in sorted(buckets.items()):
            decoded.buckets[decode_key(bucket)] += amount
        self._decoded[key] = decoded
        return decoded
