"""What is installed in a database, and the steps that take it out again."""

import re
from collections.abc import Iterable, Iterator

from truetally.store.rollups.records import ROLLUPS, ROWS_PREFIX
from truetally.store.schema import INDEXES
from truetally.store.store import DatabaseStore, Store

_INSTALLED = {"_id": "installed"}
# The record of what is ours goes last, so an interrupted uninstall can be repeated.
_DROP_ORDER = sorted(INDEXES, key=lambda name: {"tenants": -1, "control": 2}.get(name, 0))


def catalogue_collections(store: Store) -> list[str]:
    """Those that exist, in the order in which to drop them."""
    names = [store.prefix + name for name in _DROP_ORDER]
    existing = store.database.list_collection_names(filter={"name": {"$in": names}})
    return [name for name in names if name in existing]


def rollup_collections(store: DatabaseStore) -> list[str]:
    """Those that exist. The records come first: without them no reader looks for rows."""
    pattern = f"^({re.escape(ROLLUPS)}$|{re.escape(ROWS_PREFIX)})"
    found = store.database.list_collection_names(filter={"name": {"$regex": pattern}})
    return sorted(found, key=lambda name: (name != ROLLUPS, name))


def has_only_rollups(store: Store) -> bool:
    if not rollup_collections(store):
        return False
    return not catalogue_collections(store) and not any(other_catalogues(store))


def has_shared_collection(store: DatabaseStore) -> bool:
    return bool(store.database.list_collection_names(filter={"name": store.projector.name}))


def own_source_indexes(store: Store) -> list[str]:
    """Those on the source that `init` added and that exist."""
    record = store.control.find_one({**_INSTALLED, "source": store.source.name}) or {}
    return [name for name in store.source.index_information() if name in record.get("indexes", ())]


def other_catalogues(store: DatabaseStore, source: str | None = None) -> Iterator[str]:
    """The control collections of all but the store's own, or of those that count `source`."""
    record = {**_INSTALLED, **({"source": source} if source else {})}
    own = store.control.name if isinstance(store, Store) else None
    controls = {"name": {"$regex": "control$"}, "type": "collection"}
    for name in store.database.list_collection_names(filter=controls):
        if name != own and store.database[name].find_one(record):
            yield name


def foreign_collections(store: Store) -> set[str]:
    """A prefix of the user's choosing can lead to the names of the user's own collections."""
    ours = {store.prefix + name for name in INDEXES}
    taken = ours & {it.name for it in (store.source, store.settings) if it is not None}
    is_marked = store.control.find_one({"_id": {"$in": ["installed", "format"]}})
    if not is_marked and not store.prefix.startswith("truetally"):
        taken |= {name for name in ours if store.database[name].find_one({}, {"_id": 1})}
    return taken


def remove_stamp(store: Store) -> None:
    """Without it nothing is served, so no reader sees a part of the rows."""
    store.control.delete_one({"_id": "format"})


def bequeath_indexes(store: Store, heir: str, indexes: list[str]) -> None:
    """The last catalogue to go removes them."""
    store.database[heir].update_one(_INSTALLED, {"$addToSet": {"indexes": {"$each": indexes}}})


def create_shared(store: DatabaseStore) -> list[str]:
    """All that a database with no catalogue needs. Returns the names that were missing."""
    names = [store.projector.name, ROLLUPS]
    existing = store.database.list_collection_names(filter={"name": {"$in": names}})
    missing = [name for name in names if name not in existing]
    for name in missing:
        store.database.create_collection(name, check_exists=False)
    return missing


def drop(store: DatabaseStore, names: Iterable[str]) -> None:
    for name in names:
        store.database.drop_collection(name)
