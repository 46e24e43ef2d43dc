"""What one caller may see of one tenant, by the settings in the data's own snapshot."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain, combinations, islice
from typing import Any, Literal
from uuid import uuid4

from truetally.core.access import Access, Caller, Principal, System
from truetally.core.catalogue import Catalogue, Settings, Target
from truetally.core.errors import (
    InvalidSettings,
    StatisticsUnavailable,
    TruetallyError,
    Unauthenticated,
)
from truetally.core.render import BAD_ARGUMENT
from truetally.mongo.queries import Document
from truetally.store.controls import Controls

_MAX_FAULTY_FIELDS = 3
_MAX_PARSES = 200
_FOR_MEMBERS = "The tenant's settings cannot be read. Ask one of its admins, who is told why."


class Permissions:
    """Every refusal is the same error as an unknown tenant or scope.

    Where the settings are at fault, only an admin is told how, since that can quote them.
    """

    def __init__(self, catalogue: Catalogue, controls: Controls, caller: Caller) -> None:
        self._authorize = catalogue.authorize
        self._access: Access[object] | None = None
        if isinstance(caller, System):
            _ = controls.settings
            return
        principal = Principal(caller) if isinstance(caller, str) else caller
        if not isinstance(principal, Principal):
            raise Unauthenticated("Name the caller: pass a Principal, its subject, or SYSTEM.")
        try:
            self._access = Access(principal, controls.tenant, controls.settings, "enter")
        except InvalidSettings as fault:
            raise _refusal(catalogue, controls, principal, fault) from None
        if not self._permits(self._access):
            raise StatisticsUnavailable()

    @property
    def is_admin(self) -> bool:
        return self.may_administer("")

    def may_administer(self, task: str) -> bool:
        access = self._access
        return access is None or self._permits(access._replace(action="administer", task=task))

    def may_read(self, target: Target) -> bool:
        if self._access is None:
            return True
        principal, tenant, settings = self._access[:3]
        name, kind = target.selection.metric, target.metric.kind
        access = Access(principal, tenant, settings, "read", name, kind, target.arguments)
        try:
            return self._authorize(access) is True
        except InvalidSettings:
            if self.is_admin:
                raise
            return False
        except BAD_ARGUMENT:
            # The rule could not read the caller's own text, which therefore names no scope.
            if not target.arguments:
                raise
            return False

    def require_admin(self, task: str = "") -> None:
        if not self.may_administer(task):
            raise StatisticsUnavailable()

    def require(self, targets: Iterable[Target]) -> None:
        if self._access is not None and not all(map(self.may_read, targets)):
            raise StatisticsUnavailable()

    def _permits(self, access: Access[object]) -> bool:
        try:
            return self._authorize(access) is True
        except InvalidSettings:
            return False


def _refusal(
    catalogue: Catalogue, controls: Controls, principal: Principal, fault: InvalidSettings
) -> TruetallyError:
    """For settings that cannot be parsed. The rest of them says who may know why."""
    assert catalogue.settings is not None
    # The catalogue's own code runs here on a document with a part missing, and may raise anything.
    with suppress(Exception):
        settings = _readable_part(catalogue.settings, controls.settings_document or {})

        def permits(asking: Principal, action: Literal["enter", "administer"]) -> bool:
            return catalogue.authorize(Access(asking, controls.tenant, settings, action)) is True

        # If just anybody is let in, the missing part may be the one that keeps people out.
        is_open = permits(Principal(uuid4().hex), "enter")
        if not (is_open or catalogue.settings.deleted(settings)) and permits(principal, "enter"):
            return fault if permits(principal, "administer") else InvalidSettings(_FOR_MEMBERS)
    return StatisticsUnavailable()


def _readable_part(declared: Settings[Any], document: Document) -> object:
    """The settings without as few top-level fields as lets them be parsed."""
    omissions = chain.from_iterable(
        combinations(document, size) for size in range(1, _MAX_FAULTY_FIELDS + 1)
    )
    for omitted in islice(omissions, _MAX_PARSES):
        with suppress(Exception):
            return declared.parse(
                {name: it for name, it in document.items() if name not in omitted}
            )
    # Enough for a rule that looks only at the token.
    return object()
