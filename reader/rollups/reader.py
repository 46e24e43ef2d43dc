"""Chooses between memory, a rollup's rows and the live pipeline."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import bson

from truetally.core.errors import InvalidPipeline
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document
from truetally.reader.change_buffer import BufferedRange
from truetally.reader.rollups.answers import Answer, Fallback
from truetally.reader.rollups.cache import RollupCache
from truetally.reader.rollups.choices import Choice, choose, explanation
from truetally.reader.rollups.live import check_collection_name, covering_time, run_live
from truetally.reader.rollups.stored import run_stored
from truetally.reader.rollups.tails import Tail, read_tail, require_identity
from truetally.reader.snapshots import SnapshotReader
from truetally.rollup import pipelines
from truetally.rollup.matching import try_shape
from truetally.rollup.shape import Shape
from truetally.store import metrics
from truetally.store.rollups import records, rows
from truetally.store.rollups.records import RECORDS_WATCH, Rollup

# Answers may take one part in this many of `max_cache_bytes`.
_CACHE_SHARE = 4


class _ChooseAgain(Exception):
    """The chosen build was replaced, dropped or started over."""


class RollupReader:
    def __init__(self, snapshots: SnapshotReader) -> None:
        self._snapshots, self._store = snapshots, snapshots.store
        max_bytes = self._store.config.max_cache_bytes // _CACHE_SHARE
        self._new_cache = partial(RollupCache, max_bytes=max_bytes)
        # The collection of each key of the position that the cursor follows.
        self._watched: dict[str, str] = {}

    async def aggregate(self, collection: str, pipeline: Any, live: bool = False) -> Answer:
        started = time.perf_counter()
        check_collection_name(collection)
        encoded = pipelines.encode(pipeline, self._store.caller_codec)
        answer = await self._retrying(lambda: self._answer(collection, pipeline, encoded, live))
        count, observe = metrics.read_meters(answer.read_source, answer.fallback_reason)
        count()
        observe(time.perf_counter() - started)
        return answer

    async def explain(self, collection: str, pipeline: Any) -> Document:
        check_collection_name(collection)
        shape = try_shape(pipelines.encode(pipeline, self._store.caller_codec))
        rollups = [it for it in await self.rollups() if it.collection == collection]
        return explanation(rollups, shape)

    async def rollups(self) -> list[Rollup]:
        return await self._retrying(lambda: records.read_rollups(self._store))

    async def _retrying[T](self, read: Callable[[], Awaitable[T]]) -> T:
        """MongoDB's refusal of a pipeline is a driver's error too, but no reason to try again."""

        async def attempt() -> T | InvalidPipeline:
            try:
                return await read()
            except InvalidPipeline as error:
                return error

        result = await self._snapshots.retrying(attempt)
        if isinstance(result, InvalidPipeline):
            raise result
        return result

    async def _answer(self, collection: str, pipeline: Any, encoded: bytes, live: bool) -> Answer:
        store, cache = self._store, self._snapshots.memory.part(self._new_cache)
        at: ClusterTime | None = None
        shape = None if live else try_shape(encoded)
        chosen = choose(cache.rollups_of(collection), shape)
        if isinstance(chosen, Fallback) and isinstance(shape, Shape):
            at = await covering_time(store, collection, pipeline)
            builds = await records.read_builds_at(
                store, at or await store.now(), collection=collection
            )
            chosen = choose(self._learn(cache, collection, builds), shape)
        while isinstance(chosen, Choice):
            try:
                if not chosen.plan.is_repeatable:
                    await self._cover_later_stages(collection, pipeline)
                return await self._from_rollup(cache, chosen, encoded)
            except _ChooseAgain:
                chosen = choose(cache.rollups_of(collection), shape)
            except Unprovable as cause:
                chosen = Fallback.of(cause.reason)
        at = at or await covering_time(store, collection, pipeline)
        as_of = at or await store.now()
        return Answer.of(await run_live(store, collection, pipeline, at), chosen, as_of)

    async def _cover_later_stages(self, collection: str, pipeline: Any) -> None:
        """They may read shards that the stream does not. Its next time is no earlier than this."""
        store = self._store
        if (await store.topology()).is_sharded and not await covering_time(
            store, collection, pipeline
        ):
            raise Unprovable(FallbackReason.UNCOUNTED)

    async def _from_rollup(self, cache: RollupCache, choice: Choice, encoded: bytes) -> Answer:
        store, (rollup, plan) = self._store, choice
        buffered, build = await self._catch_up(rollup), cache.build(rollup)
        tail = build.tail and build.tail.carried_to(buffered)
        if tail and (outcome := cache.recall(tail, encoded)) is not None:
            build.tail = tail
        else:
            tail = await self._current_tail(cache, choice, buffered)
            outcome = await run_stored(store, tail, plan)
            if plan.is_repeatable:
                cache.remember(tail, encoded, outcome)
        if isinstance(outcome, FallbackReason):
            raise Unprovable(outcome)
        if buffered.horizon is not None:  # on shards, a collection can be replaced with no event
            await require_identity(store, rollup)
        return Answer.of(bson.decode_all(outcome, store.caller_codec), rollup.name, tail.at)

    async def _catch_up(self, rollup: Rollup) -> BufferedRange:
        watches = [*rollup.watches, RECORDS_WATCH]
        self._watched[rollup.key] = rollup.collection
        self._snapshots.watch({rollup.key: watches})
        buffered = await self._snapshots.catch_up()
        if buffered.watches.get(rollup.key) != watches:  # another request knows better
            raise _ChooseAgain
        return buffered

    async def _current_tail(
        self, cache: RollupCache, choice: Choice, buffered: BufferedRange
    ) -> Tail:
        store, rollup = self._store, choice.rollup
        build = cache.build(rollup)
        async with build.gate:
            last = build.tail
            tail = last and last.carried_to(buffered)
            if tail and tail.suits(choice.plan.is_repeatable):
                build.tail = tail
                return tail
            standing = await rows.read_standing(store, rollup, buffered.at)
            listed = self._learn(cache, rollup.collection, standing.builds)
            if not any(_is_same(it, rollup) for it in listed):
                raise _ChooseAgain
            if last is None or last.cursor_id is not buffered.cursor_id:
                await require_identity(store, rollup)
            if build.has_given_up(standing.time):
                raise Unprovable(FallbackReason.STREAM_BEHIND)
            try:
                build.tail = tail = await read_tail(store, rollup, standing, buffered, last)
            except Unprovable as cause:
                if cause.reason is FallbackReason.STREAM_BEHIND:
                    build.give_up(standing.time)
                raise
            return tail

    def _learn(self, cache: RollupCache, collection: str, builds: list[Rollup]) -> list[Rollup]:
        listed = records.current(builds)
        cache.set_rollups(collection, listed)
        keys = {it.key for it in listed}
        for key, watched in list(self._watched.items()):
            if watched == collection and key not in keys:
                self._watched.pop(key, None)
                self._snapshots.watch({key: None})
        return listed


def _is_same(one: Rollup, other: Rollup) -> bool:
    return (one.id, one.rows, one.state) == (other.id, other.rows, other.state)
