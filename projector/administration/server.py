"""Facts about the server that a user may be refused. Each is None where it cannot be known."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from pymongo import ReadPreference
from pymongo.errors import OperationFailure

from truetally.core.times import SECOND, ClusterTime
from truetally.mongo.queries import Document
from truetally.store.store import DatabaseStore, Store

# The server trims the oplog in steps, so a full one can be somewhat below its limit.
_FULL = 0.8


def if_permitted[T](ask: Callable[[], T]) -> T | None:
    """Hosted services and routers refuse with codes of their own, so any refusal counts."""
    try:
        return ask()
    except OperationFailure:
        return None


def wall_clock(store: DatabaseStore) -> float:
    """The server's own, since cluster times are made from it."""
    local: datetime = store.database.command("hello")["localTime"]
    return local.replace(tzinfo=UTC).timestamp()


def server_status(store: DatabaseStore, section: str) -> Document:
    reply = if_permitted(lambda: store.client.admin.command("serverStatus", **{section: 1}))
    found: Document = (reply or {}).get(section, {})
    return found


def has_images(store: Store) -> bool:
    """Whether an operator keeps pre-images of the source."""
    found = store.database.list_collections(filter={"name": store.source.name})
    return any(it["options"].get("changeStreamPreAndPostImages", {}).get("enabled") for it in found)


def storage_stats(store: DatabaseStore, name: str, database: str | None = None) -> Document | None:
    """`count`, `size` and `maxSize`, and `disk` with the indexes, summed over the shards."""
    # The client's own read preference could send this to a secondary, or find none.
    place = store.client.get_database(database or store.database.name)
    collection = place.get_collection(name, read_preference=ReadPreference.PRIMARY)
    fields = {it: {"$sum": f"$storageStats.{it}"} for it in ("count", "size", "maxSize")}
    pipeline: list[Document] = [
        {"$collStats": {"storageStats": {}}},
        {"$group": {"_id": None, **fields, "disk": {"$sum": "$storageStats.totalSize"}}},
    ]
    # $collStats takes no other read concern.
    options: Document = {"readConcern": {"level": "local"}}
    return if_permitted(lambda: next(collection.aggregate(pipeline, **options), None))


class Oplog(NamedTuple):
    """Until it is full, `window_seconds` is what it will hold at the rate of writes so far."""

    newest_second: int
    window_seconds: float
    is_full: bool

    def headroom(self, position: ClusterTime) -> float:
        """Seconds until the position drops out, if it stands still. Negative once it has."""
        return self.window_seconds - max(self.newest_second - position // SECOND, 0)


def read_oplog(store: DatabaseStore) -> Oplog | None:
    """From statistics alone: a user who may read the oplog itself can read every database."""
    ends = server_status(store, "oplog")
    stats = storage_stats(store, "oplog.rs", "local") if "earliestOptime" in ends else None
    if not stats or not stats["size"]:
        return None
    newest = ends["latestOptime"].time
    held, filled = max(newest - ends["earliestOptime"].time, 1), stats["size"] / stats["maxSize"]
    is_full = filled >= _FULL
    return Oplog(newest, held if is_full else round(held / filled), is_full)
