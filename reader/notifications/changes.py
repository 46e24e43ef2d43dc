"""What changed for a tenant, from the cursor's events, from stored revisions, or by polling."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidSettings, StatisticsUnavailable
from truetally.core.keys import encode_partition
from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.queries import Document
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.store import ledger
from truetally.store.activity import TenantUpdate
from truetally.store.controls import Controls, read_controls
from truetally.store.store import Store

# The time of the last change, by family or under one of the keys that no family can have.
Changes = dict[str, ClusterTime]
PROJECT, GLOBAL, ROLLUP = "*project", "*global", "*rollup"

# Entries do not commit in the order of their stamps, so a poll looks beyond the newest.
_RECENT_ENTRIES = 100


class News(NamedTuple):
    """A tenant through the time `at`. It is replaced whole and never changed."""

    at: ClusterTime
    controls: Controls
    changes: Changes


def coalesce(*parts: Changes) -> Changes:
    """The latest time of each key, without the families that a wider change covers."""
    merged: Changes = {}
    for part in parts:
        for key, at in part.items():
            merged[key] = max(at, merged.get(key, 0))
    covered = max(merged.get(PROJECT, 0), merged.get(GLOBAL, 0))
    return {key: at for key, at in merged.items() if at > covered or key in (PROJECT, GLOBAL)}


def in_updates(
    catalogue: Catalogue, controls: Controls, updates: Sequence[TenantUpdate]
) -> Changes:
    """The families that the updates move. This needs no projector and no stored counts."""
    hidden = _hidden(controls)
    return coalesce(*(_with_users(catalogue, update.changed_at(hidden)) for update in updates))


def since(catalogue: Catalogue, snapshot: TenantSnapshot, after: ClusterTime) -> Changes:
    """What changed after a time that the cursor no longer reaches. In doubt, everything."""
    known = snapshot.cached.changed_at
    if after > snapshot.at or not known.keys() >= {"", *catalogue.definitions}:
        return {PROJECT: snapshot.at}
    changes = coalesce({PROJECT: known[""]}, _with_users(catalogue, known))
    return {key: at for key, at in changes.items() if at > after}


def missed(catalogue: Catalogue, snapshot: TenantSnapshot, last_id: ClusterTime) -> Changes:
    """Several notifications can share a revision, and the client may have only some of them."""
    later = since(catalogue, snapshot, last_id)
    inclusive = since(catalogue, snapshot, last_id - 1)
    return inclusive if len(inclusive) > 1 else later


def _with_users(catalogue: Catalogue, stored: Mapping[str, ClusterTime]) -> Changes:
    times = {
        name: max((stored.get(used, 0) for used in family.closure), default=0)
        for name, family in catalogue.families.items()
    }
    return {name: at for name, at in times.items() if at}


def _hidden(controls: Controls) -> Container[str | None]:
    try:
        return controls.hidden
    except InvalidSettings, StatisticsUnavailable:
        return ()


class Marks(NamedTuple):
    """What a reader with no cursor can see of a tenant's changes."""

    controls: Controls
    entries: list[Document]

    @classmethod
    async def read(cls, store: Store, tenant: str, at: ClusterTime) -> Marks:
        entries = await ledger.latest_marks(store, tenant, _RECENT_ENTRIES, at)
        return cls(await read_controls(store, tenant, at), entries)

    def changed_key(self, earlier: Marks, told_through: ClusterTime) -> str | None:
        """Never a family: a poll knows no change's own time, so it could not be resumed from."""
        now, then = self.controls, earlier.controls
        if (now.switches, now.build) != (then.switches, then.build):
            return GLOBAL
        if (now.configuration_digest, now.state) != (then.configuration_digest, then.state):
            return PROJECT
        folded = _last_folded_change(now)
        if folded > max(told_through, _last_folded_change(then)):
            return PROJECT
        seen, hidden = {repr(entry["_id"]) for entry in earlier.entries}, _hidden(now)
        for entry in self.entries:
            is_hidden = "partition" in entry and encode_partition(entry["partition"]) in hidden
            if not (entry["is_idle"] or is_hidden or repr(entry["_id"]) in seen):
                return PROJECT
        return None


def _last_folded_change(controls: Controls) -> ClusterTime:
    return max(map(from_timestamp, controls.revisions.get("changed", {}).values()), default=0)
