"""What one caller may see of one tenant, by the settings in the data's own snapshot."""

from collections.abc import Iterable

from truetally.core.access import Access, Caller, Principal, System
from truetally.core.catalogue import Catalogue, Target
from truetally.core.errors import InvalidSettings, StatisticsUnavailable, Unauthenticated
from truetally.store.controls import Controls


class Permissions:
    """Every refusal is the same error as an unknown tenant or scope."""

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
        except InvalidSettings:
            raise StatisticsUnavailable() from None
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
        return self._permits(
            Access(principal, tenant, settings, "read", name, kind, target.arguments)
        )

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
