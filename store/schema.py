"""The collections and indexes of format version 1, and how they are created."""

from contextlib import suppress

from pymongo.errors import DuplicateKeyError, OperationFailure

from truetally.core.errors import (
    InvalidConfiguration,
    NotInitialised,
    UnsupportedFormat,
    UnsupportedServer,
)
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import NEEDS_REPLICA_SET, Code, is_denied
from truetally.mongo.queries import SIMPLE, Document, listed
from truetally.store.clock import is_sharded
from truetally.store.store import Store

FORMAT_VERSION = 1
WIRE_VERSION_OF_7_0 = 21
_IMAGES = "changeStreamPreAndPostImages"
_DAY = 24 * 3600

# Our collections, without their prefix, and the indexes of each.
INDEXES: dict[str, list[Document]] = {
    "control": [],
    "tenants": [],
    "revisions": [{"name": "audits", "key": {"audited_at": 1}}],
    "rows": [],
    "leases": [],
    "ledger": [
        {"name": "by_tenant", "key": {"tenants": 1, "recorded_at": 1}},
        {"name": "pending", "key": {"pending": 1}, "sparse": True},
    ],
    "jobs": [
        {"name": "queue", "key": {"state": 1, "created_at": 1}},
        {"name": "expiry", "key": {"finished_at": 1}, "expireAfterSeconds": 7 * _DAY},
    ],
    "operations": [
        {"name": "by_state", "key": {"state": 1, "tenant": 1}},
        {"name": "by_tenant", "key": {"tenant": 1, "created_at": 1}},
        {"name": "expiry", "key": {"finished_at": 1}, "expireAfterSeconds": 90 * _DAY},
    ],
    "checkpoints": [{"name": "by_tenant", "key": {"tenant": 1, "as_of": 1}}],
    "checkpoint_pages": [{"name": "by_tenant", "key": {"tenant": 1}}],
    "mismatches": [{"name": "expiry", "key": {"found_at": 1}, "expireAfterSeconds": 90 * _DAY}],
}


def control_documents(store: Store) -> list[Document]:
    return [
        {"_id": "switches", "mode_epoch": 0},
        {"_id": "build", "definitions": {}, "eras": {}},
        {"_id": "position", "time": None, "generation": 0},
        {"_id": "format", "version": FORMAT_VERSION, "catalogue": store.catalogue.name},
    ]


def source_index(store: Store) -> Document:
    paths = filter(None, (store.catalogue.tenant.path, store.catalogue.partition))
    return {"name": store.prefix + "tenant", "key": dict.fromkeys(paths, 1), "collation": SIMPLE}


def wanted_indexes(store: Store) -> dict[str, list[Document]]:
    """Every collection that must exist, by its full name."""
    wanted = {store.prefix + name: indexes for name, indexes in INDEXES.items()}
    wanted[store.source.name] = [source_index(store)]
    if store.settings is not None:
        wanted[store.settings.name] = []
    return wanted


def installation(store: Store, owns_images: bool) -> Document:
    """The control document that says what `uninstall` may take from the source."""
    return {
        "_id": "installed",
        "source": store.source.name,
        "indexes": [source_index(store)["name"]],
        "owns_images": owns_images,
    }


def images_command(store: Store, enabled: bool = True) -> Document:
    return {"collMod": store.source.name, _IMAGES: {"enabled": enabled}}


def has_images(collection: Document | None) -> bool:
    return bool(collection and collection["options"].get(_IMAGES, {}).get("enabled"))


def check_format(store: Store, stamp: Document | None) -> None:
    if stamp is None:
        raise NotInitialised(
            f"The database {store.database.name!r} is not set up for the catalogue "
            f"{store.catalogue.name!r}. Run `truetally init`."
        )
    if stamp.get("version") != FORMAT_VERSION:
        raise UnsupportedFormat(
            f"The stored format is version {stamp.get('version')}, and this release reads "
            f"version {FORMAT_VERSION}. Upgrade Truetally."
        )
    if stamp.get("catalogue") != store.catalogue.name:
        raise InvalidConfiguration(
            f"The collections {store.prefix}* belong to the catalogue {stamp.get('catalogue')!r}. "
            "Pass that catalogue, or choose another TRUETALLY_PREFIX."
        )


async def require_format(store: Store) -> None:
    stamp = await maybe_await(store.control.find_one({"_id": "format"}))
    if stamp is None:
        await check_server(store)
    check_format(store, stamp)


async def check_server(store: Store) -> None:
    hello = await maybe_await(store.database.command("hello"))
    if "setName" not in hello and hello.get("msg") != "isdbgrid":
        raise UnsupportedServer(NEEDS_REPLICA_SET)
    if hello["maxWireVersion"] < WIRE_VERSION_OF_7_0:
        raise UnsupportedServer("Truetally needs MongoDB 7.0 or later. Upgrade the server.")


async def collections(store: Store) -> dict[str, Document]:
    """The server's description of each collection that we use and that exists."""
    names = list(wanted_indexes(store))
    found = await listed(store.database.list_collections(filter={"name": {"$in": names}}))
    return {collection["name"]: collection for collection in found}


async def missing_setup(store: Store) -> list[Document]:
    """The commands that `initialise` would run, in order."""
    existing = await collections(store)
    source = existing.get(store.source.name)
    if source and source["type"] != "collection":
        raise UnsupportedServer(
            f"{store.source.name} is a {source['type']}, which has no change stream. "
            "Point the catalogue at a plain collection."
        )
    wanted = wanted_indexes(store)
    commands: list[Document] = [{"create": name} for name in wanted if name not in existing]
    if not has_images(source):
        commands.append(images_command(store))
    for name, indexes in wanted.items():
        have = []
        if indexes and name in existing:
            have = await listed(store.database[name].list_indexes())
        if lacking := [index for index in indexes if not any(_serves(it, index) for it in have)]:
            commands.append({"createIndexes": name, "indexes": lacking})
    return commands


def describe_command(command: Document) -> str:
    """What a command of `missing_setup` adds, for people."""
    if "create" in command:
        return f"the collection {command['create']}"
    if "collMod" in command:
        return f"pre- and post-images on {command['collMod']}"
    names = " and ".join(index["name"] for index in command["indexes"])
    return f"the index {names} on {command['createIndexes']}"


def _serves(have: Document, wanted: Document) -> bool:
    if have["name"] == wanted["name"]:
        return True
    same_keys = list(have["key"].items())[: len(wanted["key"])] == list(wanted["key"].items())
    return same_keys and not {"collation", "partialFilterExpression"} & set(have)


async def initialise(store: Store) -> list[Document]:
    """Creates whatever is missing, and returns the commands that it ran."""
    await check_server(store)
    stamp = await maybe_await(store.control.find_one({"_id": "format"}))
    if stamp is not None:
        check_format(store, stamp)
    commands = await missing_setup(store)
    with suppress(DuplicateKeyError):
        await maybe_await(
            store.control.insert_one(installation(store, images_command(store) in commands))
        )
    for command in commands:
        try:
            await maybe_await(
                store.database.command({**command, "writeConcern": {"w": "majority"}})
            )
        except OperationFailure as error:
            if error.code != Code.NAMESPACE_EXISTS:
                raise
    for document in control_documents(store):
        with suppress(DuplicateKeyError):
            await maybe_await(store.control.insert_one(document))
    return commands


async def identity(store: Store) -> Document:
    """What a position is valid for: these very collections, in this very cluster."""
    existing = await collections(store)
    pinned = {"source": store.source, "rows": store.rows, "tenants": store.tenants}
    facts = {
        role: existing.get(collection.name, {}).get("info", {}).get("uuid")
        for role, collection in pinned.items()
    }
    return {**facts, "cluster": await _cluster_id(store)}


def same_identity(one: Document | None, other: Document | None) -> bool:
    if not one or not other:
        return False
    # A user who may not ask for the cluster's id is held to the collections' UUIDs.
    ignored = None if one["cluster"] and other["cluster"] else "cluster"
    return all(one[role] == other.get(role) for role in one if role != ignored)


async def _cluster_id(store: Store) -> object:
    try:
        if is_sharded(store):
            return (await maybe_await(store.client["config"]["version"].find_one()))["clusterId"]
        reply = await maybe_await(store.client.admin.command("replSetGetConfig"))
        return reply["config"]["settings"]["replicaSetId"]
    except OperationFailure as error:
        if is_denied(error):
            return None
        raise
