"""The time on a sharded cluster, where each shard has an oplog and a pace of its own.

A transaction across shards is visible to snapshots from its commit timestamp, but its events on
each shard carry the later time at which that shard committed. Hence a window's horizon.

Nothing here needs a write privilege. The servers write the no-ops that move their oplogs on.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pymongo import ReadPreference, WriteConcern
from pymongo.database import Database
from pymongo.errors import PyMongoError
from pymongo.read_concern import ReadConcern

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.failures import is_denied, is_no_collection, is_transient
from truetally.mongo.queries import Document, Session, listed
from truetally.mongo.retry import retrying
from truetally.mongo.topology.interface import Window

_CONFIRM_MS = 5_000
_LOCAL = ReadConcern("local")
_MAJORITY = WriteConcern("majority", wtimeout=_CONFIRM_MS)
_PRIMARY = ReadPreference.PRIMARY
_RETRY_SECONDS = 1.0
_COMMITS_SECONDS = 2.0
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


class Shards:
    is_sharded = True
    # With no wait at all, a router answers before its shards have, and is asked again in a spin.
    await_ms = 2
    poll_seconds = 0.25

    def __init__(self, database: Database[Document], driver: Driver) -> None:
        self._database = database
        self._driver = driver
        self._client = client = database.client
        self._admin = client.get_database("admin", database.codec_options, _PRIMARY, None, _LOCAL)

    async def now(self, collections: Sequence[str]) -> ClusterTime:
        """It also waits a little for the two-phase commits under way.

        A snapshot's `getMore` passes over a prepared transaction instead of waiting for it (seen
        on 8.0), so until they end, two scans at this time can differ.
        """
        at = await self._acknowledged(collections)
        try:
            await self._await_commits(time.monotonic() + _COMMITS_SECONDS)
        except PyMongoError as error:
            if not is_denied(error):
                raise
        return at

    async def window(self, collections: Sequence[str], deadline: float) -> Window | None:
        """Waits for the two-phase commits under way, and lets a stream reach the horizon."""
        try:
            at = await self._acknowledged(collections)
        except PyMongoError as error:
            if not is_no_collection(error):
                raise
            collections = await self._without_views(collections)
            at = await self._acknowledged(collections)
        have_ended, reached = await self._await_commits(deadline)
        horizon = max(at, reached)
        await self._move_oplogs_past(collections, horizon)
        return Window(at, horizon) if have_ended else None

    async def cluster_id(self) -> object:
        version = self._client.get_database("config", read_preference=_PRIMARY)["version"]
        return (await maybe_await(version.find_one()))["clusterId"]

    async def _acknowledged(self, collections: Sequence[str]) -> ClusterTime:
        """Commits a read-only transaction over the collections.

        Each shard in it writes a no-op and waits for a majority, which a deposed primary cannot
        get. A linearizable read does the same, but does not hurry the journal.
        """
        return await retrying(
            self._driver,
            partial(self._commit_nothing, collections),
            lambda error: is_transient(error) and not error.timeout,
            _RETRY_SECONDS,
        )

    async def _await_commits(self, deadline: float) -> tuple[bool, ClusterTime]:
        """Whether those that were under way have ended, and the time by then."""
        session: Session = self._client.start_session(causal_consistency=False)
        try:
            # The request tells each shard the time, so whatever prepares later commits after it.
            waiting = await self._committing(session)
            while waiting and time.monotonic() < deadline:
                await self._driver.sleep(0.002)
                waiting &= await self._committing(session)
            return not waiting, _time_of(session)
        finally:
            await maybe_await(session.end_session())

    async def _without_views(self, names: Sequence[str]) -> list[str]:
        """One that has taken a watched name has no events, and must not stop the others'."""
        others = {"type": {"$ne": "collection"}}
        views = await listed(
            self._database.list_collections(
                filter=others, nameOnly=True, authorizedCollections=True
            )
        )
        return [name for name in names if all(view["name"] != name for view in views)]

    async def _commit_nothing(self, collections: Sequence[str]) -> ClusterTime:
        session: Session = self._client.start_session(causal_consistency=False)
        try:
            await maybe_await(session.start_transaction(_LOCAL, _MAJORITY, _PRIMARY))
            for name in collections:
                await maybe_await(
                    self._database.command({"find": name, **_NOTHING}, session=session)
                )
            await maybe_await(session.commit_transaction())
            # Each shard's no-op is later than all that the shard had acknowledged.
            return _time_of(session) - 1
        finally:
            with suppress(PyMongoError):
                await maybe_await(session.end_session())

    async def _committing(self, session: Session) -> set[str]:
        found = await listed(self._admin.aggregate(_COMMITTING, session, maxTimeMS=_CONFIRM_MS))
        return {repr((it.get("session"), it.get("number"))) for it in found}

    async def _move_oplogs_past(self, collections: Sequence[str], passed: ClusterTime) -> None:
        """The router's stream waits for every shard and the config server, however idle."""
        await self._acknowledged(collections)
        # A server whose oplog is short of a read's time writes a no-op before it answers.
        after = {"afterClusterTime": to_timestamp(passed + 1)}
        everywhere: list[Document] = [{"$currentOp": {"allUsers": True}}, {"$count": "operations"}]
        await listed(self._admin.aggregate(everywhere, readConcern=after, maxTimeMS=_CONFIRM_MS))
        find = {"find": "version", "readConcern": {"level": "majority", **after}}
        await maybe_await(self._client["config"].command({**find, "maxTimeMS": _CONFIRM_MS}))


def _time_of(session: Session) -> ClusterTime:
    return from_timestamp(session.cluster_time["clusterTime"])
