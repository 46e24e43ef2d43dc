"""An export: the present, one checkpoint or the whole history."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from truetally.core.access import Caller
from truetally.core.catalogue import Target
from truetally.core.errors import (
    HistoryCheckpointUnavailable,
    InvalidSelection,
    StatisticsResponseCapacityExceeded,
)
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.selection import Selection
from truetally.reader.bundle import Answer, Bundle, current_bundle
from truetally.reader.export_forms import CsvForm, JsonForm, ScopeNames
from truetally.reader.history import Archive, Place, Unreadable
from truetally.reader.permissions import Permissions
from truetally.reader.selections import Selections, resolve
from truetally.reader.tenant_snapshot import TenantSnapshot, closures_of, families_of
from truetally.reader.tenants import TenantReader
from truetally.store.config import Config
from truetally.store.history import labels_of

Format = Literal["csv", "json"]

_FORMS: dict[str, type[CsvForm | JsonForm]] = {"csv": CsvForm, "json": JsonForm}
# An export is built in memory. It may be this many times the largest checkpoint.
_CHECKPOINTS_PER_EXPORT = 4


def _export_limits(config: Config) -> Config:
    most = _CHECKPOINTS_PER_EXPORT * config.max_checkpoint_bytes
    return config.model_copy(
        update={
            "max_selections": sys.maxsize - 1,
            "max_selection_bytes": most,
            "max_response_bytes": most,
        }
    )


@dataclass
class Export:
    tenants: TenantReader
    tenant: str
    caller: Caller
    format: Format
    selections: Selections
    checkpoint_id: str | None
    history: bool

    def __post_init__(self) -> None:
        if self.format not in tuple(_FORMS):
            raise InvalidSelection(f"There is no format {self.format!r:.40}. Choose csv or json.")
        if self.history and self.checkpoint_id is not None:
            raise InvalidSelection("Export either one checkpoint or the history, not both.")
        self._store = store = self.tenants.store
        self._config = _export_limits(store.config)
        self._targets = resolve(store.catalogue, self._config, self.selections)
        self._sees_every_label = False

    async def write(self) -> bytes:
        snapshot = await self.tenants.current(self.tenant)
        permissions = self._admit(snapshot)
        form = _FORMS[self.format](self._store.catalogue, self.tenant)
        if not self.history and self.checkpoint_id is None:
            return form.single(await self._part(form, *await self._current(snapshot)))
        archive = Archive(
            self._store,
            snapshot,
            permissions,
            self._targets,
            default="selections",
            config=self._config,
        )
        if self.checkpoint_id is None:
            return await self._history(form, archive)
        manifest = await archive.manifest(self.checkpoint_id)
        bundle = await archive.bundle(manifest, whole=True)
        labels = await archive.context(manifest, "labels")
        return form.single(await self._part(form, bundle, labels))

    def _admit(self, snapshot: TenantSnapshot) -> Permissions:
        permissions = Permissions(self._store.catalogue, snapshot.controls, self.caller)
        permissions.require_admin("export")
        self._sees_every_label = permissions.is_admin
        return permissions

    async def _history(self, form: CsvForm | JsonForm, archive: Archive) -> bytes:
        place = Place.of(None)
        manifests = await archive.manifests(place)
        parts, size = [], 0
        for manifest in manifests:
            item: Bundle | Unreadable
            try:
                item = await archive.bundle(manifest)
                labels = await archive.context(manifest, "labels")
            except HistoryCheckpointUnavailable as error:
                item, labels = Unreadable.of(error), {}
            parts.append(await self._part(form, item, labels))
            size += len(parts[-1])
            if size > self._config.max_response_bytes:
                raise StatisticsResponseCapacityExceeded(
                    f"The export is over {self._config.max_response_bytes} bytes. "
                    "Name the selections that you need, or export one checkpoint at a time."
                )
        return form.series(parts, place.gaps(manifests))

    async def _part(
        self, form: CsvForm | JsonForm, item: Bundle | Unreadable, labels: dict[str, str]
    ) -> bytes:
        if not self._sees_every_label:
            shown = [Selection(*it[:2]) for it in item.blocks] if isinstance(item, Bundle) else []
            labels = ScopeNames(self._store.catalogue).needed(shown, labels)
        return await self._store.driver.compute(form.part, item, labels)

    async def _current(self, snapshot: TenantSnapshot) -> tuple[Bundle, dict[str, str]]:
        catalogue, reason = self._store.catalogue, None
        targets = await self._chosen(snapshot)
        try:
            blocks = await snapshot.stored_blocks(targets)
            if snapshot.controls.switches.is_on("shadow"):
                raise Unprovable(FallbackReason.SHADOW)
        except Unprovable as unprovable:
            reason = unprovable.reason
            # The shared calculation has a later snapshot, so the scopes are listed again.
            snapshot = await self.tenants.live(self.tenant, closures_of(targets))
            blocks = await snapshot.live_blocks(await self._chosen(snapshot))
        answer = Answer.of(blocks, self._config)
        bundle = current_bundle(snapshot, answer, catalogue.version, reason)
        return bundle, labels_of(catalogue, snapshot.controls)

    async def _chosen(self, snapshot: TenantSnapshot) -> Sequence[Target]:
        permissions = self._admit(snapshot)
        permissions.require(self._targets)
        targets = self._targets or await snapshot.every_target()
        readable = list(filter(permissions.may_read, targets))
        snapshot.controls.refuse_rewrites(families_of(readable))
        return readable
