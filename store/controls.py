"""Everything about one tenant other than its counts, read in one snapshot."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import Any

import bson

from truetally.core.catalogue import Target
from truetally.core.errors import (
    InvalidSettings,
    StatisticsInclusionRecalculationInProgress,
    StatisticsUnavailable,
)
from truetally.core.footprint import CODEC
from truetally.core.keys import digest, encode_partition
from truetally.core.lifecycle import FallbackReason, Lifecycle, worst
from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document, listed, read_at
from truetally.source.settings import find_settings, parsed, through_stages
from truetally.store.control import Build, check_format, fleet_changed_at
from truetally.store.position import Position, with_position
from truetally.store.samples import MARKS, WITHOUT_SAMPLES, current_marks, known_to_differ
from truetally.store.store import Store
from truetally.store.switches import Switches
from truetally.store.tenants import OVER_CAPACITY, TenantState

POSITION_ROLE = "stream"


class Controls:
    def __init__(self, store: Store, tenant: str, documents: dict[str, Document]) -> None:
        check_format(store, documents.get("format"))
        self._catalogue = catalogue = store.catalogue
        self.tenant = tenant
        self.switches = Switches.parse(documents.get("switches"))
        self.flags = self.switches.flags(catalogue)
        self.build = build = Build.parse(documents.get("build"))
        for name in known_to_differ(store, current_marks(documents.get(MARKS), build.ids)):
            # Its rows were made by other behaviour under the same digest.
            build.definitions.pop(name, None)
        self.position = Position.parse(documents.get(POSITION_ROLE)).times.get(store.prefix)
        self.fleet_changed_at = fleet_changed_at(documents.get("revision"))
        self.state = TenantState.parse(store, self.build, documents.get("tenant"))
        self.revisions = documents.get("revisions", {})
        self.settings_document = documents.get("settings")
        encoded = bson.encode(self.settings_document or {}, codec_options=CODEC)
        self.settings_bytes = len(encoded)
        self.configuration_digest = digest(encoded + " ".join(sorted(self.flags)).encode())

    @cached_property
    def settings(self) -> Any:
        """Raises StatisticsUnavailable for an unknown or a deleted tenant."""
        declared = self._catalogue.settings
        if declared is None:
            return None
        if self.settings_document is None:
            raise StatisticsUnavailable()
        settings = parsed(declared, self.tenant, self.settings_document)
        if declared.deleted(settings):
            raise StatisticsUnavailable()
        return settings

    @property
    def is_current(self) -> bool:
        """False for a tenant that scheduled work skips: unknown or deleted."""
        try:
            _ = self.settings
        except (StatisticsUnavailable, InvalidSettings) as error:
            return isinstance(error, InvalidSettings)
        return True

    @cached_property
    def hidden(self) -> frozenset[str]:
        declared = self._catalogue.settings
        by_settings = declared.hidden(self.settings) if declared else ()
        return frozenset(map(encode_partition, (*by_settings, *self.state.hidden)))

    @cached_property
    def overview(self) -> list[Target]:
        selections = dict.fromkeys(self._catalogue.overview(self.settings))
        return [self._catalogue.resolve(selection) for selection in selections]

    def lifecycle(self, stored: Iterable[str]) -> Lifecycle:
        return worst(Lifecycle.FRESH, *(self.state.families[name].lifecycle for name in stored))

    def refuse_rewrites(self, families: Collection[str]) -> None:
        if self._is_fenced(families, "unavailable"):
            raise StatisticsInclusionRecalculationInProgress(
                "The source of these statistics is being rewritten. Try again shortly; "
                "`truetally operations list` shows the operation."
            )

    def refusal(self, families: Collection[str], consumer: str | None) -> FallbackReason | None:
        """Why these families, given with all that they use, may not be served from rows."""
        is_enabled = self.switches.allows(self.state.allowed)
        return (is_enabled and self.switches.refusal(families, consumer)) or self.unfit(families)

    def unfit(self, families: Collection[str]) -> FallbackReason | None:
        """Why their rows may not equal a live count, whether or not they would be served."""
        if not self.switches.allows(self.state.allowed):
            return FallbackReason.NOT_ENABLED
        if not all(map(self.switches.writes, families)):
            return FallbackReason.WRITE_OFF
        if self._is_fenced(families, "live"):
            return FallbackReason.FENCED
        stored = [name for name in families if name in self.state.families]
        if any(self.state.families[name].cause == OVER_CAPACITY for name in stored):
            return FallbackReason.CAPACITY
        lifecycle = self.lifecycle(stored)
        return None if lifecycle is Lifecycle.FRESH else FallbackReason(lifecycle.value)

    def _is_fenced(self, families: Collection[str], effect: str) -> bool:
        return any(
            fence.effect == effect and not set(fence.families).isdisjoint(families)
            for fence in self.state.fences
        )


async def read_controls(store: Store, tenant: str, at: ClusterTime) -> Controls:
    def one(role: str, collection: str, key: object, stages: Sequence[Document] = ()) -> Document:
        tagged = {"$project": {"_id": role, "document": "$$ROOT"}}
        pipeline = [{"$match": {"_id": key}}, *stages, tagged]
        return {"$unionWith": {"coll": collection, "pipeline": pipeline}}

    async def read(stages: list[Document]) -> list[Document]:
        pipeline: list[Document] = [
            {"$match": WITHOUT_SAMPLES},
            {"$project": {"document": "$$ROOT"}},
            one("tenant", store.tenants.name, tenant),
            one("revisions", store.revisions.name, tenant),
            with_position({"_id": POSITION_ROLE, "document": "$$ROOT"}),
        ]
        if store.settings is not None:
            key = store.catalogue.tenant.value(tenant)
            pipeline.append(one("settings", store.settings.name, key, stages))
        return await read_at(store.control, pipeline, at)

    found = await through_stages(store.catalogue, read)
    return Controls(store, tenant, {it["_id"]: it["document"] for it in found})


async def read_many_controls(store: Store, tenants: Sequence[str]) -> list[Controls]:
    """In no snapshot, and without revisions or the position. It is for surveys and for planning."""
    shared = {it["_id"]: it for it in await listed(store.control.find(WITHOUT_SAMPLES))}
    own: dict[str | None, Document] = defaultdict(dict)
    for document in await listed(store.tenants.find({"_id": {"$in": list(tenants)}})):
        own[document["_id"]]["tenant"] = document
    if store.settings is not None:
        for document in await find_settings(store.settings, store.catalogue, tenants):
            own[store.catalogue.tenant.of(document["_id"])]["settings"] = document
    return [Controls(store, name, {**shared, **own[name]}) for name in tenants]


async def current_controls(store: Store, tenant: str) -> Controls:
    return await read_controls(store, tenant, await store.now())
