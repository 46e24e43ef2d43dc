"""Remembers the switches and the allowlist, and puts them back after a drop.

They are the only things of ours that no recount can bring back.
"""

import logging
from typing import NamedTuple

from pymongo import UpdateOne

from truetally.core.errors import InvalidConfiguration
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.store import schema
from truetally.store.store import Store
from truetally.store.switches import Switches, read_switches

log = logging.getLogger("truetally.projector")


class Setup(NamedTuple):
    uuids: dict[str, object]
    switches: Switches
    allowlist: dict[str, bool]


class Keeper:
    """Leader and standbys all run one. Restoring twice changes nothing, so it needs no lease."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.seen: Setup | None = None

    def run(self) -> None:
        store, seen, uuids = self._store, self.seen, self._uuids()
        if seen and (uuids != seen.uuids or not store.control.find_one({"_id": "format"})):
            log.info("a collection was dropped or replaced; restoring the set-up")
            run_sync(schema.initialise(store))
            uuids = self._uuids()
            self._restore(seen, {name for name in uuids if uuids[name] != seen.uuids.get(name)})
        run_sync(schema.require_format(store))
        listed = {"_id": {"$type": "string"}, "allowed": {"$type": "bool"}}
        allowlist = {it["_id"]: it["allowed"] for it in store.tenants.find(listed, {"allowed": 1})}
        setup = Setup(uuids, run_sync(read_switches(store)), allowlist)
        # What was read across a drop is the emptiness that it left.
        if self._uuids() == uuids:
            self.seen = setup

    def _uuids(self) -> dict[str, object]:
        found = run_sync(schema.collections(self._store))
        for name, collection in found.items():
            if name.startswith(self._store.prefix) and collection["options"].get("capped"):
                raise InvalidConfiguration(
                    f"{name} is capped, so no transaction can write to it. Copy it with $out and "
                    "rename the copy over it. The projector then recovers by itself."
                )
        return {name: it.get("info", {}).get("uuid") for name, it in found.items()}

    def _restore(self, seen: Setup, replaced: set[str]) -> None:
        """Whatever an operator has set since the drop stays."""
        store = self._store
        if store.control.name in replaced:
            switches: Document = {
                "values": {"$mergeObjects": [{"$literal": seen.switches.values}, "$values"]},
                "mode_epoch": {"$max": ["$mode_epoch", seen.switches.mode_epoch + 1]},
            }
            store.control.update_one({"_id": "switches"}, [{"$set": switches}])
        if store.tenants.name in replaced and seen.allowlist:
            writes = [
                UpdateOne({"_id": it}, [{"$set": {"allowed": {"$ifNull": ["$allowed", on]}}}], True)
                for it, on in seen.allowlist.items()
            ]
            store.tenants.bulk_write(writes, ordered=False)
