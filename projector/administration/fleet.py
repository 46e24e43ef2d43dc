"""Every tenant's lifecycle, in a few reads per thousand tenants."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from truetally.core.classifier import UNCLASSIFIED_ROW
from truetally.core.deltas import TOTAL, RowId
from truetally.core.errors import InvalidSettings
from truetally.core.lifecycle import Lifecycle, worst
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.source.settings import find_settings
from truetally.store.controls import Controls
from truetally.store.rows import buckets_of, document_id, row_id
from truetally.store.store import Store

_BATCH = 500


def tenant_states(store: Store, names: Sequence[str] | None = None) -> Iterator[Document]:
    """Unknown and deleted tenants are left out."""
    shared = {document["_id"]: document for document in store.control.find()}
    names = _known_tenants(store) if names is None else names
    for start in range(0, len(names), _BATCH):
        batch = [
            it for it in _controls(store, shared, names[start : start + _BATCH]) if it.is_current
        ]
        unclassified = _unclassified(store, batch)
        yield from (_state(controls, unclassified[controls.tenant]) for controls in batch)


def count_lifecycles(states: Iterable[Document]) -> dict[str, int]:
    """Of the enabled tenants alone: the others are not meant to be Fresh."""
    counts = Counter(state["lifecycle"] for state in states if state["enabled"])
    return {lifecycle.value: counts[lifecycle.value] for lifecycle in Lifecycle}


def _known_tenants(store: Store) -> list[str]:
    if store.settings is None:
        return sorted(document["_id"] for document in store.tenants.find({}, {"_id": 1}))
    names = (store.catalogue.tenant.of(it["_id"]) for it in store.settings.find({}, {"_id": 1}))
    return sorted({name for name in names if name is not None})


def _controls(store: Store, shared: Document, names: Sequence[str]) -> Iterator[Controls]:
    tenant = store.catalogue.tenant
    parts: dict[str | None, Document] = defaultdict(dict)
    for document in store.tenants.find({"_id": {"$in": list(names)}}):
        parts[document["_id"]]["tenant"] = document
    if store.settings is not None:
        for document in run_sync(find_settings(store.settings, store.catalogue, names)):
            parts[tenant.of(document["_id"])]["settings"] = document
    return (Controls(store, name, {**shared, **parts[name]}) for name in names)


def _unclassified(store: Store, batch: list[Controls]) -> dict[str, Counter[str]]:
    """Per tenant and family, the visible documents that the classifier failed on."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    ids = [
        document_id(RowId(controls.tenant, family, UNCLASSIFIED_ROW, partition))
        for controls in batch
        for partition in _partitions(controls)
        for family, state in controls.state.families.items()
        if state.lifecycle is Lifecycle.FRESH
    ]
    for document in store.rows.find({"_id": {"$in": ids}}):
        row, amount = row_id(document), sum(buckets_of(document)[0].values())
        counts[row.tenant][row.family] += amount if row.partition == TOTAL else -amount
    return counts


def _partitions(controls: Controls) -> list[str]:
    """None at all for a tenant whose settings cannot be read."""
    with suppress(InvalidSettings):
        return [TOTAL, *controls.hidden]
    return []


def _state(controls: Controls, unclassified: Counter[str]) -> Document:
    families: dict[str, Document] = {}
    is_readable = bool(_partitions(controls))
    for name, state in controls.state.families.items():
        lifecycle, cause = state.lifecycle, state.cause
        if not is_readable:
            lifecycle, cause = Lifecycle.INCOMPATIBLE, "invalid-settings"
        elif unclassified[name]:
            lifecycle, cause = Lifecycle.INCOMPATIBLE, "unclassified"
        families[name] = {
            "lifecycle": lifecycle.value,
            "cause": cause,
            "unclassified": unclassified[name],
        }
    overall = worst(Lifecycle.FRESH, *(Lifecycle(it["lifecycle"]) for it in families.values()))
    causes = (it["cause"] for it in families.values() if it["lifecycle"] == overall)
    return {
        "project": controls.tenant,
        "enabled": controls.switches.allows(controls.state.allowed),
        "lifecycle": overall.value,
        "cause": next(filter(None, causes), None),
        "fences": len(controls.state.fences),
        "families": families,
    }
