"""A catalogue's control collection: its format stamp, its build, and its last fleet-wide change."""

from collections.abc import Iterable
from typing import NamedTuple

from bson import ObjectId

from truetally.core.errors import InvalidConfiguration, NotInitialised, UnsupportedFormat
from truetally.core.times import ClusterTime, from_timestamp, to_timestamp
from truetally.mongo.driver import maybe_await
from truetally.mongo.queries import Document, Session
from truetally.store.store import Store

FORMAT_VERSION = 2
# Format 1 lacks only the shared position, so its counts are live until `upgrade` has run.
READABLE_FORMATS = (1, FORMAT_VERSION)


class Build(NamedTuple):
    """What the rows of all tenants are built from.

    A family's rows count only under its current build id, so one write makes it Stale everywhere.
    """

    definitions: dict[str, str]
    ids: dict[str, object]
    identity: Document | None
    cause: str | None

    @classmethod
    def parse(cls, document: Document | None) -> Build:
        get = (document or {}).get
        return cls(get("definitions", {}), get("eras", {}), get("identity"), get("cause"))


async def read_build(store: Store, session: Session | None = None) -> Build:
    return Build.parse(await maybe_await(store.control.find_one({"_id": "build"}, session=session)))


async def start_builds(
    store: Store, session: Session, families: Iterable[str] | None = None, **fields: object
) -> None:
    """Makes these families, or all, Stale for every tenant. `fields` are those of `Build`."""
    if families is None:
        families = {*(await read_build(store, session)).ids, *store.catalogue.definitions}
    update = {"$set": {**fields, **{f"eras.{name}": ObjectId() for name in families}}}
    await maybe_await(store.control.update_one({"_id": "build"}, update, session=session))


def fleet_changed_at(revision: Document | None) -> ClusterTime:
    """The last folded change that may concern any tenant, such as that of a switch."""
    return from_timestamp((revision or {}).get("changed_at"))


async def note_fleet_change(store: Store, session: Session, at: ClusterTime) -> None:
    update = {"$set": {"changed_at": to_timestamp(at)}}
    await maybe_await(store.control.update_one({"_id": "revision"}, update, True, session=session))


async def read_stamp(store: Store, session: Session | None = None) -> Document | None:
    stamp: Document | None = await maybe_await(
        store.control.find_one({"_id": "format"}, session=session)
    )
    return stamp


def check_format(store: Store, stamp: Document | None) -> None:
    if stamp is None:
        raise NotInitialised(
            f"The database {store.database.name!r} is not set up for the catalogue "
            f"{store.catalogue.name!r}. Run `truetally init`."
        )
    if stamp.get("version") not in READABLE_FORMATS:
        raise UnsupportedFormat(
            f"The stored format is version {stamp.get('version')}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade Truetally."
        )
    if stamp.get("catalogue") != store.catalogue.name:
        raise InvalidConfiguration(
            f"The collections {store.prefix}* belong to the catalogue {stamp.get('catalogue')!r}. "
            "Pass that catalogue, or choose another TRUETALLY_PREFIX."
        )
