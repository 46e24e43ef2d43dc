"""What a position is valid for: these very collections, in this very cluster."""

from collections.abc import Mapping

from pymongo.errors import OperationFailure

from truetally.mongo.queries import Document, listed
from truetally.store.store import DatabaseStore, Store


async def identity_of(store: DatabaseStore, collections: Mapping[str, str]) -> Document:
    """`collections` has a name for each role."""
    names = {"name": {"$in": list(collections.values())}}
    found = await listed(store.database.list_collections(filter=names))
    uuids = {it["name"]: it.get("info", {}).get("uuid") for it in found}
    facts = {role: uuids.get(name) for role, name in collections.items()}
    return {**facts, "cluster": await _cluster_id(store)}


async def catalogue_identity(store: Store) -> Document:
    pinned = {"source": store.source, "rows": store.rows, "tenants": store.tenants}
    return await identity_of(store, {role: it.name for role, it in pinned.items()})


def same_identity(one: Document | None, other: Document | None) -> bool:
    if not one or not other:
        return False
    # A user who may not ask for the cluster's id is held to the collections' UUIDs.
    ignored = None if one["cluster"] and other["cluster"] else "cluster"
    return all(one[role] == other.get(role) for role in one if role != ignored)


async def _cluster_id(store: DatabaseStore) -> object:
    try:
        return await (await store.topology()).cluster_id()
    except OperationFailure:  # hosted services refuse under several codes
        return None
