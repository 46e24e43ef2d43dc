"""An audit builds the rollup again beside itself, compares the two, and keeps the new one."""

import logging
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple
from uuid import uuid4

import bson
from pymongo.errors import PyMongoError

from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_snapshot_lost
from truetally.mongo.queries import Document
from truetally.projector.term import Term
from truetally.rollup.ranking import UNRANKED
from truetally.store import metrics
from truetally.store.rollups import records, rows
from truetally.store.rollups.records import Rollup, State
from truetally.store.store import DatabaseStore

log = logging.getLogger("truetally.projector")

_PAGE_BYTES = 4


def new_id() -> str:
    return uuid4().hex[:12]


def start_audit(store: DatabaseStore, rollup: Rollup) -> str:
    """Returns the id of the audit's build, which may have been under way."""
    for under_way in run_sync(records.read_builds(store, audits=rollup.id)):
        return under_way.id
    second = Rollup(
        new_id(),
        rollup.name,
        rollup.collection,
        rollup.encoded_example,
        rollup.by,
        rollup.claims,
        rollup.sampled,
        rollup.grains,
        rollup.usual_types,
        rollup.estimated_rows,
        rollup.defined_at,
        audits=rollup.id,
    )
    run_sync(records.insert(store, second))
    return second.id


def schedule_audits(term: Term) -> None:
    """One at a time, and none while anything else is being built."""
    store = term.store
    builds = run_sync(records.read_builds(store))
    if any(it.state is not State.FRESH and not it.problem for it in builds):
        return
    due = records.utc_now() - timedelta(hours=store.config.audit_hours)
    audited = {it.audits for it in builds}
    for rollup in builds:
        is_due = rollup.state is State.FRESH and rollup.built_at and rollup.built_at < due
        if is_due and rollup.id not in audited:
            start_audit(store, rollup)
            return


def compare(term: Term, second: Rollup) -> Document:
    """The audit's record."""
    store, differing = term.store, None
    term.fold_to_now()
    with term.paused_fold() as position:
        at = run_sync(store.now(second.collection))
    builds = {it.id: it for it in run_sync(records.read_builds_at(store, at, name=second.name))}
    pair = [builds[it] for it in (second.audits, second.id) if it in builds]
    times = {position.times.get(it.key) for it in pair}
    if [it.state for it in pair] == [State.FRESH] * 2 and len(times) == 1:
        try:
            differing = run_sync(_count_differing(*(_contents(store, it, at) for it in pair)))
        except PyMongoError as error:
            if not is_snapshot_lost(error):
                raise
    outcome = "Rebuilt" if differing is None else "Repaired" if differing else "InParity"
    metrics.AUDITS.labels(outcome).inc()
    if differing:
        metrics.MISMATCHES.inc()
        log.warning("repaired a rollup", extra={"rollup": second.name, "rows": differing})
    return {"at": records.utc_now(), "outcome": outcome, "differing_rows": differing}


class Content(NamedTuple):
    row_id: Any
    entries: Counter[bytes]
    rank: object
    has_pages: bool

    def agrees_with(self, other: Content) -> bool:
        # A row that once needed pages keeps them, and has no rank. That costs time and no more.
        ranked = [it for it in (self, other) if not (it.has_pages and it.rank == UNRANKED)]
        ranks = {repr(it.rank) for it in ranked}
        return self[:2] == other[:2] and len(ranks) <= 1


async def _contents(
    store: DatabaseStore, rollup: Rollup, at: ClusterTime
) -> AsyncIterator[Content]:
    """All that answers read of each row. How its members are paged depends on its history."""
    row: Content | None = None
    async for page in rows.in_order(store, rollup, at):
        row_id = page["_id"][:-_PAGE_BYTES] if type(page["_id"]) is bytes else b""
        if row is None or row_id != row.row_id:
            if row:
                yield row
            # A row sorts before its pages.
            rank, state = page.get("rank"), page.get("state")
            rank = rank if isinstance(rank, float | str) else None
            has_pages = isinstance(state, Mapping) and bool(state.get("pages"))
            row = Content(row_id, Counter(), rank, has_pages)
        place = bson.encode({name: page.get(name) for name in ("grouping", "slot", "of", "time")})
        entries = page.get("entries")
        for entry in entries if isinstance(entries, list) and entries else [None]:
            row.entries[place + bson.encode({"": entry})] += 1
    if row:
        yield row


async def _count_differing(first: AsyncIterator[Content], second: AsyncIterator[Content]) -> int:
    differing, one, other = 0, await anext(first, None), await anext(second, None)
    while one or other:
        lowest = min(it[0] for it in (one, other) if it)
        differing += not (one and other and one.agrees_with(other))
        if one and one[0] == lowest:
            one = await anext(first, None)
        if other and other[0] == lowest:
            other = await anext(second, None)
    return differing
