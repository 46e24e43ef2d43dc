"""One change cursor, which hands out events in whole cluster times only."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from time import monotonic
from typing import Any, Literal, NamedTuple

import bson
from bson.errors import BSONError
from pymongo.errors import PyMongoError

from truetally.core.classifier import Image, image_of
from truetally.core.deltas import Change
from truetally.core.footprint import CODEC
from truetally.core.times import NEVER, ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.failures import is_stream_lost
from truetally.mongo.queries import Document
from truetally.store.clock import is_routed
from truetally.store.pipelines import parse_image
from truetally.store.schema import identity, same_identity
from truetally.store.store import Store
from truetally.store.stream_filter import WRITES, pipeline

# With no wait at all, a router answers before its shards have, and is asked again in a spin.
_ROUTER_AWAIT_MS = 2
_BATCH_SIZE = 2_000
_SMALL_FOOTPRINT = 256
_MAX_SEEN = 30_000
_IDENTITY_SECONDS = 5.0


class Signal(NamedTuple):
    """An event other than a change of the source.

    `tenant`: its settings or control document changed. `fleet`: a switch or the build changed.
    `fold`: its rows were folded through `value`. `entry`: the ledger gained the id `value`.
    """

    time: ClusterTime
    kind: Literal["tenant", "fleet", "fold", "entry"]
    tenant: str = ""
    value: Any = None


Event = Change | Signal


class _ChangeInTransaction(Change):
    transaction: Hashable


class _SignalInTransaction(Signal):
    transaction: Hashable


def transaction_of(event: Event) -> Hashable:
    """None outside a transaction, and on a replica set, where its time names the transaction."""
    return getattr(event, "transaction", None)


def exact_id(value: object) -> bytes:
    """A key for any BSON value."""
    return bson.encode({"": value}, codec_options=CODEC)


class StreamBroken(Exception):
    """Changes may have been missed, so nothing counted before now can be trusted."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause


def token_time(token: Mapping[str, Any]) -> ClusterTime:
    """Bytes 1 to 8 of a resume token are its cluster time. Nothing else relies on the layout."""
    return int(token["_data"][2:18], 16)


def weight(event: Event) -> int:
    """Roughly the bytes of memory that it holds."""
    if isinstance(event, Signal):
        return 200
    _, before, after, _ = event
    return 450 + (len(before.footprint) if before else 0) + (len(after.footprint) if after else 0)


class Cursor:
    """Every event in (the opening time, `through`] has been handed out, and no other."""

    def __init__(self, store: Store, after: ClusterTime, *, folding: bool = False) -> None:
        self._store = store
        self._folding = folding
        self._source = store.source.name
        self._session: Any = None
        self._stream: Any = None
        self._held: list[Event] = []
        self._fragments: Document = {}
        self._seen: dict[Any, Any] = {}
        self._latest: Document | None = None
        self.through = after
        # Resuming from it skips nothing above `through`.
        self.token: Document | None = None
        self.is_drained = False
        self.is_routed = False
        self._identified_at = monotonic()

    async def open(self, token: Document | None = None, await_ms: int = 0) -> None:
        """`after` must be a real past time: the server takes a future one without complaint."""
        start: Document = {"start_at_operation_time": to_timestamp(self.through)}
        self.is_routed = await is_routed(self._store)
        if self.is_routed:
            await_ms = max(await_ms, _ROUTER_AWAIT_MS)
        self._session = self._store.client.start_session(causal_consistency=False)
        self.token = token
        try:
            self._stream = await maybe_await(
                self._store.database.watch(
                    pipeline(self._store, self._folding, self.is_routed),
                    full_document="whenAvailable",
                    full_document_before_change="whenAvailable",
                    show_expanded_events=True,
                    max_await_time_ms=await_ms,
                    batch_size=_BATCH_SIZE,
                    session=self._session,
                    **({"resume_after": token} if token else start),
                )
            )
        except PyMongoError as error:
            await self.close()
            raise _sorted(error) from error

    async def close(self) -> None:
        with suppress(PyMongoError):
            if self._stream is not None:
                await maybe_await(self._stream.close())
            if self._session is not None:
                await maybe_await(self._session.end_session())
        self._stream = self._session = None

    @property
    def server_time(self) -> ClusterTime:
        """How far the server had committed when it last replied."""
        return from_timestamp(self._session.operation_time)

    async def poll(self, until: ClusterTime = NEVER, limit: int = _BATCH_SIZE) -> list[Event]:
        """Reads up to `limit` events, until `until` is proved, or until a batch is empty.

        After any exception the cursor is spent: open another at the last `through` you used.
        """
        stream, blocking = self._stream, self._store.driver.blocking
        held, complete = self._held, 0
        self.is_drained = False
        try:
            for _ in range(limit):
                raw = stream.try_next() if blocking else await stream.try_next()
                if raw is None:
                    if self._note_drained():
                        complete = len(held)
                    break
                time = token_time(raw["_id"])
                # A transaction's events share one time, so an event proves only earlier ones.
                if time - 1 > self.through:
                    self.through, self.token, complete = time - 1, self._latest, len(held)
                self._latest = raw["_id"]
                if time > self.through and (event := self._parse(time, raw)):
                    held.append(event)
                if self.through >= until:
                    break
        except PyMongoError as error:
            raise _sorted(error) from error
        except (BSONError, ValueError, OverflowError, RecursionError) as error:
            # Reading the event again would fail again.
            raise StreamBroken("unreadable-event") from error
        self._held = held[complete:]
        return held[:complete]

    async def require_identity(self, expected: Document | None) -> None:
        """Call often, on shards: `movePrimary` can replace our collections with no event."""
        if monotonic() > self._identified_at + _IDENTITY_SECONDS:
            if not same_identity(expected, await identity(self._store)):
                raise StreamBroken("source-changed")
            self._identified_at = monotonic()

    def _note_drained(self) -> bool:
        """Returns whether every event read so far is now proved."""
        if not self._stream.alive:
            # Dropping the database can close a filtered cursor with no event at all.
            raise StreamBroken("source-changed")
        self.is_drained = True
        self._latest = self._stream.resume_token
        time = token_time(self._latest) if self._latest else 0
        if self.is_routed:
            # Some shard may still hold events of the token's own time.
            if time - 1 <= self.through:
                return False
            self.through, self.token = time - 1, None
        elif time >= self.through:
            self.through, self.token = time, self._latest
        return True

    def _parse(self, time: ClusterTime, raw: Document) -> Event | None:
        if split := raw.get("splitEvent"):
            self._fragments.update(raw)
            if split["fragment"] < split["of"]:
                return None
            raw, self._fragments = self._fragments, {}
        operation = raw["op"]
        if operation not in WRITES:
            raise StreamBroken("source-changed")
        if raw["coll"] != self._source:
            signal = self._signal(time, raw)
            return _in_transaction(signal, raw) if signal and "txn" in raw else signal
        before, after = raw.get("before"), raw.get("after")
        if (before is None and operation != "insert") or (after is None and operation != "delete"):
            raise StreamBroken("image-missing")
        catalogue = self._store.catalogue
        old = parse_image(catalogue, before)
        new = (image_of if operation == "update" else parse_image)(catalogue, after)
        if old == new:
            return None
        change = Change(time, old and self._shared(old), new and self._shared(new), raw["id"])
        return _in_transaction(change, raw) if "txn" in raw else change

    def _shared(self, image: Image) -> Image:
        """Most footprints recur, so a backlog held in memory keeps one copy of each."""
        tenant, partition, footprint = image
        if len(footprint) > _SMALL_FOOTPRINT:
            return image
        if len(self._seen) > _MAX_SEEN:
            self._seen.clear()
        seen = self._seen.setdefault
        return Image(seen(tenant, tenant), partition, seen(footprint, footprint))

    def _signal(self, time: ClusterTime, raw: Document) -> Signal | None:
        store, collection, key = self._store, raw["coll"], raw["id"]
        if collection == store.rows.name:
            raise StreamBroken("rows-restored")
        if collection == store.ledger.name:
            return Signal(time, "entry", value=key)
        if collection == store.control.name:
            return Signal(time, "fleet")
        if collection == store.revisions.name:
            folded = from_timestamp(raw.get("folded"))
            return Signal(time, "fold", key, folded) if folded else None
        tenant = key if collection == store.tenants.name else store.catalogue.tenant.of(key)
        return Signal(time, "tenant", tenant) if isinstance(tenant, str) else None


def _in_transaction(event: Event, raw: Document) -> Event:
    marked: Any = _ChangeInTransaction if isinstance(event, Change) else _SignalInTransaction
    result: _ChangeInTransaction | _SignalInTransaction = marked(*event)
    result.transaction = exact_id(raw["txn"])
    return result


def _sorted(error: PyMongoError) -> Exception:
    return StreamBroken("history-lost") if is_stream_lost(error) else error
