"""The collections and indexes of the stored format, and how they are created."""

from contextlib import suppress

from pymongo.errors import DuplicateKeyError, OperationFailure

from truetally.core.errors import (
    UnsupportedServer,
)
from truetally.core.tenant import NoTenant
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import NEEDS_REPLICA_SET, Code
from truetally.mongo.queries import SIMPLE, Document, listed
from truetally.store.control import FORMAT_VERSION, check_format, read_stamp
from truetally.store.store import DatabaseStore, Store

WIRE_VERSION_OF_7_0 = 21
_DAY = 24 * 3600
# By default an index build waits for every voting member, and so for one that is down.
COMMIT_QUORUM: Document = {"commitQuorum": "majority"}

# Our collections, without their prefix, and the indexes of each.
INDEXES: dict[str, list[Document]] = {
    "control": [],
    "tenants": [],
    "revisions": [{"name": "audits", "key": {"audited_at": 1}}],
    "rows": [],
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
        {"_id": "format", "version": FORMAT_VERSION, "catalogue": store.catalogue.name},
    ]


def source_indexes(store: Store) -> list[Document]:
    """Two, since an index over both fields would refuse a document with an array in each."""
    catalogue, keys = store.catalogue, {}
    if not isinstance(catalogue.tenant, NoTenant):
        keys["by_tenant"] = {catalogue.tenant.path: 1, "_id": 1}
    # Only operations look documents up by their partition.
    if catalogue.partition and not catalogue.read_only:
        keys["by_partition"] = {catalogue.partition: 1}
    return [
        {"name": store.prefix + it, "key": key, "collation": SIMPLE} for it, key in keys.items()
    ]


def wanted_indexes(store: Store) -> dict[str, list[Document]]:
    """Every collection that must exist, by its full name."""
    wanted = {store.prefix + name: indexes for name, indexes in INDEXES.items()}
    wanted[store.projector.name] = []
    wanted[store.source.name] = source_indexes(store)
    if store.settings is not None:
        wanted[store.settings.name] = []
    return wanted


def installation(store: Store) -> Document:
    """The control document that says what `uninstall` may take from the source."""
    names = [index["name"] for index in source_indexes(store)]
    return {"_id": "installed", "source": store.source.name, "indexes": names}


async def require_format(store: Store) -> None:
    stamp = await read_stamp(store)
    if stamp is None:
        await check_server(store)
    check_format(store, stamp)


async def check_server(store: DatabaseStore) -> None:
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
    stamp = await read_stamp(store)
    if stamp is not None:
        check_format(store, stamp)
    commands = await missing_setup(store)
    with suppress(DuplicateKeyError):
        await maybe_await(store.control.insert_one(installation(store)))
    if commands:
        # An index build waits for a majority without limit. With none, this fails in time.
        stamping = {"$currentDate": {"changed_at": True}}
        await maybe_await(store.control.update_one({"_id": "installed"}, stamping))
    concern = {"writeConcern": store.database.write_concern.document}
    for command in commands:
        quorum = COMMIT_QUORUM if "createIndexes" in command else {}
        try:
            await maybe_await(store.database.command({**command, **quorum, **concern}))
        except OperationFailure as error:
            if error.code != Code.NAMESPACE_EXISTS:
                raise
    for document in control_documents(store):
        with suppress(DuplicateKeyError):
            await maybe_await(store.control.insert_one(document))
    return commands
