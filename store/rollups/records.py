"""The collection `truetally.rollups`: one record for each build of a rollup.

A name usually has one. While it is replaced or audited it has two, and the older one serves until
the newer one is complete.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any

from pymongo.collection import Collection

from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session, listed, read_at
from truetally.mongo.watches import Watch
from truetally.rollup import pipelines
from truetally.rollup.definition import Definition, Sampled, analyse
from truetally.rollup.layout import Layout
from truetally.rollup.times import Grain
from truetally.source.ranges import EVERYTHING, Bound, IdRange
from truetally.source.rollups.changes import source_watches
from truetally.store.store import DatabaseStore

ROLLUPS = "truetally.rollups"
ROWS_PREFIX = "truetally.rollup."
KEY_PREFIX = "rollup-"
FORMAT = 1

# A build's progress concerns nobody who lists the records.
RECORDS_WATCH = Watch(
    ROLLUPS, frozenset({"state", "rows", "example", "claims", "built_at"}), is_counted=False
)


class State(StrEnum):
    BUILDING = "Building"
    FRESH = "Fresh"
    STALE = "Stale"  # it waits for the projector, or has a `problem`


@dataclass(frozen=True, eq=False)
class Rollup:
    id: str
    name: str
    collection: str
    encoded_example: bytes
    by: tuple[str, ...]
    claims: Mapping[str, str]  # a token's claim for each field that is bound to one
    sampled: Sampled
    grains: tuple[Grain, ...]
    usual_types: tuple[str, ...] | None
    estimated_rows: int
    defined_at: ClusterTime  # an audit's build keeps that of the build that it checks
    audits: str | None = None  # the id of that build
    state: State = State.STALE
    problem: str | None = None
    rows: str | None = None  # the collection of rows; each start has a new one
    starts: int = 0
    identity: Document | None = None
    is_collated: bool = False
    frontier: Bound = field(default_factory=list)
    counted: int = 0  # about how many documents lie behind the frontier
    built_at: datetime | None = None
    audit: Document | None = None  # the last one's `at`, `outcome` and `differing_rows`

    @property
    def key(self) -> str:
        """Its name in the position."""
        return KEY_PREFIX + self.id

    @property
    def example(self) -> list[Document]:
        return pipelines.decode(self.encoded_example)

    @property
    def definition(self) -> Definition:
        return self.layout.definition

    @cached_property
    def layout(self) -> Layout:
        return _layout(
            self.collection,
            self.encoded_example,
            (*self.by, *self.claims),
            self.sampled,
            (self.grains, self.is_collated, self.usual_types),
        )

    @cached_property
    def watches(self) -> list[Watch]:
        """No write of the rows is wanted, only their drop."""
        rows = [Watch(self.rows, operations=(), is_counted=False)] if self.rows else []
        return [*source_watches(self.definition), *rows]

    @property
    def pinned(self) -> dict[str, str]:
        """By role, the collections that `identity` holds it to."""
        joined = enumerate(self.definition.joined_collections)
        roles = {"source": self.collection, "rows": self.rows or ROWS_PREFIX}
        return roles | {f"joined{place}": name for place, name in joined}

    @property
    def counted_ids(self) -> IdRange | None:
        """The documents that its rows hold."""
        if self.state is State.BUILDING and self.frontier:
            return IdRange([], self.frontier)
        return EVERYTHING if self.state is State.FRESH else None

    @classmethod
    def parse(cls, document: Document) -> Rollup:
        fields = {name: document[name] for name in cls.__dataclass_fields__ if name in document}
        types = document["usual_types"]
        typed: Document = {
            "id": document["_id"],
            "encoded_example": document["example"],
            "by": tuple(document["by"]),
            "claims": dict(document["claims"]),
            "sampled": Sampled(**{name: tuple(it) for name, it in document["sampled"].items()}),
            "grains": tuple(Grain[it] for it in document["grains"]),
            "usual_types": None if types is None else tuple(types),
            "defined_at": from_timestamp(document["defined_at"]),
            "state": State(document["state"]),
        }
        return cls(**(fields | typed))

    def document(self) -> Document:
        fields = asdict(self)
        return {
            "_id": fields.pop("id"),
            "format": FORMAT,
            "example": fields.pop("encoded_example"),
            **fields,
            "claims": list(self.claims.items()),
            "grains": [it.name for it in self.grains],
            "defined_at": to_timestamp(self.defined_at),
        }


def records(store: DatabaseStore) -> Collection[Document]:
    return store.database[ROLLUPS]


def readable(**selector: Any) -> Document:
    """Records in a newer release's format are left alone."""
    return {"$match": {"format": FORMAT, **selector}}


def parse_all(documents: Iterable[Document]) -> list[Rollup]:
    """By name, and oldest first."""
    parsed = map(Rollup.parse, documents)
    return sorted(parsed, key=lambda it: (it.name, it.defined_at, it.audits is not None))


async def read_builds(store: DatabaseStore, **selector: Any) -> list[Rollup]:
    return parse_all(await listed(records(store).aggregate([readable(**selector)])))


async def read_builds_at(store: DatabaseStore, at: ClusterTime, **selector: Any) -> list[Rollup]:
    return parse_all(await read_at(records(store), [readable(**selector)], at))


async def read_build(store: DatabaseStore, build_id: str, session: Session = None) -> Rollup | None:
    found = await maybe_await(records(store).find_one({"_id": build_id}, session=session))
    return Rollup.parse(found) if found else None


async def read_rollups(store: DatabaseStore) -> list[Rollup]:
    return current(await read_builds(store))


def current(builds: list[Rollup]) -> list[Rollup]:
    """For each name, the build that serves it, or else the latest."""
    chosen: dict[str, Rollup] = {}
    for build in builds:
        if not build.audits and not (build.name in chosen and chosen[build.name].built_at):
            chosen[build.name] = build
    return list(chosen.values())


async def insert(store: DatabaseStore, rollup: Rollup) -> None:
    await maybe_await(records(store).insert_one(rollup.document()))


async def redefine(store: DatabaseStore, rollup: Rollup) -> None:
    """Stores an example and claims that leave the rows as they are, for every such build."""
    stored = rollup.document()
    alike = {"name": rollup.name, "defined_at": stored["defined_at"]}
    fields = {name: stored[name] for name in ("example", "by", "claims")}
    await maybe_await(records(store).update_many(alike, {"$set": fields}))


async def update(store: DatabaseStore, session: Session, rollup: Rollup, **fields: Any) -> bool:
    """False if it was dropped, started over or built further. It conflicts with each of those."""
    selector = {"_id": rollup.id, "rows": rollup.rows, "counted": rollup.counted}
    change = {"$inc": {"writes": 1}, **({"$set": fields} if fields else {})}
    result = await maybe_await(records(store).update_one(selector, change, session=session))
    return bool(result.matched_count)


async def mark_stale(store: DatabaseStore, session: Session, rollup: Rollup) -> None:
    change = {"$set": {"state": State.STALE}}
    await maybe_await(records(store).update_one({"_id": rollup.id}, change, session=session))


async def save_start(store: DatabaseStore, session: Session, rollup: Rollup) -> None:
    names = "rows", "starts", "frontier", "counted", "state", "problem", "identity", "is_collated"
    change = {"$set": {name: getattr(rollup, name) for name in names}}
    await maybe_await(records(store).update_one({"_id": rollup.id}, change, session=session))


async def delete_superseded(store: DatabaseStore, session: Session, rollup: Rollup) -> None:
    older = {"defined_at": {"$lte": to_timestamp(rollup.defined_at)}, "_id": {"$ne": rollup.id}}
    await maybe_await(records(store).delete_many({"name": rollup.name, **older}, session=session))


async def delete(store: DatabaseStore, session: Session, **selector: Any) -> int:
    result = await maybe_await(records(store).delete_many(selector, session=session))
    return int(result.deleted_count)


async def build_starts(store: DatabaseStore) -> dict[str, tuple[int, str | None]]:
    """By id, how often each build has started and its rows, whatever its format."""
    found = await listed(records(store).find({}, {"starts": 1, "rows": 1}))
    return {it["_id"]: (it.get("starts", 0), it.get("rows")) for it in found}


def utc_now() -> datetime:
    return datetime.now(UTC).replace(tzinfo=None)


@lru_cache(maxsize=256)
def _layout(
    collection: str, example: bytes, by: tuple[str, ...], sampled: Sampled, rest: tuple[Any, ...]
) -> Layout:
    """The same object each time, so that what is worked out from it can be remembered."""
    return Layout(analyse(collection, pipelines.decode(example), by, sampled), *rest)
