"""Backfills many small tenants with one scan and a few transactions.

The steps and checks are those of `reconcile`: claim, count at the position, and add the difference
once. A tenant for which anything is unusual is left to that.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from pymongo.errors import PyMongoError

from truetally.core.classifier import UNCLASSIFIED_ROW
from truetally.core.errors import InvalidCatalogue
from truetally.core.lifecycle import Lifecycle
from truetally.core.times import ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_denied, is_outage
from truetally.mongo.queries import Session
from truetally.projector.comparison import Counts, Superseded, compare
from truetally.projector.leader import Leader
from truetally.projector.reconcile import (
    BUCKETS_PER_COMMIT,
    ROWS_PER_COMMIT,
    choose_families,
    claim_families,
    fold_for_backfill,
    outcome_of,
)
from truetally.source.many_tenants import count_documents, recount_many
from truetally.source.recount import plan_scans
from truetally.store import metrics, revisions, rows, tenants
from truetally.store.controls import read_many_controls
from truetally.store.recounts import read_recount
from truetally.store.rows import StoredRows
from truetally.store.store import Store

log = logging.getLogger("truetally.projector")

# A tenant with more than this share of a recount's documents gains nothing from company.
_LARGEST_SHARE = 0.1


class _Correction(NamedTuple):
    """What one tenant's rows lack, while its families keep these state versions."""

    tenant: str
    versions: Mapping[str, int]
    differences: Counts

    @property
    def buckets(self) -> int:
        return sum(map(len, self.differences.values()))


def backfill_together(leader: Leader, names: Sequence[str]) -> dict[str, str]:
    """The outcomes of those that need nothing more. Their checkpoints are requested."""
    if len(names) < 2:
        return {}
    store, outcomes = leader.store, dict[str, str]()
    leader.term.await_stream()
    with leader.reconciling:
        needing: defaultdict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
        if interrupted := run_sync(read_recount(store)):
            names = [name for name in names if name != interrupted.tenant]
        for controls in run_sync(read_many_controls(store, names)):
            claimed, _, reports = choose_families(controls, "backfill")
            if controls.lifecycle(claimed) is Lifecycle.INCOMPATIBLE:
                continue
            outcome = outcome_of({**reports, **{it: {"result": "Rebuilt"} for it in claimed}})
            (needing[tuple(claimed)] if claimed else outcomes)[controls.tenant] = outcome
        for families, expected in needing.items():
            for pack in _packs(store, list(expected)):
                outcomes |= {it: expected[it] for it in _try_backfill(leader, pack, families)}
    return outcomes


def _packs(store: Store, names: list[str]) -> Iterator[list[str]]:
    """Each has no more documents than one recount may hold in memory."""
    most = store.config.max_recount_documents
    sizes = run_sync(count_documents(store.source, store.catalogue, names))
    pack, documents = list[str](), 0
    for name in names:
        size = sizes.get(name, 0)
        if size > most * _LARGEST_SHARE:
            continue
        if documents + size > most:
            yield pack
            pack, documents = [], 0
        pack.append(name)
        documents += size
    if pack:
        yield pack


def _try_backfill(leader: Leader, names: list[str], families: Sequence[str]) -> list[str]:
    """Returns those that became Fresh. After a failure, a try for each finds whose it is."""
    finished: list[str] = []
    try:
        at, corrections = _corrections(leader, names, families)
        for commit in _commits(corrections):
            done = leader.transact(partial(_finish, leader.store, at, commit))
            metrics.REPAIRS.inc(len(done) * len(families))
            finished += done
    except (Superseded, InvalidCatalogue, PyMongoError) as error:
        if is_outage(error) or is_denied(error):
            raise
        log.info("backfilling a batch one by one", extra={"error": f"{error!r:.300}"})
    return finished


def _corrections(
    leader: Leader, names: list[str], families: Sequence[str]
) -> tuple[ClusterTime, list[_Correction]]:
    store, now = leader.store, run_sync(leader.store.now())
    fold_for_backfill(leader, now)
    versions = claim_families(leader, names, families, now)
    # Rows commit after their position, so they are read now and the source as of then.
    at = run_sync(store.now())
    found, position = run_sync(rows.read_tenants(store, names, at))
    if position is None:
        raise Superseded
    stored: defaultdict[str, StoredRows] = defaultdict(dict)
    for row, content in found.items():
        if row.family in families:
            stored[row.tenant][row] = content
    counted = _count(store, names, families, position)
    corrections = []
    for name, claimed in versions.items():
        comparison = compare(store, at, stored[name], counted[name])
        has_unclassified = any(row.row == UNCLASSIFIED_ROW for row in comparison.counted)
        if not (comparison.oversized or has_unclassified):
            lacking = {
                row: it for part in comparison.differences.values() for row, it in part.items()
            }
            corrections.append(_Correction(name, claimed, lacking))
    return at, corrections


def _count(
    store: Store, names: list[str], families: Sequence[str], at: ClusterTime
) -> defaultdict[str, Counts]:
    scans = plan_scans(store.catalogue, [frozenset([name]) for name in families])
    counted: defaultdict[str, Counts] = defaultdict(dict)
    for deltas in run_sync(recount_many(store.source, store.catalogue, names, scans, at)):
        for row, buckets in deltas.stored().items():
            counted[row.tenant][row] = buckets
    return counted


def _commits(corrections: list[_Correction]) -> Iterator[list[_Correction]]:
    """A transaction's worth at a time. A tenant that needs several is left out."""
    commit, row_count, buckets = list[_Correction](), 0, 0
    for it in corrections:
        if len(it.differences) > ROWS_PER_COMMIT or it.buckets > BUCKETS_PER_COMMIT:
            continue
        row_count, buckets = row_count + len(it.differences), buckets + it.buckets
        if row_count > ROWS_PER_COMMIT or buckets > BUCKETS_PER_COMMIT:
            yield commit
            commit, row_count, buckets = [], len(it.differences), it.buckets
        commit.append(it)
    if commit:
        yield commit


def _finish(
    store: Store, at: ClusterTime, corrections: list[_Correction], session: Session
) -> list[str]:
    """All have the same families. One that was invalidated or claimed again is left out."""
    states = run_sync(tenants.read_states(store, [it.tenant for it in corrections], session))
    valid = [
        it
        for it in corrections
        if (state := states.get(it.tenant)) and state.has_versions(it.versions)
    ]
    if not valid:
        return []
    differences = {row: delta for it in valid for row, delta in it.differences.items()}
    if run_sync(rows.add_to_rows(store, session, differences)).oversized:
        raise Superseded
    names = [it.tenant for it in valid]
    run_sync(tenants.take_step(store, session, names, "finish", valid[0].versions))
    run_sync(revisions.note_backfilled(store, session, names, at))
    return names
