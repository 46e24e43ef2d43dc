"""Chooses between memory, a rollup's rows and the live pipeline."""

import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar

import bson
from cachetools import LRUCache

from truetally.core.errors import InvalidPipeline
from truetally.core.lifecycle import FallbackReason, Unprovable
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Gate
from truetally.mongo.queries import Document
from truetally.reader.change_buffer import BufferedRange
from truetally.reader.rollups.answers import Answer, Fallback
from truetally.reader.rollups.live import check_collection_name, run_live
from truetally.reader.rollups.stored import run_stored
from truetally.reader.rollups.tails import Tail, read_tail, require_identity
from truetally.reader.snapshots import Memory, SnapshotReader
from truetally.rollup import pipelines
from truetally.rollup.matching import Mismatch, Plan, match_shape, try_shape
from truetally.rollup.shape import Shape
from truetally.store import metrics
from truetally.store.rollups import records, rows
from truetally.store.rollups.records import RECORDS_WATCH, Rollup, State

T = TypeVar("T")

_CACHE_SHARE = 4
_ANSWER_OVERHEAD_BYTES = 500


class Choice(NamedTuple):
    rollup: Rollup
    plan: Plan


class _Remembered(NamedTuple):
    version: object
    documents: bytes
    size: int


class _Replaced(Exception):
    """The chosen build is no longer the one to use."""


class _Known:
    """What one process remembers. The lists are hints, and a tail's snapshot confirms them."""

    def __init__(self, memory: Memory, max_bytes: int) -> None:
        self.memory = memory
        self.lists: dict[str, list[Rollup]] = {}
        self.tails: dict[str, Tail] = {}
        self.gates: dict[str, Gate] = {}
        self.answers: LRUCache[tuple[str, bytes], _Remembered] = LRUCache(
            max_bytes, lambda it: it.size
        )
        self.answers_lock = threading.Lock()


class RollupReader:
    def __init__(self, snapshots: SnapshotReader) -> None:
        self._snapshots, self._store = snapshots, snapshots.store
        max_bytes = self._store.config.max_cache_bytes // _CACHE_SHARE
        self._new_known = lambda memory: _Known(memory, max_bytes)
        self._watched: dict[str, Rollup] = {}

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
        verdicts = {it.name: _choose([it], shape) for it in rollups}
        chosen = _choose(rollups, shape)
        fallback = chosen if isinstance(chosen, Fallback) else None
        return {
            "rollup": chosen.rollup.name if isinstance(chosen, Choice) else None,
            "fallback_reason": fallback and fallback.reason.value,
            "reason": fallback and fallback.detail,
            "rollups": [
                {
                    "name": name,
                    "serves": isinstance(it, Choice),
                    "reason": it.detail if isinstance(it, Fallback) else None,
                }
                for name, it in verdicts.items()
            ],
        }

    async def rollups(self) -> list[Rollup]:
        return await self._retrying(lambda: records.read_rollups(self._store))

    async def _retrying(self, read: Callable[[], Awaitable[T]]) -> T:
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
        store, known = self._store, self._snapshots.memory.part(self._new_known)
        at: ClusterTime | None = None
        shape = None if live else try_shape(encoded)
        chosen = _choose(known.lists.get(collection, []), shape)
        if isinstance(chosen, Fallback) and isinstance(shape, Shape):
            at = await store.now(collection)
            self._learn(
                known, collection, await records.read_builds_at(store, at, collection=collection)
            )
            chosen = _choose(known.lists.get(collection, []), shape)
        while isinstance(chosen, Choice):
            try:
                return await self._from_rollup(known, chosen, encoded)
            except _Replaced:
                chosen = _choose(known.lists.get(collection, []), shape)
            except Unprovable as cause:
                chosen = Fallback.of(cause.reason)
        at = at or await store.now(collection)
        return Answer.of(await run_live(store, collection, pipeline, at), chosen, at)

    async def _from_rollup(self, known: _Known, choice: Choice, encoded: bytes) -> Answer:
        store, (rollup, plan) = self._store, choice
        watches = [*rollup.watches, RECORDS_WATCH]
        self._watched[rollup.id] = rollup
        self._snapshots.watch({rollup.key: watches})
        buffered = await self._snapshots.catch_up()
        if buffered.watches.get(rollup.key) != watches:  # another thread took them away
            raise _Replaced
        tail = known.tails.get(rollup.id)
        tail = tail and tail.carried_to(buffered)
        question = rollup.id, encoded
        with known.answers_lock:
            remembered = known.answers.get(question)
        if tail and remembered and remembered.version is tail.version:
            known.tails[rollup.id], documents = tail, remembered.documents
        else:
            tail = await self._tail(known, choice, buffered)
            documents = await run_stored(store, tail, plan)
            size = len(documents) + len(encoded) + _ANSWER_OVERHEAD_BYTES
            if plan.is_repeatable and size <= known.answers.maxsize:
                with known.answers_lock:
                    known.answers[question] = _Remembered(tail.version, documents, size)
        if buffered.horizon is not None:  # on shards, a collection can be replaced with no event
            await require_identity(store, rollup)
        return Answer.of(bson.decode_all(documents, store.caller_codec), rollup.name, tail.at)

    async def _tail(self, known: _Known, choice: Choice, buffered: BufferedRange) -> Tail:
        store, rollup = self._store, choice.rollup
        async with known.gates.get(rollup.id) or known.gates.setdefault(
            rollup.id, known.memory.gate()
        ):
            last = known.tails.get(rollup.id)
            tail = last and last.carried_to(buffered)
            if not (tail and tail.suits(choice.plan.is_repeatable)):
                standing = await rows.read_standing(store, rollup, buffered.at)
                self._learn(known, rollup.collection, standing.builds)
                listed = known.lists.get(rollup.collection, [])
                if not any(_is_same(it, rollup) for it in listed):
                    raise _Replaced
                if last is None or last.cursor_id is not buffered.cursor_id:
                    await require_identity(store, rollup)
                tail = await read_tail(store, rollup, standing, buffered, last)
            known.tails[rollup.id] = tail
            return tail

    def _learn(self, known: _Known, collection: str, builds: list[Rollup]) -> None:
        if listed := records.current(builds):
            known.lists[collection] = listed
        else:
            known.lists.pop(collection, None)
        ids = {it.id for it in listed}
        for rollup in list(self._watched.values()):
            if rollup.collection == collection and rollup.id not in ids:
                self._watched.pop(rollup.id, None)
                self._snapshots.watch({rollup.key: None})
                known.tails.pop(rollup.id, None)
                known.gates.pop(rollup.id, None)


def _choose(rollups: list[Rollup], shape: Shape | Mismatch | None) -> Choice | Fallback:
    """The smallest that serves the pipeline. With no shape, the caller wants none."""
    if shape is None:
        return Fallback.of(FallbackReason.REQUESTED)
    if isinstance(shape, Mismatch):
        return Fallback(FallbackReason.UNSUPPORTED, shape.reason)
    plans = [(it, match_shape(it.definition, shape)) for it in rollups]
    matching = [Choice(it, plan) for it, plan in plans if isinstance(plan, Plan)]
    if fresh := [it for it in matching if it.rollup.state is State.FRESH]:
        return min(fresh, key=lambda it: it.rollup.estimated_rows)
    for rollup, _ in matching:
        is_building = rollup.state is State.BUILDING
        fallback = Fallback.of(FallbackReason.REBUILDING if is_building else FallbackReason.STALE)
        return fallback._replace(detail=rollup.problem or fallback.detail)
    reasons = [plan.reason for _, plan in plans if isinstance(plan, Mismatch)]
    if len(reasons) > 1:
        reasons = [f"{it.name}: {reason}" for it, reason in zip(rollups, reasons, strict=True)]
    no_rollup = Fallback.of(FallbackReason.NO_ROLLUP)
    return no_rollup._replace(detail=" ".join(reasons) or no_rollup.detail)


def _is_same(one: Rollup, other: Rollup) -> bool:
    return (one.id, one.rows, one.state) == (other.id, other.rows, other.state)
