"""Installs and uninstalls without touching what is the user's or another catalogue's."""

import time
from typing import NamedTuple

from truetally.core.errors import InvalidCommand, InvalidConfiguration
from truetally.hook.operations.runner import Runner
from truetally.mongo.driver import run_sync
from truetally.mongo.queries import Document
from truetally.projector.administration.status import unfinished_operations
from truetally.projector.term import Term
from truetally.store import control, installation, lease, position, schema
from truetally.store.rollups import records, rows
from truetally.store.store import DatabaseStore, Store
from truetally.store.upgrade import remove_leftovers, upgrade

_STANDBY_SECONDS = 0.5


class Removal(NamedTuple):
    """`removed` and `kept` are for people. With `is_last`, the shared lease and position go too."""

    catalogue_collections: list[str]
    rollup_collections: list[str]
    is_last: bool
    removed: list[str]
    kept: list[str]


def install(store: DatabaseStore) -> list[Document]:
    run_sync(schema.check_server(store))
    if not isinstance(store, Store):
        return [{"create": name} for name in installation.create_shared(store)]
    _refuse_foreign_names(store)
    commands = run_sync(schema.initialise(store))
    run_sync(upgrade(store))
    return [*commands, *run_sync(remove_leftovers(store))]


def plan_removal(store: DatabaseStore, with_rollups: bool) -> Removal:
    run_sync(schema.check_server(store))
    if run_sync(lease.current_holder(store)):
        raise _lease_is_held(store)
    own, removed, kept = list[str](), list[str](), list[str]()
    if isinstance(store, Store):
        _refuse_to_remove(store)
        own, source = installation.catalogue_collections(store), store.source.name
        indexes = [f"the index {it} on {source}" for it in installation.own_source_indexes(store)]
        if _heir(store):
            kept += [f"{it}, which another catalogue uses" for it in indexes]
        else:
            removed += indexes
    rollups = [f"the rollup {it.name}" for it in run_sync(records.read_rollups(store))]
    (removed if with_rollups else kept).extend(rollups)
    needs_rollups = bool(rollups) and not with_rollups
    is_last = not needs_rollups and not any(installation.other_catalogues(store))
    of_rollups = installation.rollup_collections(store) if with_rollups or is_last else []
    shared = [store.projector.name] if is_last and installation.has_shared_collection(store) else []
    dropped = [f"the collection {name}" for name in (*own, *of_rollups, *shared)]
    return Removal(own, of_rollups, is_last, dropped + removed, kept)


def remove(store: DatabaseStore, removal: Removal) -> None:
    if not removal.removed:
        return
    # A standby would take a free lease within this time, and so be noticed.
    time.sleep(_STANDBY_SECONDS)
    # Holding the lease keeps a projector that starts just now from setting things up again.
    term = Term.elect(store, lease.Holder("uninstall"))
    if term is None:
        raise _lease_is_held(store)
    try:
        if isinstance(store, Store) and removal.catalogue_collections:
            _remove_catalogue(store)
        if removal.rollup_collections:
            installation.drop(store, removal.rollup_collections)
            run_sync(rows.remove_orphans(store))
    finally:
        term.resign()
    if removal.is_last:
        installation.drop(store, [store.projector.name])


def _remove_catalogue(store: Store) -> None:
    run_sync(upgrade(store))
    run_sync(remove_leftovers(store))
    installation.remove_stamp(store)
    indexes = installation.own_source_indexes(store)
    if heir := _heir(store):
        installation.bequeath_indexes(store, heir, indexes)
    else:
        for name in indexes:
            store.source.drop_index(name)
    installation.drop(store, installation.catalogue_collections(store))
    run_sync(position.set_time(store, None, store.prefix, None))


def _heir(store: Store) -> str | None:
    """Another catalogue on the same source, which may rely on this one's indexes."""
    return next(installation.other_catalogues(store, store.source.name), None)


def _refuse_foreign_names(store: Store) -> None:
    if taken := installation.foreign_collections(store):
        raise InvalidConfiguration(
            f"The collection {min(taken)} is not Truetally's, but has the name of one of its own. "
            "Choose another TRUETALLY_PREFIX."
        )


def _refuse_to_remove(store: Store) -> None:
    _refuse_foreign_names(store)
    if stamp := run_sync(control.read_stamp(store)):
        control.check_format(store, stamp)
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


def _lease_is_held(store: DatabaseStore) -> InvalidCommand:
    return InvalidCommand(
        f"The projector {run_sync(lease.current_holder(store))} holds the lease, and would set "
        "everything up again. Stop every projector, then uninstall."
    )
