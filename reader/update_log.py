"""What recent changes did to each tenant, counted once for all requests and subscribers."""

from collections import defaultdict
from typing import NamedTuple

from truetally.core.classifier import Classifier
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.mongo.queries import Document
from truetally.reader.change_buffer import BufferedRange
from truetally.store.activity import TenantUpdate, break_in, read_activity
from truetally.store.identity import catalogue_identity, same_identity
from truetally.store.schema import require_format
from truetally.store.store import Store

# With more changed documents than this, reading a tenant's rows again is cheaper.
_MAX_DOCUMENTS = 1_000
_UPDATE_BYTES = 1_000
_CELL_BYTES = 600


class LoggedRange(NamedTuple):
    """Has every tenant's updates in (start, buffered.at].

    An update cannot be split, so counts can be carried forward only from an earlier range's `at`,
    and only if that range has the same `log`.
    """

    buffered: BufferedRange
    start: ClusterTime
    identity: Document
    log: dict[str, list[TenantUpdate]]
    fleet_changed_at: ClusterTime = 0
    size: int = 0

    def updates(self, tenant: str, after: ClusterTime) -> list[TenantUpdate]:
        found = []
        for update in reversed(self.log.get(tenant, ())):
            if update.at <= after:
                break
            if update.at <= self.buffered.at:
                found.append(update)
        return found[::-1]


class UpdateLog:
    def __init__(self, store: Store, classifier: Classifier, gate: Gate) -> None:
        self._store = store
        self._classifier = classifier
        self._gate = gate
        self._latest: LoggedRange | None = None

    async def through(self, buffered: BufferedRange) -> LoggedRange:
        """A range that ends at `buffered.at`, or later if another request has got further."""
        async with self._gate:
            # Taken out while it changes, so that an exception at any point leaves nothing behind.
            latest, self._latest = self._latest, None
            if latest is None or latest.buffered.cursor_id is not buffered.cursor_id:
                await require_format(self._store)
                latest = await self._begin(buffered)
            elif buffered.at > latest.buffered.at:
                latest = await self._extend(latest, buffered)
            elif buffered.deadline > latest.buffered.deadline:
                latest = latest._replace(
                    buffered=latest.buffered._replace(deadline=buffered.deadline)
                )
            self._latest = latest
            return latest

    async def _begin(
        self, buffered: BufferedRange, identity: Document | None = None
    ) -> LoggedRange:
        identity = identity or await catalogue_identity(self._store)
        return LoggedRange(buffered, buffered.at, identity, defaultdict(list))

    async def _extend(self, latest: LoggedRange, buffered: BufferedRange) -> LoggedRange:
        try:
            return await self._counted(latest, buffered)
        except Unprovable as unprovable:
            is_same = unprovable.reason is FallbackReason.PENDING_WRITES
            return await self._begin(buffered, latest.identity if is_same else None)

    async def _counted(self, latest: LoggedRange, buffered: BufferedRange) -> LoggedRange:
        store, span = self._store, buffered.span(latest.buffered.at)
        # On shards, `movePrimary` can replace a collection with no event.
        if span.has_late_events and not same_identity(
            latest.identity, await catalogue_identity(store)
        ):
            raise Unprovable(FallbackReason.SOURCE_CHANGED)
        if not span.events:
            return latest._replace(buffered=buffered)
        if break_in(store, span):
            raise Unprovable(FallbackReason.SOURCE_CHANGED)
        is_large = len(span.histories(store.source.name)) > _MAX_DOCUMENTS
        if is_large or latest.size > store.config.max_buffer_bytes:
            raise Unprovable(FallbackReason.PENDING_WRITES)
        with buffered.in_time():
            activity = await read_activity(store, self._classifier, span)
        for tenant, update in activity.updates.items():
            latest.log[tenant].append(update)
        return latest._replace(
            buffered=buffered,
            fleet_changed_at=max(latest.fleet_changed_at, activity.fleet_changed_at),
            size=latest.size + sum(map(_size, activity.updates.values())),
        )


def _size(update: TenantUpdate) -> int:
    cells = (
        _CELL_BYTES + len(row) + sum(map(len, it)) + 100 * len(it) for *_, row, it in update.cells
    )
    return _UPDATE_BYTES + sum(cells)
