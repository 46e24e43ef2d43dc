"""One catalogue's collections in one database."""

from typing import Any

from pymongo import AsyncMongoClient, MongoClient, ReadPreference, WriteConcern
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.errors import ConfigurationError
from pymongo.read_concern import ReadConcern
from pymongo.uri_parser import parse_uri

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidConfiguration
from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime, to_timestamp
from truetally.store.config import Config
from truetally.store.driver import Driver, done

Document = dict[str, Any]
Session = Any
AnyDatabase = Database[Any] | AsyncDatabase[Any]

# A collection's own collation must not merge ids that Python keeps apart.
SIMPLE = {"locale": "simple"}

# With these, the driver's monitor notices a silent peer and interrupts the calls stuck on it.
_CLIENT_DEFAULTS = {
    "serverSelectionTimeoutMS": 5_000,
    "connectTimeoutMS": 5_000,
    "heartbeatFrequencyMS": 2_000,
    "appname": "truetally",
}


class Store:
    """Collections are typed as blocking ones. Shared code passes every call through `done`."""

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue,
        config: Config | None = None,
        *,
        blocking: bool = True,
    ) -> None:
        if not isinstance(database, Database if blocking else AsyncDatabase):
            client = "MongoClient" if blocking else "AsyncMongoClient"
            raise InvalidConfiguration(f"Pass a database of a PyMongo {client}, as in client.shop.")
        self.catalogue = catalogue
        self.config = config or Config()
        self.driver = Driver(blocking)
        self.caller_codec = database.codec_options
        self.prefix = self.config.prefix or f"truetally_{catalogue.name}_"
        exact: Any = database.with_options(
            codec_options=CODEC,
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern("majority"),
            write_concern=WriteConcern("majority"),
        )
        self.database: Database[Document] = exact
        self.client = self.database.client
        self.source = self.database[catalogue.collection]
        self.settings = self.database[catalogue.settings.collection] if catalogue.settings else None
        self.control = self.own("control")
        self.tenants = self.own("tenants")
        self.revisions = self.own("revisions")
        self.rows = self.own("rows")
        self.ledger = self.own("ledger")
        self.leases = self.own("leases")
        self.jobs = self.own("jobs")

    def own(self, name: str) -> Collection[Document]:
        return self.database[self.prefix + name]


def snapshot_at(at: ClusterTime) -> Document:
    """An aggregation's options. A session cannot be given a snapshot time, but a command can."""
    snapshot = {"level": "snapshot", "atClusterTime": to_timestamp(at)}
    return {"readConcern": snapshot, "collation": SIMPLE}


async def cursor_at(
    collection: Collection[Document], pipeline: list[Document], at: ClusterTime, **options: Any
) -> Any:
    return await done(collection.aggregate(pipeline, **snapshot_at(at), **options))


async def read_at(
    collection: Collection[Document], pipeline: list[Document], at: ClusterTime
) -> list[Document]:
    return await listed(await cursor_at(collection, pipeline, at, batchSize=1 << 20))


async def find_one(
    collection: Collection[Document], selector: Document, fields: Any, session: Session
) -> Document | None:
    """In a transaction the driver retries nothing, so its cursor machinery is only a cost."""
    command = {"find": collection.name, "filter": selector, "limit": 1, "singleBatch": True}
    if fields:
        command["projection"] = fields
    reply = await done(collection.database.command(command, codec_options=CODEC, session=session))
    return next(iter(reply["cursor"]["firstBatch"]), None)


async def listed(cursor: Any) -> list[Document]:
    documents: list[Document] = await done((await done(cursor)).to_list())
    return documents


def connect(uri: str) -> Database[Document]:
    """The database that the URI names, on a new blocking client."""
    client: MongoClient[Document] = MongoClient(uri, **_client_options(uri))
    return client.get_default_database()


def connect_async(uri: str) -> AsyncDatabase[Document]:
    client: AsyncMongoClient[Document] = AsyncMongoClient(uri, **_client_options(uri))
    return client.get_default_database()


def _client_options(uri: str) -> dict[str, Any]:
    try:
        parsed = parse_uri(uri)
    except (ConfigurationError, ValueError, OSError) as error:
        raise InvalidConfiguration(
            f"The MongoDB URI cannot be used ({error}). Write it as mongodb://HOST/DATABASE."
        ) from None
    if not parsed["database"]:
        raise InvalidConfiguration(
            "The MongoDB URI names no database. Write it as mongodb://HOST/DATABASE."
        )
    given = {name.lower() for name in parsed["options"]}
    return {name: value for name, value in _CLIENT_DEFAULTS.items() if name.lower() not in given}
