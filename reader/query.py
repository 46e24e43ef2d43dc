"""One current query: stored if that can be proved, otherwise live, and never a mixture."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from truetally.core.access import Caller
from truetally.core.catalogue import Target
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.reader.bundle import Answer, Bundle, current_bundle
from truetally.reader.permissions import Permissions
from truetally.reader.tenant_snapshot import TenantSnapshot, closures_of, families_of
from truetally.reader.tenants import TenantReader
from truetally.store import metrics

log = logging.getLogger("truetally.reader")


@dataclass(slots=True)
class Query:
    tenants: TenantReader
    tenant: str
    targets: Sequence[Target]
    caller: Caller
    consumer: str | None
    live: bool

    async def answer(self) -> Bundle:
        reason, tenants = FallbackReason.REQUESTED, self.tenants
        taking = (
            tenants.uncached(self.tenant, reason) if self.live else tenants.current(self.tenant)
        )
        snapshot = await taking
        permissions, targets = self._admit(snapshot)
        if not self.live:
            try:
                stored = await self._stored(snapshot, targets)
            except Unprovable as unprovable:
                reason = unprovable.reason
            else:
                if not snapshot.controls.switches.is_on("shadow"):
                    return self._bundle(snapshot, stored, None)
                return await self._shadow(snapshot, targets, stored)
        # The shared calculation has a later snapshot, so the permissions are read again.
        snapshot.controls.refuse_rewrites(families_of(targets))
        snapshot = await self.tenants.live(self.tenant, closures_of(targets))
        permissions, targets = self._admit(snapshot)
        answer = await self._live(snapshot, targets, permissions.is_admin)
        return self._bundle(snapshot, answer, reason)

    def _admit(self, snapshot: TenantSnapshot) -> tuple[Permissions, Sequence[Target]]:
        catalogue = self.tenants.store.catalogue
        permissions = Permissions(catalogue, snapshot.controls, self.caller)
        if self.targets:
            permissions.require(self.targets)
            return permissions, self.targets
        return permissions, list(filter(permissions.may_read, snapshot.controls.overview))

    async def _stored(self, snapshot: TenantSnapshot, targets: Sequence[Target]) -> Answer:
        cached = snapshot.cached
        key = self.consumer, *(target.selection for target in targets)
        answer: Answer | None = cached.answers.get(key)
        if answer is None:
            snapshot.controls.refuse_rewrites(families_of(targets))
            blocks = await snapshot.stored_blocks(targets, self.consumer)
            answer = cached.answers[key] = Answer.of(blocks, self.tenants.store.config)
            cached.answer_bytes += len(answer.blocks_json) + len(repr(key)) + 300
            self.tenants.keep(cached)
        return answer

    async def _live(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], with_ids: bool
    ) -> Answer:
        snapshot.controls.refuse_rewrites(families_of(targets))
        return Answer.of(await snapshot.live_blocks(targets, with_ids), self.tenants.store.config)

    async def _shadow(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], stored: Answer
    ) -> Bundle:
        live = await self._live(snapshot, targets, with_ids=False)
        agrees = live.content_digest == stored.content_digest
        metrics.SHADOW_COMPARISONS.labels("match" if agrees else "mismatch").inc()
        if not agrees:
            log.error("stored and live answers differ", extra={"tenant": self.tenant})
        return self._bundle(snapshot, live, FallbackReason.SHADOW)

    def _bundle(
        self, snapshot: TenantSnapshot, answer: Answer, reason: FallbackReason | None
    ) -> Bundle:
        return current_bundle(snapshot, answer, self.tenants.store.catalogue.version, reason)
