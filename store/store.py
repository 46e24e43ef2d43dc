"""One catalogue's collections in one database."""

from typing import Any

from pymongo import ReadPreference, WriteConcern
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.collection import Collection
from pymongo.database import Database
from pymongo.read_concern import ReadConcern

from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidConfiguration
from truetally.core.footprint import CODEC
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import Driver
from truetally.mongo.queries import Document
from truetally.store.config import Config


class Store:
    """Collections are typed as blocking ones. Shared code passes calls through `maybe_await`."""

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
