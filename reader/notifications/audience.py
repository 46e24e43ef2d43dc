"""Which families a subscriber may hear of: those of which they may read some scope."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from truetally.core.access import Caller
from truetally.core.catalogue import Catalogue, Metric, Target
from truetally.core.errors import InvalidSettings
from truetally.core.family import Context
from truetally.core.selection import Selection
from truetally.reader.notifications.changes import GLOBAL, PROJECT
from truetally.reader.permissions import Permissions
from truetally.store.controls import Controls


class _Unknown(BaseException):
    """The answer depends on what we lack. No `except Exception` of a catalogue hides it."""


def _unknown(*arguments: object) -> NoReturn:
    raise _Unknown


class _AnyArguments(Sequence[str]):
    """A rule that answers without looking at these has answered for every scope of the kind."""

    __getitem__ = __len__ = __eq__ = __hash__ = __repr__ = _unknown


class Audience:
    """Raises StatisticsUnavailable for a caller who may not know of the tenant."""

    def __init__(self, catalogue: Catalogue, controls: Controls, caller: Caller) -> None:
        self._catalogue = catalogue
        self._controls = controls
        self._permissions: Permissions | None = None
        # Whoever may know that the settings are faulty stays, to hear when they are mended.
        with suppress(InvalidSettings):
            self._permissions = Permissions(catalogue, controls, caller)
        self._heard: dict[str, str | None] = {PROJECT: PROJECT, GLOBAL: GLOBAL}

    def hears_as(self, key: str) -> str | None:
        """The family itself, None, or PROJECT where the settings alone cannot decide."""
        if key not in self._heard:
            self._heard[key] = self._decide(key)
        return self._heard[key]

    def _decide(self, family: str) -> str | None:
        otherwise = None
        for metric in self._catalogue.metrics.values():
            try:
                if metric.family.name == family and self._may_read_some(metric):
                    return family
            except _Unknown, InvalidSettings:
                otherwise = PROJECT
        return otherwise

    def _may_read_some(self, metric: Metric) -> bool:
        try:
            return self._may_read(metric, _AnyArguments() if metric.arity else ())
        except _Unknown:
            return any(self._may_read(metric, it) for it in self._listed(metric))

    def _may_read(self, metric: Metric, arguments: Any) -> bool:
        selection = Selection(metric.family.name, metric.pattern)
        target = Target(selection, metric, arguments)
        return self._permissions is not None and self._permissions.may_read(target)

    def _listed(self, metric: Metric) -> Iterator[tuple[str, ...]]:
        context = Context(self._controls.settings, self._controls.flags, metric.family, _unknown)
        for arguments in (metric.view.scopes or _unknown)(context):
            yield tuple(map(str, arguments))
