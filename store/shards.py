"""Time on a sharded cluster, where each shard has an oplog and a pace of its own.

Nothing here needs a write privilege. The servers write the no-ops that move their oplogs on.
"""

import time
from contextlib import suppress
from typing import Any, NamedTuple

from pymongo import ReadPreference, WriteConcern
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed
from truetally.store.store import Store

_CONFIRM_MS = 5_000
_LOCAL = ReadConcern("local")
_MAJORITY = WriteConcern("majority", wtimeout=_CONFIRM_MS)
_PRIMARY = ReadPreference.PRIMARY
_BARRIER_TRIES = 5
# Goes to every shard that holds a part of the collection, and reads no document there.
_NOTHING = {"hint": {"_id": 1}, "max": {"_id": None}, "limit": 1, "maxTimeMS": _CONFIRM_MS}

_COORDINATOR = "twoPhaseCommitCoordinator"
# A listing can miss a participant as it wakes to commit, and a coordinator during its failover.
_COMMITTING: list[Document] = [
    {"$currentOp": {"allUsers": True, "idleSessions": True}},
    {
        "$match": {
            "$or": [
                {"transaction.timePreparedMicros": {"$exists": True}},
                {f"{_COORDINATOR}.state": {"$exists": True, "$ne": "inactive"}},
            ]
        }
    },
    {
        "$project": {
            "session": {"$ifNull": [f"${_COORDINATOR}.lsid.id", "$lsid.id"]},
            "number": {
                "$ifNull": [f"${_COORDINATOR}.txnNumber", "$transaction.parameters.txnNumber"]
            },
        }
    },
]


class Window(NamedTuple):
    """Every event of every transaction that a snapshot at `at` sees is at or before `horizon`."""

    at: ClusterTime
    horizon: ClusterTime


async def barrier(store: Store) -> ClusterTime:
    """A time at or after every write acknowledged so far, by any shard through any router.

    Committing a read-only transaction makes each shard in it write a no-op and wait for a
    majority, which a deposed primary cannot get. A linearizable read does the same, but does not
    hurry the journal.
    """
    return await _write_no_ops(store, [store.control, store.tenants, store.settings, store.source])


async def _write_no_ops(store: Store, collections: list[Any]) -> ClusterTime:
    names = [collection.name for collection in collections if collection is not None]
    for attempt in range(1, _BARRIER_TRIES):
        try:
            return await _commit_nothing(store, names)
        except PyMongoError as error:
            if error.timeout or not error.has_error_label("TransientTransactionError"):
                raise
        await store.driver.sleep(0.02 * attempt)
    return await _commit_nothing(store, names)


async def _commit_nothing(store: Store, names: list[str]) -> ClusterTime:
    session = store.client.start_session(causal_consistency=False)
    try:
        await maybe_await(session.start_transaction(_LOCAL, _MAJORITY, _PRIMARY))
        for name in names:
            await maybe_await(store.database.command({"find": name, **_NOTHING}, session=session))
        await maybe_await(session.commit_transaction())
        # Each shard's no-op is later than all that the shard had acknowledged.
        return _time_of(session) - 1
    finally:
        with suppress(PyMongoError):
            await maybe_await(session.end_session())


async def settle(store: Store, deadline: float) -> Window | None:
    """A window that begins now and that a change stream can be read through without delay.

    None if some transaction is still between its two phases at the `time.monotonic` deadline.
    """
    at = await barrier(store)
    session = store.client.start_session(causal_consistency=False)
    try:
        # The request tells each shard the time, so whatever prepares later commits after `at`.
        waiting = await _committing(store, session)
        while waiting and time.monotonic() < deadline:
            await store.driver.sleep(0.002)
            waiting &= await _committing(store, session)
        horizon = max(at, _time_of(session))
    finally:
        await maybe_await(session.end_session())
    await _move_oplogs_past(store, horizon)
    return None if waiting else Window(at, horizon)


async def _committing(store: Store, session: Session) -> set[str]:
    found = await listed(_admin(store).aggregate(_COMMITTING, session, maxTimeMS=_CONFIRM_MS))
    return {repr((it.get("session"), it.get("number"))) for it in found}


async def _move_oplogs_past(store: Store, passed: ClusterTime) -> None:
    """The router's stream waits for every shard and the config server, however idle they are."""
    await _write_no_ops(store, [store.control, store.source])
    # A server whose oplog is short of a read's time writes a no-op before it answers.
    after = {"afterClusterTime": to_timestamp(passed + 1)}
    everywhere: list[Document] = [{"$currentOp": {"allUsers": True}}, {"$count": "operations"}]
    await listed(_admin(store).aggregate(everywhere, readConcern=after, maxTimeMS=_CONFIRM_MS))
    find = {"find": "version", "readConcern": {"level": "majority", **after}}
    await maybe_await(store.client["config"].command({**find, "maxTimeMS": _CONFIRM_MS}))


def _admin(store: Store) -> Any:
    return store.client.get_database("admin", store.database.codec_options, _PRIMARY, None, _LOCAL)


def _time_of(session: Session) -> ClusterTime:
    return from_timestamp(session.cluster_time["clusterTime"])
