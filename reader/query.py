"""One current query: stored if that can be proved, otherwise live, and never a mixture."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from truetally.core.access import Caller
from truetally.core.catalogue import Target
from truetally.core.lifecycle import FallbackReason
from truetally.reader.bundle import Answer, Bundle, current_bundle
from truetally.reader.permissions import Permissions
from truetally.store import metrics
from truetally.store.feed import Unprovable
from truetally.store.observation import Observation, closures_of, families_of
from truetally.store.observer import Observer

log = logging.getLogger("truetally.reader")


@dataclass(slots=True)
class Query:
    observer: Observer
    tenant: str
    targets: Sequence[Target]
    caller: Caller
    consumer: str | None
    live: bool

    async def answer(self) -> Bundle:
        observation = await self.observer.observe(self.tenant)
        permissions, targets = self._admit(observation)
        reason = FallbackReason.REQUESTED
        if not self.live:
            try:
                stored = await self._stored(observation, targets)
            except Unprovable as unprovable:
                reason = unprovable.reason
            else:
                if not observation.controls.switches.is_on("shadow"):
                    return self._bundle(observation, stored, None)
                return await self._shadow(observation, targets, stored)
        # The shared calculation has a later snapshot, so the permissions are read again.
        observation.controls.refuse_rewrites(families_of(targets))
        observation = await self.observer.observe_live(self.tenant, closures_of(targets))
        permissions, targets = self._admit(observation)
        answer = await self._live(observation, targets, permissions.is_admin)
        return self._bundle(observation, answer, reason)

    def _admit(self, observation: Observation) -> tuple[Permissions, Sequence[Target]]:
        catalogue = self.observer.store.catalogue
        permissions = Permissions(catalogue, observation.controls, self.caller)
        if self.targets:
            permissions.require(self.targets)
            return permissions, self.targets
        return permissions, list(filter(permissions.may_read, observation.controls.overview))

    async def _stored(self, observation: Observation, targets: Sequence[Target]) -> Answer:
        snapshot = observation.snapshot
        key = self.consumer, *(target.selection for target in targets)
        answer: Answer | None = snapshot.answers.get(key)
        if answer is None:
            observation.controls.refuse_rewrites(families_of(targets))
            blocks = await observation.stored_blocks(targets, self.consumer)
            answer = snapshot.answers[key] = Answer.of(blocks, self.observer.store.config)
            snapshot.answer_bytes += len(answer.blocks_json) + len(repr(key)) + 300
            self.observer.keep(snapshot)
        return answer

    async def _live(
        self, observation: Observation, targets: Sequence[Target], with_ids: bool
    ) -> Answer:
        observation.controls.refuse_rewrites(families_of(targets))
        return Answer.of(
            await observation.live_blocks(targets, with_ids), self.observer.store.config
        )

    async def _shadow(
        self, observation: Observation, targets: Sequence[Target], stored: Answer
    ) -> Bundle:
        live = await self._live(observation, targets, with_ids=False)
        agrees = live.content_digest == stored.content_digest
        metrics.SHADOW_COMPARISONS.labels("match" if agrees else "mismatch").inc()
        if not agrees:
            log.error("stored and live answers differ", extra={"tenant": self.tenant})
        return self._bundle(observation, live, FallbackReason.SHADOW)

    def _bundle(
        self, observation: Observation, answer: Answer, reason: FallbackReason | None
    ) -> Bundle:
        return current_bundle(observation, answer, self.observer.store.catalogue.version, reason)
