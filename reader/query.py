"""One current query: stored if that can be proved, otherwise live, and never a mixture."""

from collections.abc import Sequence
from dataclasses import dataclass

from truetally.core.access import Caller
from truetally.core.catalogue import Target
from truetally.core.lifecycle import FallbackReason, Lifecycle, Unprovable
from truetally.reader.bundle import Answer, Bundle, current_bundle
from truetally.reader.permissions import Permissions
from truetally.reader.tenant_snapshot import TenantSnapshot, closures_of, families_of
from truetally.reader.tenants import TenantReader
from truetally.store import metrics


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
            read = self._shadow if snapshot.controls.switches.is_on("shadow") else self._served
            try:
                return await read(snapshot, targets, permissions)
            except Unprovable as unprovable:
                reason = unprovable.reason
        # The shared calculation has a later snapshot, so the permissions are read again.
        snapshot.controls.refuse_rewrites(families_of(targets))
        snapshot = await tenants.live(self.tenant, closures_of(targets), permissions.is_admin)
        permissions, targets = self._admit(snapshot)
        return self._bundle(snapshot, await self._live(snapshot, targets, permissions), reason)

    def _admit(self, snapshot: TenantSnapshot) -> tuple[Permissions, Sequence[Target]]:
        catalogue = self.tenants.store.catalogue
        permissions = Permissions(catalogue, snapshot.controls, self.caller)
        if self.targets:
            permissions.require(self.targets)
            return permissions, self.targets
        return permissions, list(filter(permissions.may_read, snapshot.controls.overview))

    async def _served(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], permissions: Permissions
    ) -> Bundle:
        return self._bundle(snapshot, await self._stored(snapshot, targets, permissions), None)

    async def _stored(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], permissions: Permissions
    ) -> Answer:
        cached, key = snapshot.cached, (self.consumer, *(target.selection for target in targets))
        answer: Answer | None = cached.answers.get(key)
        if answer is not None:
            return answer
        # Only admins get the ids of unclassified documents, so such an answer is kept for each.
        with_ids = permissions.is_admin
        answer = cached.answers.get((key, with_ids))
        if answer is None:
            snapshot.controls.refuse_rewrites(families_of(targets))
            blocks = await snapshot.stored_blocks(targets, self.consumer, with_ids)
            answer = Answer.of(blocks, self.tenants.store.config)
            if not snapshot.has_read_clock:
                is_for_all = all(block["lifecycle"] == Lifecycle.FRESH for block in blocks)
                cached.answers[key if is_for_all else (key, with_ids)] = answer
                cached.answer_bytes += len(answer.blocks_json) + len(repr(key)) + 300
            self.tenants.keep(cached)
        return answer

    async def _live(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], permissions: Permissions
    ) -> Answer:
        snapshot.controls.refuse_rewrites(families_of(targets))
        blocks = await snapshot.live_blocks(targets, permissions.is_admin)
        return Answer.of(blocks, self.tenants.store.config)

    async def _shadow(
        self, snapshot: TenantSnapshot, targets: Sequence[Target], permissions: Permissions
    ) -> Bundle:
        """The live answer, once compared. Raises Unprovable if there is nothing to compare."""
        controls, families = snapshot.controls, families_of(targets)
        controls.refuse_rewrites(families)
        refusal = controls.refusal(families, self.consumer)
        try:
            agrees = await snapshot.rows_agree(targets)
        except Unprovable as unprovable:
            raise Unprovable(refusal or unprovable.reason) from None
        metrics.SHADOW_COMPARISONS.labels("match" if agrees else "mismatch").inc()
        reason = refusal or FallbackReason.SHADOW
        return self._bundle(snapshot, await self._live(snapshot, targets, permissions), reason)

    def _bundle(
        self, snapshot: TenantSnapshot, answer: Answer, reason: FallbackReason | None
    ) -> Bundle:
        return current_bundle(snapshot, answer, self.tenants.store.catalogue.version, reason)
