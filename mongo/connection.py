"""Clients for Truetally's own programs. The library uses the client that it is given."""

from typing import Any

from pymongo import AsyncMongoClient, MongoClient
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.database import Database
from pymongo.errors import ConfigurationError
from pymongo.uri_parser import parse_uri

from truetally.core.errors import InvalidConfiguration
from truetally.mongo.queries import Document

AnyDatabase = Database[Any] | AsyncDatabase[Any]


# With these, the driver's monitor notices a silent peer and interrupts the calls stuck on it.
_CLIENT_DEFAULTS = {
    "serverSelectionTimeoutMS": 5_000,
    "connectTimeoutMS": 5_000,
    "heartbeatFrequencyMS": 2_000,
    "appname": "truetally",
}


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
