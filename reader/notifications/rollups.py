"""Finds which subscribers' part of a rollup changed. None hears of another's part."""

import time
from collections.abc import Iterable
from functools import partial
from itertools import groupby

from pymongo.errors import OperationFailure

from truetally.core.lifecycle import Unprovable
from truetally.core.times import ClusterTime, to_timestamp
from truetally.mongo.queries import Document
from truetally.mongo.watches import Watch
from truetally.reader.change_buffer import BufferedRange
from truetally.reader.notifications.changes import ROLLUP, Changes
from truetally.reader.notifications.poller import Behind, Poller, Topic
from truetally.reader.notifications.subscription import Subscription, parse_id
from truetally.reader.snapshots import SnapshotReader
from truetally.rollup.pipelines import signature
from truetally.source.rollups.changes import is_touched
from truetally.source.rollups.owners import affected_owners
from truetally.source.rollups.reads import is_evaluation_error
from truetally.store.rollups.records import RECORDS_WATCH, ROLLUPS, Rollup, read_rollups

# Where the cursor cannot say what changed, everybody is told to read again this often.
_BLIND_SECONDS = 5.0
# A client that was away longer is always told to. Whether its old snapshot can still be read
# depends on what others wrote.
_RESUME_SECONDS = 60


class _Part(Topic):
    """The documents of one rollup that pass `owner`, which is empty for all of them."""

    def __init__(self, rollup: Rollup, owner: Document, at: ClusterTime) -> None:
        super().__init__((_version(rollup), signature(owner)), at)
        self.rollup, self.owner = rollup, owner
        self.at = at
        self.changed_at: ClusterTime = 0

    def publish(self, at: ClusterTime, has_changed: bool) -> None:
        self.at = at
        if has_changed:
            self.changed_at = at
            self.wake()


class _Listener:
    def __init__(self, start: ClusterTime, has_missed: bool, part: _Part) -> None:
        self._part = part
        self._through = start
        self._has_missed = has_missed

    def take(self) -> Changes:
        if not self.waiting():
            return {}
        self._through, self._has_missed = max(self._through, self._part.changed_at), False
        return {ROLLUP: self._through}

    def waiting(self) -> Iterable[str]:
        return [ROLLUP] if self._has_missed or self._part.changed_at > self._through else []


class RollupHub:
    """A subscription ends when its rollup is dropped, replaced or bound to other claims."""

    def __init__(self, snapshots: SnapshotReader) -> None:
        self._snapshots = snapshots
        self._store = snapshots.store
        self._poller = Poller(self._store, self._look)
        # The parts whose rollups were current when the cursor had reached this time.
        self._confirmed: tuple[set[object], ClusterTime] = set(), 0
        self._seen_at = 0.0

    async def subscribe(self, rollup: Rollup, owner: Document, after: str | None) -> Subscription:
        last_id = parse_id(after)
        while True:
            self._snapshots.watch({rollup.key: _watches(rollup)})
            buffered = await self._catch_up()
            at = buffered.at if buffered else await self._store.now(rollup.collection)
            part = _Part(rollup, owner, at)
            has_missed = last_id is not None and await self._has_missed(part, last_id, buffered)
            if subscription := self._poller.join(part, partial(_Listener, at, has_missed), last_id):
                return subscription

    async def close(self) -> None:
        await self._poller.close()

    async def _catch_up(self) -> BufferedRange | None:
        try:
            return await self._snapshots.catch_up()
        except Unprovable:
            return None

    async def _has_missed(
        self, part: _Part, last_id: ClusterTime, buffered: BufferedRange | None
    ) -> bool:
        away_seconds = to_timestamp(part.at).time - to_timestamp(last_id).time
        if buffered is None or last_id > part.at or away_seconds > _RESUME_SECONDS:
            return True
        return bool(await self._changed([part], last_id, buffered))

    async def _look(self, parts: list[_Part]) -> float:
        started, buffered = time.monotonic(), await self._catch_up()
        if buffered is None and started - self._seen_at < _BLIND_SECONDS:
            raise Behind
        parts = await self._still_current(parts, buffered)
        if buffered is None:
            now = await self._store.now(*{it.rollup.collection for it in parts})
            for part in parts:
                part.publish(now, True)
        else:
            await self._follow(parts, buffered)
        self._seen_at = time.monotonic()
        return max((await self._store.topology()).poll_seconds, self._seen_at - started)

    async def _follow(self, parts: list[_Part], buffered: BufferedRange) -> None:
        def place(part: _Part) -> tuple[str, ClusterTime]:
            return part.rollup.id, part.at

        behind = sorted((it for it in parts if it.at < buffered.at), key=place)
        for (_, after), group in groupby(behind, place):
            alike = list(group)
            # A cursor without this rollup's watches has seen none of its changes.
            if buffered.watches.get(alike[0].rollup.key) == _watches(alike[0].rollup):
                changed = await self._changed(alike, after, buffered)
                for number, part in enumerate(alike):
                    part.publish(buffered.at, number in changed)

    async def _changed(
        self, parts: list[_Part], after: ClusterTime, buffered: BufferedRange
    ) -> set[int]:
        """The places of those that changed since `after`. In doubt, all of them."""
        definition, everyone = parts[0].rollup.definition, set(range(len(parts)))
        try:
            span = buffered.span(after)
            if span.replaces(definition.collection, *definition.joined_collections):
                return everyone
            if not is_touched(definition, span):
                return set()
            if not any(it.owner for it in parts):
                return everyone
            source = self._store.database[definition.collection]
            with buffered.in_time():
                return await affected_owners(source, definition, span, [it.owner for it in parts])
        except Unprovable:
            return everyone
        except OperationFailure as error:
            if not is_evaluation_error(error):
                raise
            return everyone

    async def _still_current(
        self, parts: list[_Part], buffered: BufferedRange | None
    ) -> list[_Part]:
        """Ends the others. The records are read only if they may have changed."""
        versions = {_version(it.rollup) for it in parts}
        if buffered is None or not self._are_confirmed(parts, versions, buffered):
            rollups = {it.id: it for it in await read_rollups(self._store)}
            versions &= set(map(_version, rollups.values()))
            for part in parts:
                rollup = rollups.get(part.rollup.id)
                self._snapshots.watch({part.rollup.key: _watches(rollup) if rollup else None})
                if _version(part.rollup) not in versions:
                    part.end()
        self._confirmed = versions, buffered.at if buffered else 0
        return [it for it in parts if _version(it.rollup) in versions]

    def _are_confirmed(
        self, parts: list[_Part], versions: set[object], buffered: BufferedRange
    ) -> bool:
        confirmed, at = self._confirmed
        rollups = {it.rollup.id: it.rollup for it in parts}.values()
        return (
            versions <= confirmed
            and at >= buffered.start
            and not buffered.span(at).touches(ROLLUPS)
            and all(buffered.watches.get(it.key) == _watches(it) for it in rollups)
        )


def _watches(rollup: Rollup) -> list[Watch]:
    """The same as its answers need, so that both share the cursor."""
    return [*rollup.watches, RECORDS_WATCH]


def _version(rollup: Rollup) -> object:
    return rollup.id, rollup.rows, rollup.encoded_example, rollup.by, tuple(rollup.claims.items())
