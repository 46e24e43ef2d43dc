"""Remembers a catalogue's switches and allowlist, and puts them back after a drop.

They are the only things of ours that no recount can bring back.
"""

import logging
from typing import NamedTuple

from truetally.core.errors import InvalidConfiguration
from truetally.mongo.driver import run_sync
from truetally.store import control, schema, switches, tenants
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")


class Setup(NamedTuple):
    uuids: dict[str, object]
    switches: switches.Switches
    allowlist: dict[str, bool]


class SetupRestorer:
    """It remembers while its projector leads. Restoring twice changes nothing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.seen: Setup | None = None

    def run(self) -> None:
        store, uuids = self._store, self.restore() or self._uuids()
        run_sync(schema.require_format(store))
        setup = Setup(
            uuids, run_sync(switches.read_switches(store)), run_sync(tenants.read_allowlist(store))
        )
        # What was read across a drop is the emptiness that it left.
        if self._uuids() == uuids:
            self.seen = setup

    def restore(self) -> dict[str, object] | None:
        """Whatever an operator has set since the drop stays. Returns the collections' UUIDs."""
        store, seen = self._store, self.seen
        if seen is None:
            return None
        uuids = self._uuids()
        if uuids == seen.uuids and run_sync(control.read_stamp(store)):
            return uuids
        log.info("a collection was dropped or replaced; restoring the set-up")
        run_sync(schema.initialise(store))
        uuids = self._uuids()
        replaced = {name for name in uuids if uuids[name] != seen.uuids.get(name)}
        if store.control.name in replaced:
            run_sync(switches.restore_switches(store, seen.switches))
        if store.tenants.name in replaced:
            run_sync(tenants.restore_allowlist(store, seen.allowlist))
        return uuids

    def _uuids(self) -> dict[str, object]:
        store = self._store
        found = run_sync(schema.collections(store))
        for name, collection in found.items():
            is_ours = name.startswith(store.prefix) or name == store.projector.name
            if is_ours and collection["options"].get("capped"):
                raise InvalidConfiguration(
                    f"{name} is capped, so no transaction can write to it. Copy it with $out and "
                    "rename the copy over it. The projector then recovers by itself."
                )
        return {name: it.get("info", {}).get("uuid") for name, it in found.items()}
