"""The least that each kind of process must be allowed."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from truetally.mongo.queries import Document
from truetally.store.schema import INDEXES
from truetally.store.store import DatabaseStore, Store

ROLES = {
    "writer": "applications that use the hook or run fenced operations",
    "projector": "`truetally run`, and an operator's commands other than init and uninstall",
    "reader": "the reader library, and a sidecar that only answers queries",
    "requester": "added to reader, a sidecar that also takes audits, rebuilds and fences",
    "rollups": "added to projector, whatever builds rollups: `run` and the `rollup` commands",
}

# CLUSTER, or a database and a collection, "" for all of them.
Resource = tuple[str, ...]
Grant = tuple[Resource, Iterable[str]]

CLUSTER = ()
_UPSERT = ("find", "insert", "update")
_WRITE = (*_UPSERT, "remove")
_RESTORE = ("createCollection", "createIndex")
# Everything works without these, and hosted services withhold them. They give the cluster's id and
# the oplog's headroom.
_OPTIONAL = {
    (CLUSTER, "replSetGetConfig"),
    (CLUSTER, "serverStatus"),
    (("config", "version"), "find"),
    (("local", "oplog.rs"), "collStats"),
}
_ON_SHARDS_ONLY = {(CLUSTER, "inprog")}


class Lack(NamedTuple):
    privilege: str
    is_optional: bool


def roles_of(store: DatabaseStore) -> list[str]:
    """Nothing is written through rollups, so without a catalogue there are fewer."""
    return [it for it in ROLES if isinstance(store, Store) or it not in ("writer", "requester")]


def role_name(store: DatabaseStore, role: str) -> str:
    """Roles with cluster privileges live in `admin`, so the name holds the database's."""
    prefix = store.prefix if isinstance(store, Store) and role != "rollups" else "truetally_"
    return f"{prefix}{store.database.name}_{role}"


def grants(store: DatabaseStore, role: str) -> dict[Resource, set[str]]:
    needed = list(_SHARED[role](store)) if role in _SHARED else []
    if isinstance(store, Store) and role in _FOR_A_CATALOGUE:
        needed += _FOR_A_CATALOGUE[role](store)
    merged: dict[Resource, set[str]] = {}
    for resource, actions in needed:
        merged.setdefault(resource, set()).update(actions)
    return merged


def privileges(store: DatabaseStore, role: str) -> list[Document]:
    return [
        {"resource": _resource(resource), "actions": sorted(actions)}
        for resource, actions in grants(store, role).items()
    ]


def lacking(store: DatabaseStore, role: str, held: list[Document], is_sharded: bool) -> list[Lack]:
    """What `held`, as `connectionStatus` lists it, lacks of the role."""
    optional = _OPTIONAL if is_sharded else _OPTIONAL | _ON_SHARDS_ONLY
    return [
        Lack(f"{action} on {_describe(resource)}", (resource, action) in optional)
        for resource, actions in grants(store, role).items()
        for action in sorted(actions)
        if not any(_covers(it, _resource(resource), action) for it in held)
    ]


def _reader(store: DatabaseStore) -> Iterator[Grant]:
    # MongoDB opens a stream on a database only for a user who may read all of it.
    yield (store.database.name, ""), ("find", "changeStream", "listCollections", "listIndexes")
    # The first two name the cluster. The last finds transactions in progress on its shards.
    yield ("config", "version"), ("find",)
    yield CLUSTER, ("replSetGetConfig", "inprog")


def _lease_holder(store: DatabaseStore) -> Iterator[Grant]:
    yield from _reader(store)
    yield (store.database.name, store.projector.name), (*_WRITE, "createCollection")
    yield ("local", "oplog.rs"), ("collStats",)
    yield CLUSTER, ("serverStatus",)


def _rollups(store: DatabaseStore) -> Iterator[Grant]:
    # Each build has a new collection, and a privilege cannot name a prefix.
    yield (store.database.name, ""), (*_WRITE, *_RESTORE, "dropCollection", "collStats")


def _requester(store: Store) -> Iterator[Grant]:
    yield from _own(store, _UPSERT, "jobs", "operations", "tenants", "ledger")
    yield from _own(store, ("insert",), "mismatches")


def _writer(store: Store) -> Iterator[Grant]:
    yield from _users_data(store, _WRITE)
    yield from _own(store, ("find",), "control", "revisions")
    yield (store.database.name, store.projector.name), ("find",)
    # An operation deletes its plan as it goes, and a failed import all that it recorded.
    yield from _own(store, _WRITE, "ledger", "operations", "tenants")


def _projector(store: Store) -> Iterator[Grant]:
    # It finishes abandoned operations, and sets up again what a drop has removed.
    yield from _users_data(store, (*_WRITE, "createCollection"))
    on_source = (*_RESTORE, "collStats")
    yield (store.database.name, store.source.name), on_source
    yield from _own(store, (*_WRITE, *_RESTORE, "collStats"), *INDEXES)


_SHARED = {"reader": _reader, "projector": _lease_holder, "rollups": _rollups}
_FOR_A_CATALOGUE = {"writer": _writer, "projector": _projector, "requester": _requester}


def _own(store: Store, actions: Iterable[str], *names: str) -> Iterator[Grant]:
    return (((store.database.name, store.prefix + name), actions) for name in names)


def _users_data(store: Store, actions: Iterable[str]) -> Iterator[Grant]:
    if store.catalogue.read_only:
        actions = [it for it in actions if it not in ("insert", "update", "remove")]
    collections = (it for it in (store.source, store.settings) if it is not None)
    return (((store.database.name, it.name), actions) for it in collections)


def _resource(resource: Resource) -> Document:
    return {"db": resource[0], "collection": resource[1]} if resource else {"cluster": True}


def _describe(resource: Resource) -> str:
    return f"{resource[0]}.{resource[1] or '*'}" if resource else "the cluster"


def _covers(held: Document, resource: Document, action: str) -> bool:
    has = held["resource"]
    if not {action, "anyAction"} & set(held["actions"]):
        return False
    if has.get("anyResource") or "cluster" in resource:
        return bool(has.get("anyResource") or has.get("cluster"))
    return all(has.get(part) in ("", resource[part]) for part in ("db", "collection"))
