"""Clients for Truetally's own programs. The library uses the client that it is given."""

import re
from typing import Any

from pymongo import AsyncMongoClient, MongoClient
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.database import Database
from pymongo.errors import ConfigurationError
from pymongo.uri_parser import parse_uri

from truetally.core.errors import InvalidConfiguration
from truetally.mongo.queries import Document

AnyDatabase = Database[Any] | AsyncDatabase[Any]

_WITHOUT_DATABASE = re.compile(r"mongodb(\+srv)?://[^/?]*(/(\.[^?]*)?)?(\?.*)?")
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
    # "+srv" also turns TLS on, so a remedy must keep it, and the options too.
    scheme = "mongodb+srv" if uri.startswith("mongodb+srv:") else "mongodb"
    remedy = f"Write it as {scheme}://HOST/DATABASE{'?OPTIONS' if '?' in uri else ''}."
    # Asked first, because parsing a "+srv" URI waits for DNS.
    if _WITHOUT_DATABASE.fullmatch(uri):
        raise InvalidConfiguration(f"The MongoDB URI names no database. {remedy}")
    try:
        parsed = parse_uri(uri)
    except (ConfigurationError, ValueError, OSError) as error:
        raise InvalidConfiguration(f"The MongoDB URI cannot be used ({error}). {remedy}") from None
    given = {name.lower() for name in parsed["options"]}
    return {name: value for name, value in _CLIENT_DEFAULTS.items() if name.lower() not in given}
