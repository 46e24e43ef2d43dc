"""Builds a rollup of any size, in bounded memory, and resumes after a kill.

One range of ids at a time is counted at the position and added to the rows. The fold keeps current
what lies behind the frontier. Once that is at the end, the rows can serve.
"""

import logging
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from pymongo.errors import PyMongoError

from truetally.core.errors import TruetallyError
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain, is_outage, is_snapshot_lost, is_too_large
from truetally.mongo.queries import Document, Session
from truetally.projector.rollups.audits import compare
from truetally.projector.term import Term
from truetally.source.ranges import IdRange, next_range
from truetally.source.rollups.counts import MAX_DELTA_BYTES, Counts, DeltaTooLarge
from truetally.store import position
from truetally.store.rollups import records, rows, updates
from truetally.store.rollups.records import Rollup, State

log = logging.getLogger("truetally.projector")

# The fold waits while a range is counted. Ranges grow up to one time, and shrink past the other.
_RANGE_SECONDS = 4.0
_SLOW_SECONDS = 20.0
_FIRST_RANGE_SHARE = 10
_LONG_RANGE_FACTOR = 4
# A range may write this many times more rows than a fold, since the next may write them again.
_ROWS_FACTOR = 6
_FILL = 0.8


class Builder:
    def __init__(self, term: Term, only: str | None) -> None:
        self._term, self._store = term, term.store
        self._only = {"_id": only} if only else {}
        # By collection of rows: the documents in the next range, and the most that one may have.
        self._sizes: dict[str | None, tuple[int, int]] = {}

    def run(self) -> None:
        """Takes turns among the builds, so that no long or failing one holds the others up."""
        store = self._store
        failures: dict[str, TruetallyError] = {}
        while True:
            for built in run_sync(records.read_builds(store, built_at=None, **self._only)):
                if built.state is State.FRESH:
                    self._promote(built)
            waiting = run_sync(records.read_builds(store, state=State.BUILDING, **self._only))
            waiting = [it for it in waiting if it.id not in failures]
            if not waiting:
                break
            for rollup in waiting:
                try:
                    self._advance(rollup)
                except (PyMongoError, DeltaTooLarge) as error:
                    if is_outage(error):
                        raise
                    failures[rollup.id] = _explained(error)
                    problem = str(failures[rollup.id])
                    self._commit(partial(records.update, store, rollup=rollup, problem=problem))
        if not self._only:
            run_sync(rows.remove_orphans(store))
        for failure in failures.values():
            raise failure

    def _advance(self, rollup: Rollup) -> None:
        size, largest = self._sizes.get(rollup.rows) or self._first_sizes(rollup)
        self._term.fold_to_now()
        started = time.monotonic()
        try:
            room = self._count_next_range(rollup, size)
        except (DeltaTooLarge, PyMongoError) as error:
            is_size = isinstance(error, DeltaTooLarge) or is_too_large(error)
            if size == 1 or not (is_size or is_snapshot_lost(error)):
                raise
            self._sizes[rollup.rows] = size // 2, size // 2
        else:
            seconds = time.monotonic() - started
            growth = max(min(room, _RANGE_SECONDS / seconds), min(_SLOW_SECONDS / seconds, 1))
            self._sizes[rollup.rows] = min(int(size * growth) or 1, largest), largest

    def _first_sizes(self, rollup: Rollup) -> tuple[int, int]:
        config = self._store.config
        largest = config.max_recount_documents
        if 1 < rollup.estimated_rows / config.max_fold_rows < _ROWS_FACTOR:
            # Each range would write most of the rows again, so few long ones are much quicker.
            return _LONG_RANGE_FACTOR * largest, _LONG_RANGE_FACTOR * largest
        return largest // _FIRST_RANGE_SHARE or 1, largest

    def _count_next_range(self, rollup: Rollup, size: int) -> float:
        """Returns how many times larger the next can be."""
        store = self._store
        limit = _ROWS_FACTOR * store.config.max_fold_rows if size > 1 else 1 << 62
        with self._term.paused_fold() as stood:
            at = stood.times.get(rollup.key)
            if at is None:
                return 1
            source = store.database[rollup.collection]
            ids = run_sync(next_range(source, {}, rollup.frontier, size, at, collation=None))
            counts = Counts(store.database, rollup.layout, ids)
            delta = run_sync(counts.of_all(at, limit))
            before = updates.Before(run_sync(store.now(*rollup.pinned.values())))
            update = run_sync(updates.after_delta(store, rollup, delta, before, (counts, at)))
            if not self._commit(partial(self._save, rollup, at, ids, size, update)):
                return 1
        return _FILL * min(limit / (len(delta) + 1), MAX_DELTA_BYTES / (delta.bytes + 1))

    async def _save(
        self,
        rollup: Rollup,
        at: ClusterTime,
        ids: IdRange,
        size: int,
        update: updates.Update,
        session: Session,
    ) -> bool:
        """False if the build was dropped or started over meanwhile."""
        store = self._store
        if (await position.read_position(store, session)).times.get(rollup.key) != at:
            return False
        progress: Document = {"frontier": ids.through, "counted": rollup.counted + size}
        if not ids.through:
            progress |= {"state": State.FRESH, "built_at": rollup.built_at and records.utc_now()}
        if not await records.update(store, session, rollup, problem=None, **progress):
            return False
        await rows.write(store, session, rollup, *update)
        return True

    def _promote(self, rollup: Rollup) -> None:
        """Lets a complete build take the place of the older ones of its name."""
        store = self._store
        audit = compare(self._term, rollup) if rollup.audits else None

        async def promote(session: Session) -> bool:
            if rollup.audits and not await records.read_build(store, rollup.audits, session):
                return bool(await records.delete(store, session, _id=rollup.id))
            fields = {"built_at": records.utc_now(), "audits": None, "audit": audit}
            if is_there := await records.update(store, session, rollup, **fields):
                await records.delete_superseded(store, session, rollup)
            return is_there

        self._sizes.pop(rollup.rows, None)
        if self._commit(promote):
            log.info("built a rollup", extra={"rollup": rollup.name})

    def _commit(self, work: Callable[[Session], Coroutine[Any, Any, bool]]) -> bool:
        return self._term.transact(lambda session: run_sync(work(session)))


def _explained(error: PyMongoError | DeltaTooLarge) -> TruetallyError:
    if isinstance(error, PyMongoError):
        return explain(error)
    return TruetallyError(
        f"One document gives over {MAX_DELTA_BYTES >> 20} MiB of values to keep. Narrow the "
        "$lookup or $unwind that multiplies it."
    )
