"""The least that each kind of process must be allowed."""

from collections.abc import Iterable, Iterator

from truetally.mongo.queries import Document
from truetally.store.schema import INDEXES
from truetally.store.store import Store

ROLES = {
    "writer": "applications that use the hook or run fenced operations",
    "projector": "`truetally run`, and an operator's commands other than init and uninstall",
    "reader": "the reader library, and a sidecar that only answers queries",
    "requester": "added to reader, a sidecar that also takes audits, rebuilds and fences",
}

# (resource, actions). A resource is CLUSTER, or a database and a collection, "" for all of them.
Grant = tuple[tuple[str, ...], Iterable[str]]

CLUSTER = ()
_UPSERT = ("find", "insert", "update")
_WRITE = (*_UPSERT, "remove")
_RESTORE = ("createCollection", "createIndex")


def role_name(store: Store, role: str) -> str:
    """Roles with cluster privileges live in `admin`, so the name holds the database's."""
    return f"{store.prefix}{store.database.name}_{role}"


def privileges(store: Store, role: str) -> list[Document]:
    grants = {
        "writer": _writer,
        "projector": _projector,
        "reader": _reader,
        "requester": _requester,
    }
    merged: dict[tuple[str, ...], set[str]] = {}
    for resource, actions in grants[role](store):
        merged.setdefault(resource, set()).update(actions)
    return [
        {"resource": _resource(resource), "actions": sorted(actions)}
        for resource, actions in merged.items()
    ]


def lacking(store: Store, role: str, held: list[Document]) -> list[str]:
    """What `held`, as `connectionStatus` lists it, lacks of the role."""
    return [
        f"{action} on {_describe(needed['resource'])}"
        for needed in privileges(store, role)
        for action in needed["actions"]
        if not any(_covers(it, needed["resource"], action) for it in held)
    ]


def _reader(store: Store) -> Iterator[Grant]:
    # MongoDB opens a stream on a database only for a user who may read all of it.
    yield (store.database.name, ""), ("find", "changeStream", "listCollections", "listIndexes")
    # The first two name the cluster. The last finds transactions in progress on its shards.
    yield ("config", "version"), ("find",)
    yield CLUSTER, ("replSetGetConfig", "inprog")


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
    yield from _reader(store)
    # It finishes abandoned operations, and sets up again what a drop has removed.
    yield from _users_data(store, (*_WRITE, "createCollection"))
    on_source = (*_RESTORE, "collStats")
    yield (store.database.name, store.source.name), on_source
    yield from _own(store, (*_WRITE, *_RESTORE, "collStats"), *INDEXES)
    yield (store.database.name, store.projector.name), (*_WRITE, "createCollection")
    yield ("local", "oplog.rs"), ("collStats",)
    yield CLUSTER, ("serverStatus",)


def _own(store: Store, actions: Iterable[str], *names: str) -> Iterator[Grant]:
    return (((store.database.name, store.prefix + name), actions) for name in names)


def _users_data(store: Store, actions: Iterable[str]) -> Iterator[Grant]:
    if store.catalogue.read_only:
        actions = [it for it in actions if it not in ("insert", "update", "remove")]
    collections = (it for it in (store.source, store.settings) if it is not None)
    return (((store.database.name, it.name), actions) for it in collections)


def _resource(resource: tuple[str, ...]) -> Document:
    return {"db": resource[0], "collection": resource[1]} if resource else {"cluster": True}


def _describe(resource: Document) -> str:
    if "cluster" in resource:
        return "the cluster"
    return f"{resource['db']}.{resource['collection'] or '*'}"


def _covers(held: Document, resource: Document, action: str) -> bool:
    has = held["resource"]
    if not {action, "anyAction"} & set(held["actions"]):
        return False
    if has.get("anyResource") or "cluster" in resource:
        return bool(has.get("anyResource") or has.get("cluster"))
    return all(has.get(part) in ("", resource[part]) for part in ("db", "collection"))
