"""The time on a replica set of one member or several, found without a write while it is healthy.

A primary that has been deposed may not know it, and would give a time from the past. Whoever
replaced it is one of the `hosts` that it lists, and has written in a later term. So its time stands
if every other host, asked after the request arrived, is a secondary that has seen no later term.
Otherwise a linearizable read decides, which writes a no-op and waits for a majority.
"""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import pymongo
from pymongo.database import Database
from pymongo.errors import PyMongoError
from pymongo.read_preferences import Secondary
from pymongo.uri_parser import parse_host

from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.queries import Document
from truetally.mongo.topology.interface import Window

_CONFIRM_MS = 5_000
_MEMBER_SECONDS = 0.5
# After a member has failed to answer, reads do not wait for it again for this long.
_SHUN_SECONDS = 5.0


class _Reign(NamedTuple):
    """One server process as the primary of one term and one configuration."""

    process: object
    term: int
    set_version: int


class _Member(Secondary):
    """Selects one secondary, on the caller's own client."""

    __slots__ = ("address",)

    def __init__(self, host: str) -> None:
        super().__init__()
        self.address = parse_host(host)

    def __call__(self, selection: Any) -> Any:
        found = [it for it in selection.server_descriptions if it.address == self.address]
        return selection.with_server_descriptions(found)


class ReplicaSet:
    is_sharded = False
    await_ms = 0
    poll_seconds = 0.05

    def __init__(self, database: Database[Document], driver: Driver) -> None:
        self._database = database
        self._confirmed: _Reign | None = None
        self._shunned_until = 0.0
        self._members: dict[str, _Member] = {}

    async def now(self, collections: Sequence[str]) -> ClusterTime:
        return (await self.window(collections, 0)).at

    async def window(self, collections: Sequence[str], deadline: float) -> Window:
        hello = await maybe_await(self._database.command("hello"))
        reign = _reign_of(hello)
        # In a first configuration with one host, nobody else could ever be elected.
        if reign and reign.set_version == 1 and len(hello["hosts"]) == 1:
            self._confirmed = reign
        if reign and reign == self._confirmed and await self._is_unrivalled(hello, reign):
            at = from_timestamp(hello["lastWrite"]["majorityOpTime"]["ts"])
        else:
            at = await self._linearizable_time(collections[0])
            self._confirmed = reign or self._confirmed
        return Window(
            at, at, (hello.get("topologyVersion", {}).get("processId"), hello.get("electionId"))
        )

    async def cluster_id(self) -> object:
        reply = await maybe_await(self._database.client.admin.command("replSetGetConfig"))
        return reply["config"]["settings"]["replicaSetId"]

    async def _is_unrivalled(self, hello: Document, reign: _Reign) -> bool:
        others = [host for host in hello["hosts"] if host != hello["me"]]
        if others and time.monotonic() < self._shunned_until:
            return False
        try:
            for host in others:
                if not await self._follows(host, reign):
                    return False
        except PyMongoError:
            self._shunned_until = time.monotonic() + _SHUN_SECONDS
            return False
        return True

    async def _follows(self, host: str, reign: _Reign) -> bool:
        member = self._members.get(host) or self._members.setdefault(host, _Member(host))
        known = self._database.client.topology_description.server_descriptions().get(member.address)
        if known is None or known.server_type_name != "RSSecondary":
            return False
        with pymongo.timeout(_MEMBER_SECONDS):
            hello = await maybe_await(self._database.command("hello", read_preference=member))
        term = hello.get("lastWrite", {}).get("opTime", {}).get("t")
        return (
            hello.get("me") == host
            and hello.get("secondary") is True
            and hello.get("setVersion") == reign.set_version
            and term is not None
            and term <= reign.term
        )

    async def _linearizable_time(self, collection: str) -> ClusterTime:
        find = {"find": collection, "filter": {"_id": None}, "singleBatch": True}
        confirmed = {**find, "readConcern": {"level": "linearizable"}, "maxTimeMS": _CONFIRM_MS}
        return from_timestamp(
            (await maybe_await(self._database.command(confirmed)))["operationTime"]
        )


def _reign_of(hello: Document) -> _Reign | None:
    """None unless it is a primary whose commit point has passed all earlier terms' writes."""
    try:
        last = hello["lastWrite"]
        term, process = last["opTime"]["t"], hello["topologyVersion"]["processId"]
        if hello["isWritablePrimary"] and last["majorityOpTime"]["t"] == term:
            return _Reign(process, term, hello["setVersion"])
    except KeyError:  # a proxy's reply, or a member that is starting
        return None
    return None
