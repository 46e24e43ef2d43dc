"""One reconcile serves backfill, rebuild, audit and repair.

It reads the rows and their position in one snapshot, recounts at that position, and adds the
difference once. Counts add, so folding goes on meanwhile and writers cannot starve it.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from pymongo.errors import PyMongoError

from truetally.core.classifier import UNCLASSIFIED_ROW, Image
from truetally.core.lifecycle import FOLDED, Lifecycle
from truetally.core.times import SECOND, ClusterTime
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_snapshot_lost
from truetally.mongo.queries import Document, Session
from truetally.projector.comparison import (
    Comparison,
    Counts,
    Superseded,
    compare,
    count,
)
from truetally.projector.history.checkpoints import request_checkpoint
from truetally.projector.leader import Leader
from truetally.projector.ranged_recount import RangedRecount, discard_recount
from truetally.source.footprints import tenant_filter
from truetally.source.ranges import next_range
from truetally.source.searches import sample_images, unclassified_ids
from truetally.store import control, metrics, position, revisions, rows, tenants
from truetally.store.controls import Controls, read_controls
from truetally.store.mismatches import MAX_EVIDENCE, record_mismatch
from truetally.store.recounts import Recount, read_recount
from truetally.store.samples import add_samples, rebuild_differing
from truetally.store.store import Store
from truetally.store.switches import read_switches
from truetally.store.tenants import OVER_CAPACITY
from truetally.store.unclassified import note_leads

log = logging.getLogger("truetally.projector")

# backfill: the families that are not Fresh. audit: those that are. rebuild: both.
Mode = Literal["backfill", "audit", "rebuild"]

ROWS_PER_COMMIT = 2_000
BUCKETS_PER_COMMIT = 100_000
_FOLD_WAIT_SECONDS = 60.0
# A backfill counts at a position no older than this, which leaves it the snapshot window.
_RECENT = 2 * SECOND
# Of the results of a tenant's families, the first of these stands for the tenant.
_OUTCOMES = ("Mismatch", "Inconclusive", "Rebuilt", "InParity", "AlreadyCurrent")


def reconcile(leader: Leader, tenant: str, mode: Mode) -> dict[str, Document]:
    """Each stored family's `result`, with its `mismatches` where the rows were wrong."""
    with leader.reconciling:
        started = time.perf_counter()
        run = _Reconcile(leader, tenant, mode)
        try:
            run.run()
        except Superseded:
            leader.needs_repairs.set()
        metrics.REBUILD_SECONDS.observe(time.perf_counter() - started)
    if run.trigger:
        request_checkpoint(leader, tenant, run.trigger)
    if mode == "audit":
        for report in run.reports.values():
            metrics.AUDITS.labels(report["result"]).inc()
    return run.reports


def outcome_of(reports: Mapping[str, Document]) -> str:
    results = (str(report["result"]) for report in reports.values())
    return min(results, key=_OUTCOMES.index, default="AlreadyCurrent")


def choose_families(
    controls: Controls, mode: Mode
) -> tuple[list[str], list[str], dict[str, Document]]:
    """The families to build, the Fresh ones to check, and every family's report so far."""
    claimed, checked, reports = [], [], {}
    is_wanted = controls.is_current and controls.switches.allows(controls.state.allowed)
    for name, state in controls.state.families.items():
        reports[name] = _inconclusive("Superseded")
        if not (is_wanted and controls.switches.writes(name)):
            reports[name] = _inconclusive("SwitchedOff")
        elif state.lifecycle is not Lifecycle.FRESH and mode == "audit":
            reports[name] = _inconclusive(state.lifecycle.value)
        elif state.lifecycle is not Lifecycle.FRESH:
            claimed.append(name)
        elif mode == "backfill":
            reports[name] = {"result": "AlreadyCurrent"}
        else:
            checked.append(name)
    return claimed, checked, reports


def fold_for_backfill(leader: Leader, now: ClusterTime) -> None:
    # A position that was moved back lies before entries that are settled. Such a move ends the
    # term, so any time in this one is past them.
    leader.first_backfill_at = leader.first_backfill_at or now
    _fold_to(leader, max(now - _RECENT, leader.first_backfill_at))


def _fold_to(leader: Leader, at: ClusterTime) -> None:
    if not leader.term.fold_to(at, _FOLD_WAIT_SECONDS):
        raise Superseded


def claim_families(
    leader: Leader, names: Sequence[str], families: Sequence[str], at: ClusterTime
) -> dict[str, dict[str, int]]:
    """Returns the enabled tenants' new state versions. The fold now adds changes to their rows."""
    store = leader.store
    images = run_sync(sample_images(store.source, store.catalogue, names))
    return leader.transact(partial(_claim, store, names, families, at, images))


def _claim(
    store: Store,
    names: Sequence[str],
    families: Sequence[str],
    at: ClusterTime,
    images: list[Image],
    session: Session,
) -> dict[str, dict[str, int]]:
    build = run_sync(control.read_build(store, session))
    switches = run_sync(read_switches(store, session))
    if (
        store.prefix not in run_sync(position.read_position(store, session)).times
        or build.definitions != store.catalogue.definitions
        or not all(map(switches.writes, families))
    ):
        raise Superseded
    states, versions = run_sync(tenants.read_states(store, names, session)), {}
    for name in names:
        state = states.get(name)
        if switches.allows(state.allowed if state else None):
            versions[name] = {
                it: (state.families[it].version if state else 0) + 1 for it in families
            }
    run_sync(add_samples(store, session, [it for it in images if it.tenant in versions], build))
    build_ids = {name: build.ids[name] for name in families}
    run_sync(tenants.claim(store, session, versions, build_ids, at))
    return versions


class _Reconcile:
    def __init__(self, leader: Leader, tenant: str, mode: Mode) -> None:
        self._leader = leader
        self._store = leader.store
        self._tenant = tenant
        self._mode = mode
        # The state version of each family at work. Those in `_mending` are Rebuilding.
        self._versions: dict[str, int] = {}
        self._mending: set[str] = set()
        # The families that cannot classify some document.
        self._faulty: set[str] = set()
        self._unwritten: Counts = {}
        self._unwritten_buckets = 0
        self.reports: dict[str, Document] = {}
        self.trigger: str | None = None

    def run(self) -> None:
        now = run_sync(self._store.now())
        controls = run_sync(read_controls(self._store, self._tenant, now))
        claimed, checked, self.reports = choose_families(controls, self._mode)
        if resumed := self._resumable(controls):
            self._begin(controls, list(resumed.versions))
            comparisons = self._in_ranges(resumed)
        elif claimed or checked:
            if checked:
                _fold_to(self._leader, now)
            else:
                fold_for_backfill(self._leader, now)
            if controls.lifecycle(claimed) is Lifecycle.INCOMPATIBLE:
                # The classifier may have changed its behaviour while this process ran.
                self._leader.transact(lambda it: run_sync(rebuild_differing(self._store, it)))
            if claimed and not claim_families(self._leader, [self._tenant], claimed, now):
                raise Superseded
            comparisons = self._comparisons([*claimed, *checked])
        else:
            return
        at = now
        for comparison in comparisons:
            self._apply(comparison)
            at = comparison.at
        self._leader.transact(partial(self._finish, at, self._unclassified_ids()))
        self._report_success(controls)
        if (recount := run_sync(read_recount(self._store))) and recount.tenant == self._tenant:
            discard_recount(self._leader)

    def _resumable(self, controls: Controls) -> Recount | None:
        """The tenant's recount in ranges that was interrupted, if it is still valid."""
        recount = run_sync(read_recount(self._store))
        if recount is None or recount.tenant != self._tenant:
            return None
        if (
            recount.versions
            and controls.is_current
            and controls.state.has_versions(recount.versions)
        ):
            return recount
        discard_recount(self._leader)
        return None

    def _begin(self, controls: Controls, families: list[str]) -> None:
        states = {name: controls.state.families[name] for name in families}
        if any(state.lifecycle not in FOLDED for state in states.values()):
            raise Superseded
        self._versions = {name: state.version for name, state in states.items()}
        self._mending = {name for name, it in states.items() if it.lifecycle is not Lifecycle.FRESH}

    def _comparisons(self, families: list[str]) -> Iterator[Comparison]:
        store, tenant = self._store, self._tenant
        at = run_sync(store.now())
        controls = run_sync(read_controls(store, tenant, at))
        self._begin(controls, families)
        if controls.position is None:
            raise Superseded
        if whole := self._in_one_piece(at, controls.position):
            return iter([whole])
        discard_recount(self._leader)
        return self._in_ranges(Recount(tenant, dict(self._versions), []))

    def _in_one_piece(self, at: ClusterTime, position: ClusterTime) -> Comparison | None:
        """None for a tenant that is too large for that."""
        store, tenant = self._store, self._tenant
        selector, most = tenant_filter(store.catalogue, tenant), store.config.max_recount_documents
        try:
            if run_sync(next_range(store.source, selector, [], most + 1, position)).through:
                return None
            # Rows commit after their position, so they are read now and the source as of then.
            stored = run_sync(rows.read_families(store, tenant, self._versions, at))
            return compare(store, at, stored, count(store, tenant, self._versions, position))
        except PyMongoError as error:
            if not is_snapshot_lost(error):
                raise
            return None

    def _in_ranges(self, recount: Recount) -> Iterator[Comparison]:
        return RangedRecount(self._leader, recount).comparisons()

    def _apply(self, found: Comparison) -> None:
        self._faulty.update(row.family for row in found.counted if row.row == UNCLASSIFIED_ROW)
        wrong = found.differences.keys() - self._mending - found.oversized
        if wrong or found.oversized:
            self._leader.transact(partial(self._stop_serving, found, wrong))
        for name in found.oversized:
            del self._versions[name]
            self._mending.discard(name)
            self.reports[name] = _inconclusive("StatisticsScopeCapacityExceeded")
        for name in wrong:
            self._versions[name] += 1
            self._mending.add(name)
            self.reports[name] = {"result": "Mismatch", "mismatch_count": 0, "mismatches": []}
            metrics.MISMATCHES.inc()
            log.error("stored counts were wrong", extra={"tenant": self._tenant, "family": name})
        for name in found.differences.keys() & self._mending:
            if (report := self.reports[name])["result"] == "Mismatch":
                evidence = found.evidence(name)
                report["mismatch_count"] += evidence["mismatch_count"]
                report["mismatches"] = [*report["mismatches"], *evidence["mismatches"]][
                    :MAX_EVIDENCE
                ]
            self._add(found.differences[name])

    def _stop_serving(self, found: Comparison, wrong: set[str], session: Session) -> None:
        store, tenant = self._store, self._tenant
        self._require(self._versions, session)
        if wrong:
            run_sync(tenants.take_step(store, session, [tenant], "claim", wrong))
        for name in wrong:
            run_sync(record_mismatch(store, session, tenant, name, found.at, found.evidence(name)))
        if found.oversized:
            run_sync(
                tenants.invalidate_tenants(store, session, [tenant], OVER_CAPACITY, found.oversized)
            )

    def _add(self, differences: Counts) -> None:
        """Commits whenever a transaction's worth has gathered. The rest commits with the finish."""
        for row, delta in differences.items():
            if (
                len(self._unwritten) >= ROWS_PER_COMMIT
                or self._unwritten_buckets >= BUCKETS_PER_COMMIT
            ):
                self._leader.transact(self._write)
                self._unwritten, self._unwritten_buckets = {}, 0
            self._unwritten[row] = delta
            self._unwritten_buckets += len(delta)

    def _write(self, session: Session) -> None:
        self._require({name: self._versions[name] for name in self._mending}, session)
        if run_sync(rows.add_to_rows(self._store, session, self._unwritten)).oversized:
            raise Superseded

    def _unclassified_ids(self) -> list[Any]:
        store = self._store
        return run_sync(unclassified_ids(store.source, store.catalogue, self._tenant, self._faulty))

    def _finish(self, at: ClusterTime, unclassified: list[Any], session: Session) -> None:
        store, tenant = self._store, self._tenant
        if unclassified:
            run_sync(note_leads(store, session, tenant, unclassified))
        if self._mending:
            self._write(session)
            run_sync(tenants.take_step(store, session, [tenant], "finish", self._mending))
        run_sync(revisions.note_reconciled(store, session, tenant, at if self._mending else None))

    def _require(self, versions: Mapping[str, int], session: Session) -> None:
        """The lease alone would let a difference apply twice, or to rows it was not made for."""
        if not run_sync(tenants.has_versions(self._store, session, self._tenant, versions)):
            raise Superseded

    def _report_success(self, controls: Controls) -> None:
        metrics.REPAIRS.inc(len(self._mending))
        if self._mending:
            self.trigger = "repair" if "projection" in controls.revisions else "backfill"
        for name in self._versions:
            if self.reports[name]["result"] not in ("Mismatch", "AlreadyCurrent"):
                is_check = self._mode == "audit" and name not in self._mending
                self.reports[name] = {"result": "InParity" if is_check else "Rebuilt"}


def _inconclusive(reason: str) -> Document:
    return {"result": "Inconclusive", "reason": reason}
