"""What "now" means: a real cluster time at or after every write acknowledged so far."""

from weakref import WeakKeyDictionary

from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.driver import maybe_await
from truetally.store import shards
from truetally.store.store import Store

_CONFIRM_MS = 5_000
_ROUTED: WeakKeyDictionary[Store, bool] = WeakKeyDictionary()


async def is_routed(store: Store) -> bool:
    """Whether this is a sharded cluster. Unlike `is_sharded`, right before any contact too."""
    if store not in _ROUTED:
        hello = await maybe_await(store.database.command("hello"))
        _ROUTED[store] = hello.get("msg") == "isdbgrid"
    return _ROUTED[store]


def is_sharded(store: Store) -> bool:
    """As far as the driver knows: ask just after a call that succeeded."""
    servers = store.client.topology_description.server_descriptions().values()
    return any(server.server_type_name in ("Mongos", "LoadBalancer") for server in servers)


def is_sole_member(store: Store) -> bool:
    """With one member, no other primary can have acknowledged a write."""
    servers = store.client.topology_description.server_descriptions().values()
    return all(len(server.all_hosts) == 1 for server in servers)


async def now(store: Store) -> ClusterTime:
    """Taken outside any transaction: inside one, a snapshot can be ahead of the stream."""
    find = {"find": store.control.name, "filter": {"_id": "format"}, "singleBatch": True}
    if is_sole_member(store):
        reply = await maybe_await(
            store.database.command({**find, "readConcern": {"level": "snapshot"}})
        )
        # A collection that is missing has no snapshot.
        return from_timestamp(reply["cursor"].get("atClusterTime") or reply["operationTime"])
    if await is_routed(store):
        return await shards.barrier(store)
    # A deposed primary serves majority reads until it notices. It cannot serve this one.
    confirmed = {**find, "readConcern": {"level": "linearizable"}, "maxTimeMS": _CONFIRM_MS}
    return from_timestamp((await maybe_await(store.database.command(confirmed)))["operationTime"])
