"""Installs and uninstalls without touching what is the user's or another catalogue's."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from truetally.core.errors import InvalidCommand, InvalidConfiguration
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.leader import Leader
from truetally.projector.upkeep.status import unfinished_operations
from truetally.store import lease, schema
from truetally.store.store import Store

_STANDBY_SECONDS = 0.5
_INSTALLED = {"_id": "installed"}
# The record of what is ours goes last, so an interrupted uninstall can be repeated.
_DROP_ORDER = sorted(
    schema.INDEXES, key=lambda name: {"tenants": -1, "leases": 1, "control": 2}.get(name, 0)
)


class Removal(NamedTuple):
    """`heir` is the control collection of another catalogue on the same source."""

    collections: list[str]
    indexes: list[str]
    images: bool
    heir: str | None

    def report(self, store: Store) -> Document:
        source, is_shared = store.source.name, self.heir is not None
        things = [f"the index {name} on {source}" for name in self.indexes]
        things += [f"pre- and post-images on {source}"] if self.images else []
        kept = [f"{it}, which another catalogue uses" for it in things if is_shared]
        if not self.images and schema.has_images(run_sync(schema.collections(store)).get(source)):
            kept.append(f"pre- and post-images on {source}, which may have been on before init")
        dropped = [f"the collection {name}" for name in self.collections]
        return {"removed": dropped + ([] if is_shared else things), "kept": kept}


def install(store: Store) -> list[Document]:
    run_sync(schema.check_server(store))
    _refuse_foreign_names(store)
    return run_sync(schema.initialise(store))


def plan_removal(store: Store) -> Removal:
    run_sync(schema.check_server(store))
    _refuse_foreign_names(store)
    if stamp := store.control.find_one({"_id": "format"}):
        schema.check_format(store, stamp)
    _refuse_while_in_use(store)
    existing = run_sync(schema.collections(store))
    record = store.control.find_one({**_INSTALLED, "source": store.source.name}) or {}
    return Removal(
        [store.prefix + name for name in _DROP_ORDER if store.prefix + name in existing],
        [name for name in store.source.index_information() if name in record.get("indexes", ())],
        record.get("owns_images", False) and schema.has_images(existing.get(store.source.name)),
        next(_neighbours(store), None),
    )


def remove(store: Store, removal: Removal) -> None:
    if not removal.collections:
        return
    # A standby would take a free lease within this time, and so be noticed.
    time.sleep(_STANDBY_SECONDS)
    # Holding the lease keeps a projector that starts just now from setting things up again.
    leader = Leader.elect(store, "uninstall")
    if leader is None:
        raise _lease_is_held(store)
    try:
        # Without the stamp nothing is served, so no reader sees a part of the rows.
        store.control.delete_one({"_id": "format"})
        _release_source(store, removal)
        for name in _DROP_ORDER:
            store.own(name).drop()
    finally:
        leader.resign()


def _release_source(store: Store, removal: Removal) -> None:
    if removal.heir:
        # The last catalogue to go removes them.
        bequest = {
            "$addToSet": {"indexes": {"$each": removal.indexes}},
            "$max": {"owns_images": removal.images},
        }
        store.database[removal.heir].update_one(_INSTALLED, bequest)
        return
    for name in removal.indexes:
        store.source.drop_index(name)
    if removal.images:
        store.database.command(schema.images_command(store, enabled=False))


def _neighbours(store: Store) -> Iterator[str]:
    controls = {"name": {"$regex": "control$"}, "type": "collection"}
    same_source = {**_INSTALLED, "source": store.source.name}
    for name in store.database.list_collection_names(filter=controls):
        if name != store.control.name and store.database[name].find_one(same_source):
            yield name


def _refuse_foreign_names(store: Store) -> None:
    """A prefix of the user's choosing can lead to the names of the user's own collections."""
    ours = {store.prefix + name for name in schema.INDEXES}
    taken = ours & {it.name for it in (store.source, store.settings) if it is not None}
    is_marked = store.control.find_one({"_id": {"$in": ["installed", "format"]}})
    if not is_marked and not store.prefix.startswith("truetally"):
        taken |= {name for name in ours if store.database[name].find_one({}, {"_id": 1})}
    if taken:
        raise InvalidConfiguration(
            f"The collection {min(taken)} is not Truetally's, but has the name of one of its own. "
            "Choose another TRUETALLY_PREFIX."
        )


def _refuse_while_in_use(store: Store) -> None:
    if run_sync(lease.current_holder(store)):
        raise _lease_is_held(store)
    if unfinished_operations(store):
        raise InvalidCommand(
            "An operation is unfinished, and its documents would stay half changed. Resume or "
            "abort what `truetally operations list` shows, then uninstall."
        )


def _lease_is_held(store: Store) -> InvalidCommand:
    return InvalidCommand(
        f"The projector {run_sync(lease.current_holder(store))} holds the lease, and would set "
        "everything up again. Stop every projector, then uninstall."
    )
