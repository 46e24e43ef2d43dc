"""Rollups as the daemon keeps them: one projection for each build, and the tasks around them."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from pymongo.errors import OperationFailure

from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explain
from truetally.mongo.queries import Session
from truetally.mongo.watches import Watch
from truetally.projector.folder import Reopen
from truetally.projector.projection import (
    PeriodicTask,
    Projection,
    StartOver,
    TooManyRows,
    Write,
    max_rows_for,
)
from truetally.projector.rollups.audits import schedule_audits
from truetally.projector.rollups.building import Builder
from truetally.projector.rollups.siblings import Siblings
from truetally.projector.rollups.sources import obstacle
from truetally.projector.term import Term
from truetally.rollup.rows import RowsDamaged
from truetally.source.ranges import IdRange
from truetally.source.rollups.changes import NoEarlierSnapshot, count_changes, is_touched
from truetally.source.rollups.counts import Counts, DeltaTooLarge
from truetally.source.rollups.description import describe
from truetally.store.identity import identity_of, same_identity
from truetally.store.rollups import records, rows, updates
from truetally.store.rollups.records import RECORDS_WATCH, Rollup, State

log = logging.getLogger("truetally.projector")

_BACKLOG_FACTOR = 3
# One transaction of the application's cannot be halved, so it may write this many times more.
_UNDIVIDED_FACTOR = 5


class Rollups:
    list_watches: Sequence[Watch] = (RECORDS_WATCH,)

    def __init__(self, term: Term) -> None:
        self._term = term
        self._has_work = threading.Event()

    def projections(self) -> Sequence[Projection]:
        builds = run_sync(records.read_builds(self._term.store))
        self._has_work.set()
        siblings = Siblings(self._term.store.database, builds)
        return [RollupProjection(self._term, it, siblings, self._has_work) for it in builds]

    def tasks(self, only_job: str | None) -> Sequence[PeriodicTask]:
        """A command's job is the id of the build that it waits for."""
        config = self._term.store.config
        builder = Builder(self._term, only_job)
        builds = PeriodicTask(
            "rollup builds", 3 * config.lease_seconds, builder.run, self._has_work
        )
        if only_job:
            return [builds]
        pause = min(60, config.audit_hours * 3600)
        return [builds, PeriodicTask("rollup audits", pause, partial(schedule_audits, self._term))]


class RollupProjection:
    def __init__(
        self, term: Term, rollup: Rollup, siblings: Siblings, has_work: threading.Event
    ) -> None:
        self._term, self._store = term, term.store
        self._rollup = self._begun = rollup
        self._siblings = siblings
        self._has_work = has_work
        self.key = rollup.key

    @property
    def watches(self) -> Sequence[Watch]:
        return self._rollup.watches

    def check(self, position: ClusterTime | None) -> None:
        rollup = self._rollup
        if position is None or (rollup.state is State.STALE and not rollup.problem):
            raise StartOver("first-start")
        identity = run_sync(identity_of(self._store, rollup.pinned))
        if not same_identity(rollup.identity, identity) and not self._is_gone():
            raise StartOver("source-changed")

    def invalidate(self, cause: str, session: Session) -> None:
        run_sync(records.mark_stale(self._store, session, self._rollup))

    def begin(self, cause: str) -> tuple[ClusterTime, Write]:
        store, old = self._store, self._rollup
        new = replace(old, rows=rows.next_name(old), starts=old.starts + 1, frontier=[], counted=0)
        # Taken first: a collection that is replaced from here on fails the next `check`.
        sources = run_sync(identity_of(store, old.pinned))
        collation = run_sync(describe(store.database[old.collection])).collation
        problem = obstacle(store.database, old.definition)
        try:
            run_sync(rows.create(store, new, collation))
        except OperationFailure as error:
            # A command in another process may be waiting for this build.
            run_sync(records.update(store, None, old, problem=str(explain(error))))
            raise
        now = run_sync(store.now(*([] if problem else new.pinned.values())))
        identity = run_sync(identity_of(store, new.pinned))
        is_steady = same_identity({**sources, "rows": identity["rows"]}, identity)
        self._begun = new = replace(
            new,
            state=State.STALE if problem else State.BUILDING,
            problem=problem,
            identity=identity if is_steady else None,
            is_collated=collation is not None,
        )
        return now, lambda session: run_sync(records.save_start(store, session, new))

    def is_cheaper_to_recount(self, span: Span) -> bool:
        return False

    def prepare(self, span: Span) -> Write:
        usual = self._store.config.max_fold_rows
        try:
            return self._fold(span, max_rows_for(span, usual, _BACKLOG_FACTOR))
        except DeltaTooLarge:
            raise TooManyRows from None

    def give_up(self, span: Span) -> Write:
        try:
            return self._fold(span, _UNDIVIDED_FACTOR * self._store.config.max_fold_rows)
        except DeltaTooLarge:
            raise StartOver("transaction-too-large") from None

    def committed(self, span: Span | None) -> None:
        if span is None:
            self._rollup = self._begun
            self._has_work.set()

    def _is_gone(self) -> bool:
        """It was dropped or superseded since it was listed, and its rows may have gone with it."""
        return run_sync(records.read_build(self._store, self._rollup.id)) is None

    def _fold(self, span: Span, max_rows: int) -> Write:
        store, listed = self._store, self._rollup
        if span.replaces(*listed.pinned.values()):
            if self._is_gone():
                raise Reopen
            raise StartOver("source-changed")
        if not is_touched(listed.definition, span):
            return _nothing
        # A build moves its frontier between two folds.
        is_complete = listed.state is State.FRESH
        rollup = listed if is_complete else run_sync(records.read_build(store, listed.id))
        if rollup is None:
            return _nothing
        update = updates.Update({}, frozenset())
        try:
            if within := rollup.counted_ids:
                update = self._update(rollup, within, span, max_rows)
        except NoEarlierSnapshot:
            raise StartOver("snapshot-too-old") from None
        except RowsDamaged:
            if self._is_gone():
                raise Reopen from None
            log.warning("a rollup's rows are damaged", extra={"rollup": rollup.name})
            raise StartOver("rows-damaged") from None

        def write(session: Session) -> None:
            if not run_sync(records.update(store, session, rollup)):
                raise Reopen
            run_sync(rows.write(store, session, rollup, *update))

        return write

    def _update(self, rollup: Rollup, within: IdRange, span: Span, max_rows: int) -> updates.Update:
        store, counts = self._store, Counts(self._store.database, rollup.layout, within)
        delta = self._siblings.take_delta(rollup, span, max_rows)
        if delta is None:
            delta = run_sync(count_changes(counts, span, max_rows))
        before = updates.Before(run_sync(store.now(*rollup.pinned.values())))
        return run_sync(updates.after_delta(store, rollup, delta, before, (counts, span.through)))


def _nothing(session: Session) -> None:
    pass
