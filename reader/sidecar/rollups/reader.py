"""The sidecar's reader: the library's, and rollups as a token's holder may see them."""

import logging
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

from truetally.core.access import Principal
from truetally.core.catalogue import Catalogue
from truetally.core.errors import (
    InvalidPipeline,
    NotInitialised,
    RollupNotFound,
    StatisticsResponseCapacityExceeded,
)
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.queries import Document
from truetally.reader.coalescer import Coalescer
from truetally.reader.notifications import Subscription
from truetally.reader.notifications.rollups import RollupHub
from truetally.reader.reader import AsyncReader
from truetally.reader.rollups.answers import Answer
from truetally.reader.sidecar.rollups import filters
from truetally.reader.sidecar.rollups.claims import bound_conditions, is_listed
from truetally.rollup.conditions import joined
from truetally.store.config import Config
from truetally.store.rollups.records import Rollup, read_rollups
from truetally.store.rollups.values import read_values
from truetally.store.schema import check_server, require_format
from truetally.store.store import DatabaseStore

log = logging.getLogger("truetally.sidecar")

MAX_DOCUMENTS = 50_000
MAX_VALUES = 200


class Grant(NamedTuple):
    """A rollup that a token may read, and the conditions that keep it to the token's own part."""

    rollup: Rollup
    bound: list[Document]


class SidecarReader(AsyncReader):
    def __init__(
        self, database: AnyDatabase, catalogue: Catalogue | None, config: Config | None
    ) -> None:
        super().__init__(database, catalogue, config)
        self.has_catalogue = catalogue is not None
        self.database_store: DatabaseStore = self._snapshots.store
        self._rollup_hub = RollupHub(self._snapshots)
        self._listings: Coalescer[list[Rollup]] = Coalescer(self.database_store.driver.gate())

    async def require_ready(self) -> None:
        """A catalogue must be set up, unless there are rollups to serve meanwhile."""
        if not self.has_catalogue:
            await check_server(self.database_store)
        has_rollups = bool(await read_rollups(self.database_store))
        if self.has_catalogue:
            with suppress(NotInitialised) if has_rollups else nullcontext():
                await require_format(self.store)

    async def grants(self, principal: Principal) -> list[Grant]:
        grants = []
        for rollup in await self._listings.join(self.rollups):
            if is_listed(rollup.name, principal):
                bound = bound_conditions(rollup.definition, rollup.claims, principal)
                grants += [] if bound is None else [Grant(rollup, bound)]
        return grants

    async def grant(self, name: str, principal: Principal) -> Grant:
        for grant in await self.grants(principal) if is_listed(name, principal) else ():
            if grant.rollup.name == name:
                return grant
        raise RollupNotFound(
            "The rollup does not exist, or this token may not read it. Check the name, and the "
            "token's `rollups` claim and those that the rollup binds."
        )

    async def answer(self, grant: Grant, match: Document, live: bool = False) -> Answer:
        rollup = grant.rollup
        conditions = [*filters.read_match(rollup, match), *grant.bound]
        pipeline = filters.pipeline_for(rollup.definition, conditions)
        try:
            answer = await self.aggregate(
                rollup.collection, [*pipeline, {"$limit": MAX_DOCUMENTS + 1}], live=live
            )
        except InvalidPipeline as error:
            # MongoDB's words can quote a document, which the caller sees only in aggregate.
            log.warning("a pipeline failed", extra={"rollup": rollup.name, "error": str(error)})
            raise InvalidPipeline(
                "MongoDB cannot run the rollup's pipeline on this range and these filters. Choose "
                "others, or ask the operator, who finds the cause in the sidecar's log."
            ) from None
        if len(answer) > MAX_DOCUMENTS:
            raise StatisticsResponseCapacityExceeded(
                f"The answer has over {MAX_DOCUMENTS:,} documents. Narrow the range or the filters."
            )
        return answer

    async def values(self, grant: Grant, field: str) -> list[Any] | None:
        """Those of a `by` field in the token's own part. None if they are too many to list."""
        conditions = [*filters.standing_conditions(grant.rollup), *grant.bound]
        return await self._snapshots.retrying(
            lambda: read_values(self.database_store, grant.rollup, field, conditions, MAX_VALUES)
        )

    async def follow(self, grant: Grant, after: str | None) -> Subscription:
        return await self._snapshots.retrying(
            lambda: self._rollup_hub.subscribe(grant.rollup, joined(grant.bound), after)
        )

    async def close(self) -> None:
        await self._rollup_hub.close()
        await super().close()
