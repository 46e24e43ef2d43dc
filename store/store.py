"""Truetally's collections in one database: those that all share, and each catalogue's own."""

from typing import Any

from pymongo import ReadPreference, WriteConcern
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidConfiguration
from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.clients import refuse_auto_encryption
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import Driver
from truetally.mongo.queries import Document
from truetally.mongo.topology import Topology, detect
from truetally.mongo.transactions import Transactions
from truetally.source.stages import check_stages
from truetally.store import metrics
from truetally.store.config import Config, default_config

# The lease and the position. No catalogue's prefix can hold a dot, so the name is free.
PROJECTOR = "truetally.projector"
SHARED_PREFIX = (
    "Two catalogues would share their collections. Give each its own name, and leave "
    "TRUETALLY_PREFIX unset."
)


class DatabaseStore:
    """Collections are typed as blocking ones. Shared code passes calls through `maybe_await`."""

    def __init__(
        self, database: AnyDatabase, config: Config | None = None, *, blocking: bool = True
    ) -> None:
        if not isinstance(database, Database if blocking else AsyncDatabase):
            client = "MongoClient" if blocking else "AsyncMongoClient"
            raise InvalidConfiguration(f"Pass a database of a PyMongo {client}, as in client.shop.")
        refuse_auto_encryption(database.client)
        self.config = config or default_config()
        self.driver = Driver(blocking)
        self.caller_codec = database.codec_options
        retry_seconds = self.config.transaction_retry_seconds
        wait_ms = database.write_concern.document.get("wtimeout") or max(
            int(retry_seconds * 1000), 1
        )
        majority = WriteConcern("majority", wtimeout=wait_ms)
        exact: Any = database.with_options(
            codec_options=CODEC,
            read_preference=ReadPreference.PRIMARY,
            read_concern=ReadConcern("majority"),
            write_concern=majority,
        )
        self.database: Database[Document] = exact
        self.client = self.database.client
        self.transactions = Transactions(
            self.driver, majority, retry_seconds, metrics.RETRIES.inc, metrics.UNKNOWN_COMMITS.inc
        )
        self.projector = self.database[PROJECTOR]
        self._topology: Topology | None = None

    async def topology(self) -> Topology:
        if self._topology is None:
            self._topology = await detect(self.database, self.driver)
        return self._topology

    async def now(self, *collections: str) -> ClusterTime:
        """A time at or after every acknowledged write to this store and to these collections.

        Take it outside any transaction: inside one, a snapshot can be ahead of the stream.
        """
        return await (await self.topology()).now([*self._timed(), *collections])

    def _timed(self) -> list[str]:
        return [PROJECTOR]


class Store(DatabaseStore):
    """One catalogue's collections. Its `prefix` is also its key in the position."""

    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue,
        config: Config | None = None,
        *,
        blocking: bool = True,
    ) -> None:
        super().__init__(database, config, blocking=blocking)
        check_stages(catalogue)
        if catalogue.read_only and self.config.writers == "declared":
            raise InvalidConfiguration(
                f"Other programs write what {catalogue.name} counts, and leave no ledger entries. "
                "Set `writers` to `any`."
            )
        self.catalogue = catalogue
        self.prefix = self.config.prefix or f"truetally_{catalogue.name}_"
        self.source = self.database[catalogue.collection]
        self.settings = self.database[catalogue.settings.collection] if catalogue.settings else None
        self.control = self.own("control")
        self.tenants = self.own("tenants")
        self.revisions = self.own("revisions")
        self.rows = self.own("rows")
        self.ledger = self.own("ledger")
        self.jobs = self.own("jobs")

    def own(self, name: str) -> Collection[Document]:
        return self.database[self.prefix + name]

    def _timed(self) -> list[str]:
        collections = self.control, self.tenants, self.settings, self.source
        return [it.name for it in collections if it is not None]
