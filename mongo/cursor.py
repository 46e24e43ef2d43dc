"""One server cursor on a database's changes, which hands out whole cluster times only.

It is a plain command cursor. PyMongo's change stream would resume unasked after an error, perhaps
in the middle of a transaction or on a server restored from a backup, and nothing would show it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import bson
import pymongo
from bson import Int64
from bson.errors import BSONError
from pymongo.database import Database
from pymongo.errors import PyMongoError

from truetally.core.errors import UnsupportedServer
from truetally.core.footprint import CODEC
from truetally.core.times import NEVER, ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.changes import REPLACED, Event
from truetally.mongo.clients import refuse_strict_api
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import is_stream_lost
from truetally.mongo.ids import RAW, exact_id, survives_decoding
from truetally.mongo.queries import SIMPLE, Document
from truetally.mongo.topology import Topology
from truetally.mongo.watches import WRITES, Watch, carried_paths, stages

_BATCH_SIZE = 5_000
_CLOSE_SECONDS = 1.0
_TIMESTAMP_TYPE = "82"


class StreamBroken(Exception):
    """Changes may have been missed, so nothing counted before now can be trusted."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


def token_time(token: Mapping[str, Any]) -> ClusterTime:
    """A resume token starts with its cluster time. Nothing else relies on the layout."""
    data = token.get("_data")
    if not isinstance(data, str) or not data.startswith(_TIMESTAMP_TYPE):
        raise _unknown_layout()
    return int(data[2:18], 16)


def _unknown_layout() -> UnsupportedServer:
    return UnsupportedServer(
        "This server's resume tokens have a layout that this release does not know, so no stored "
        "count can be proved current. Upgrade Truetally."
    )


class Cursor:
    """Every event in (the opening time, `through`] has been handed out, and no other.

    With `with_images`, an event carries its pre-image under "before" and its transaction's
    "session", where it has them.
    """

    def __init__(
        self,
        database: Database[Document],
        topology: Topology,
        watches: Sequence[Watch],
        after: ClusterTime,
        *,
        with_images: bool = False,
    ) -> None:
        refuse_strict_api(database.client)
        self._database = database.with_options(codec_options=RAW)
        self._topology = topology
        self._stages = stages(database.name, watches, with_images)
        self._names = {watch.collection: watch.collection for watch in watches}
        self._carried = {f"carried{n}": path for n, path in enumerate(carried_paths(watches))}
        self._options: Document = {"showExpandedEvents": True}
        if with_images:
            self._options["fullDocumentBeforeChange"] = "whenAvailable"
            self._carried.update(before="before", session="session")
        self._session: Any = None
        self._cursor: Any = None
        self._id = 0
        self._has_timed_out = False
        self._held: list[Event] = []
        self._latest: Document | None = None
        self.through = after
        # Resuming from it skips nothing above `through`.
        self.token: Document | None = None
        self.is_drained = False

    async def open(self) -> None:
        """`after` must be a real past time: the server takes a future one without complaint."""
        start = {**self._options, "startAtOperationTime": to_timestamp(self.through)}
        self._session = self._database.client.start_session(causal_consistency=False)
        try:
            self._cursor = await maybe_await(
                self._database.aggregate(
                    [{"$changeStream": start}, *self._stages],
                    self._session,
                    maxAwaitTimeMS=self._topology.await_ms,
                    batchSize=_BATCH_SIZE,
                    collation=SIMPLE,
                )
            )
        except PyMongoError as error:
            await self.close()
            raise _sorted(error) from error
        self._id = self._cursor.cursor_id

    async def close(self) -> None:
        cursor, session, self._cursor, self._session = self._cursor, self._session, None, None
        with suppress(PyMongoError), pymongo.timeout(_CLOSE_SECONDS):
            if cursor is not None:
                await maybe_await(cursor.close())
            if self._has_timed_out and session is not None:
                # The driver forgets such a cursor, while the server goes on scanning the oplog.
                kill = {"killCursors": "$cmd.aggregate", "cursors": [Int64(self._id)]}
                await maybe_await(self._database.command(kill, session=session))
        with suppress(PyMongoError):
            if session is not None:
                await maybe_await(session.end_session())

    @property
    def is_open(self) -> bool:
        return self._cursor is not None

    @property
    def server_time(self) -> ClusterTime:
        """How far the server had committed when it last replied."""
        return from_timestamp(self._session.operation_time)

    async def poll(self, until: ClusterTime = NEVER, limit: int = _BATCH_SIZE) -> list[Event]:
        """Reads up to `limit` events, until `until` is proved, or until a batch is empty.

        After any exception the cursor is spent.
        """
        try:
            return await self._read(until, limit)
        except PyMongoError as error:
            self._has_timed_out = error.timeout
            raise _sorted(error) from error
        except (BSONError, ValueError, OverflowError, RecursionError) as error:
            # Reading the event again would fail again.
            raise StreamBroken("unreadable-event") from error

    async def _read(self, until: ClusterTime, limit: int) -> list[Event]:
        try_next, held, complete = self._cursor.try_next, self._held, 0
        blocking = isinstance(self._database, Database)
        self.is_drained = False
        for _ in range(limit):
            undecoded = try_next() if blocking else await try_next()
            if undecoded is None:
                complete = len(held) if self._note_drained() else complete
                break
            raw = bson.decode(undecoded.raw, CODEC)
            time = token_time(raw["_id"])
            # A transaction's events share one time, so an event proves only earlier ones.
            if time - 1 > self.through:
                self.through, self.token, complete = time - 1, self._latest, len(held)
            self._latest = raw["_id"]
            if time > self.through:
                held += self._events(time, raw, undecoded)
            if self.through >= until:
                break
        if self.through > from_timestamp(self._session.cluster_time["clusterTime"]):
            raise _unknown_layout()
        self._held = held[complete:]
        return held[:complete]

    def _note_drained(self) -> bool:
        """Returns whether every event read so far is now proved."""
        if not self._cursor.alive:
            # Dropping the database can close a filtered cursor with no event at all.
            raise StreamBroken("source-changed")
        self.is_drained = True
        # PyMongo shows a batch's token only through the change stream that resumes unasked.
        token = self._cursor._post_batch_resume_token
        self._latest = dict(token) if token else None
        time = token_time(self._latest) if self._latest else 0
        if self._topology.is_sharded:
            # Some shard may still hold events of the token's own time.
            if time - 1 <= self.through:
                return False
            self.through, self.token = time - 1, None
        elif time >= self.through:
            self.through, self.token = time, self._latest
        return True

    def _events(self, time: ClusterTime, raw: Document, undecoded: Any) -> list[Event]:
        operation = raw["op"]
        if operation in WRITES:
            carried = None
            if len(raw) > 4:
                carried = {path: raw[name] for name, path in self._carried.items() if name in raw}
            # The watch's own strings, so that a backlog does not hold a copy for each event.
            collection, operation = self._names[raw["coll"]], WRITES[WRITES.index(operation)]
            key = raw["key"]["_id"]
            if not survives_decoding(key):
                key = exact_id(bytes(undecoded["key"].raw), key)
            return [Event(time, collection, operation, key, "moves" in raw, carried)]
        if "coll" not in raw:
            raise StreamBroken("source-changed")
        return [Event(time, name, REPLACED) for name in (raw["coll"], raw.get("to")) if name]


def _sorted(error: PyMongoError) -> Exception:
    return StreamBroken("history-lost") if is_stream_lost(error) else error
