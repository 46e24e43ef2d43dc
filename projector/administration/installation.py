"""Installs and uninstalls without touching what is the user's or another catalogue's."""

import time
from collections.abc import Iterator
from typing import NamedTuple

from truetally.core.errors import InvalidCommand, InvalidConfiguration
from truetally.hook.operations.runner import Runner
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.administration.status import unfinished_operations
from truetally.projector.leader import Leader
from truetally.store import control, lease, position, schema
from truetally.store.store import Store
from truetally.store.upgrade import remove_leftovers, upgrade

_STANDBY_SECONDS = 0.5
_INSTALLED = {"_id": "installed"}
# The record of what is ours goes last, so an interrupted uninstall can be repeated.
_DROP_ORDER = sorted(schema.INDEXES, key=lambda name: {"tenants": -1, "control": 2}.get(name, 0))


class Removal(NamedTuple):
    """`heir` is the control collection of another catalogue on the same source."""

    collections: list[str]
    indexes: list[str]
    heir: str | None
    is_last: bool

    def report(self, store: Store) -> Document:
        source, is_shared = store.source.name, self.heir is not None
        things = [f"the index {name} on {source}" for name in self.indexes]
        kept = [f"{it}, which another catalogue uses" for it in things if is_shared]
        dropped = [f"the collection {name}" for name in self.collections]
        dropped += [f"the collection {store.projector.name}"] if self.is_last else []
        return {"removed": dropped + ([] if is_shared else things), "kept": kept}


def install(store: Store) -> list[Document]:
    run_sync(schema.check_server(store))
    _refuse_foreign_names(store)
    commands = run_sync(schema.initialise(store))
    run_sync(upgrade(store))
    return [*commands, *run_sync(remove_leftovers(store))]


def plan_removal(store: Store) -> Removal:
    run_sync(schema.check_server(store))
    _refuse_foreign_names(store)
    if stamp := store.control.find_one({"_id": "format"}):
        control.check_format(store, stamp)
    _refuse_while_in_use(store)
    existing = run_sync(schema.collections(store))
    own = _own_indexes(store)
    return Removal(
        [store.prefix + name for name in _DROP_ORDER if store.prefix + name in existing],
        [name for name in store.source.index_information() if name in own],
        next(_neighbours(store, {**_INSTALLED, "source": store.source.name}), None),
        _is_last(store) and store.projector.name in existing,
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
        run_sync(upgrade(store))
        run_sync(remove_leftovers(store))
        # Without the stamp nothing is served, so no reader sees a part of the rows.
        store.control.delete_one({"_id": "format"})
        _release_source(store, removal)
        for name in _DROP_ORDER:
            store.own(name).drop()
        run_sync(position.set_time(store, None, store.prefix, None))
    finally:
        leader.resign()
    if removal.is_last:
        store.projector.drop()


def _release_source(store: Store, removal: Removal) -> None:
    if removal.heir:
        # The last catalogue to go removes them.
        bequest = {"$addToSet": {"indexes": {"$each": removal.indexes}}}
        store.database[removal.heir].update_one(_INSTALLED, bequest)
        return
    for name in store.source.index_information().keys() & _own_indexes(store):
        store.source.drop_index(name)


def _own_indexes(store: Store) -> list[str]:
    record = store.control.find_one({**_INSTALLED, "source": store.source.name}) or {}
    return list(record.get("indexes", ()))


def _is_last(store: Store) -> bool:
    """Whether no other catalogue or rollup needs the shared lease and position."""
    has_rollups = run_sync(position.read_position(store)).times.keys() - {store.prefix}
    return not has_rollups and not any(_neighbours(store, _INSTALLED))


def _neighbours(store: Store, record: Document) -> Iterator[str]:
    controls = {"name": {"$regex": "control$"}, "type": "collection"}
    for name in store.database.list_collection_names(filter=controls):
        if name != store.control.name and store.database[name].find_one(record):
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
    if blocking := [it for it in Runner(store).findings() if it.blocks_uninstall]:
        more = f" ({len(blocking) - 1} more such things follow)" if blocking[1:] else ""
        raise InvalidCommand(
            f"{blocking[0].detail}, which only Truetally can undo{more}. {blocking[0].remedy} "
            "Then uninstall."
        )


def _lease_is_held(store: Store) -> InvalidCommand:
    return InvalidCommand(
        f"The projector {run_sync(lease.current_holder(store))} holds the lease, and would set "
        "everything up again. Stop every projector, then uninstall."
    )
