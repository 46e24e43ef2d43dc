"""Every tenant's lifecycle, in a few reads per thousand tenants."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from truetally.core.classifier import UNCLASSIFIED_ROW
from truetally.core.deltas import TOTAL, RowId
from truetally.core.errors import InvalidSettings
from truetally.core.lifecycle import Lifecycle, worst
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.store.controls import Controls, read_many_controls
from truetally.store.rows import find_rows
from truetally.store.store import Store
from truetally.store.tenants import list_tenants

_BATCH = 500


class FamilyStatus(NamedTuple):
    lifecycle: Lifecycle
    cause: str | None
    unclassified: int


class TenantStatus(NamedTuple):
    tenant: str
    enabled: bool
    fences: int
    families: dict[str, FamilyStatus]

    @property
    def lifecycle(self) -> Lifecycle:
        return worst(Lifecycle.FRESH, *(it.lifecycle for it in self.families.values()))

    @property
    def cause(self) -> str | None:
        """Of its worst family."""
        overall = self.lifecycle
        causes = (it.cause for it in self.families.values() if it.lifecycle is overall)
        return next(filter(None, causes), None)

    @property
    def causes(self) -> set[str]:
        return {it.cause for it in self.families.values() if it.cause}

    @property
    def unclassified(self) -> int:
        """At least this many: two families may fail on different documents."""
        return max((it.unclassified for it in self.families.values()), default=0)

    def public(self) -> Document:
        return {
            "project": self.tenant,
            "enabled": self.enabled,
            "lifecycle": self.lifecycle.value,
            "cause": self.cause,
            "fences": self.fences,
            "families": {
                name: {**it._asdict(), "lifecycle": it.lifecycle.value}
                for name, it in self.families.items()
            },
        }


def tenant_statuses(store: Store, names: Sequence[str] | None = None) -> Iterator[TenantStatus]:
    """Unknown and deleted tenants are left out."""
    remaining = iter(known_tenants(store) if names is None else names)
    while some := list(islice(remaining, _BATCH)):
        batch = [it for it in run_sync(read_many_controls(store, some)) if it.is_current]
        unclassified = _unclassified(store, batch)
        yield from (_status(controls, unclassified[controls.tenant]) for controls in batch)


def count_lifecycles(tenants: Iterable[TenantStatus]) -> dict[str, int]:
    """Of the enabled tenants alone: the others are not meant to be Fresh."""
    counts = Counter(it.lifecycle for it in tenants if it.enabled)
    return {lifecycle.value: counts[lifecycle] for lifecycle in Lifecycle}


def known_tenants(store: Store) -> list[str]:
    if store.settings is None:
        return sorted(run_sync(list_tenants(store)))
    names = (store.catalogue.tenant.of(it["_id"]) for it in store.settings.find({}, {"_id": 1}))
    return sorted({name for name in names if name is not None})


def _unclassified(store: Store, batch: list[Controls]) -> dict[str, Counter[str]]:
    """Per tenant and family, the visible documents that the classifier failed on."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    wanted = [
        RowId(controls.tenant, family, UNCLASSIFIED_ROW, partition)
        for controls in batch
        for partition in _partitions(controls)
        for family, state in controls.state.families.items()
        if state.lifecycle is Lifecycle.FRESH
    ]
    for row, (buckets, _) in run_sync(find_rows(store, wanted)).items():
        amount = sum(buckets.values())
        counts[row.tenant][row.family] += amount if row.partition == TOTAL else -amount
    return counts


def _partitions(controls: Controls) -> list[str]:
    """None at all for a tenant whose settings cannot be read."""
    with suppress(InvalidSettings):
        return [TOTAL, *controls.hidden]
    return []


def _status(controls: Controls, unclassified: Counter[str]) -> TenantStatus:
    families, is_readable = {}, bool(_partitions(controls))
    for name, state in controls.state.families.items():
        lifecycle, cause = state.lifecycle, state.cause
        if not is_readable:
            lifecycle, cause = Lifecycle.INCOMPATIBLE, "invalid-settings"
        elif unclassified[name]:
            lifecycle, cause = Lifecycle.INCOMPATIBLE, "unclassified"
        families[name] = FamilyStatus(lifecycle, cause, unclassified[name])
    is_enabled = controls.switches.allows(controls.state.allowed)
    return TenantStatus(controls.tenant, is_enabled, len(controls.state.fences), families)
