"""All that differs between one member, a replica set and a sharded cluster."""

from pymongo.database import Database

from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.queries import Document
from truetally.mongo.topology.interface import Topology, Window
from truetally.mongo.topology.replica_set import ReplicaSet
from truetally.mongo.topology.shards import Shards

__all__ = ["Topology", "Window", "detect"]


async def detect(database: Database[Document], driver: Driver) -> Topology:
    hello = await maybe_await(database.command("hello"))
    return (Shards if hello.get("msg") == "isdbgrid" else ReplicaSet)(database, driver)
