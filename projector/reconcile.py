"""One reconcile serves backfill, rebuild, audit and repair.

It reads the rows and their position in one snapshot, recounts at that position, and adds the
difference once. Counts add, so folding goes on meanwhile and writers cannot starve it.
"""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from pymongo.errors import OperationFailure

from truetally.core.lifecycle import TRANSITIONS, Lifecycle, Step
from truetally.core.times import ClusterTime, format_time, to_timestamp
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import Code
from truetally.mongo.queries import Document, Session
from truetally.projector.comparison import Comparison, Difference, Superseded, compare
from truetally.projector.fold import distrust
from truetally.projector.history.checkpoints import request_checkpoint
from truetally.projector.leader import Leader
from truetally.store import clock, metrics
from truetally.store.controls import Controls, read_controls
from truetally.store.cursor import StreamBroken
from truetally.store.recount import Scan
from truetally.store.rows import Applied, add_to_rows
from truetally.store.switches import read_switches
from truetally.store.tenants import read_build, read_tenants, transition

log = logging.getLogger("truetally.projector")

# backfill: the families that are not Fresh. audit: those that are. rebuild: both.
Mode = Literal["backfill", "audit", "rebuild"]

_ROWS_PER_COMMIT = 2_000
_BUCKETS_PER_COMMIT = 100_000
_FOLD_WAIT_SECONDS = 60.0


def reconcile(leader: Leader, tenant: str, mode: Mode) -> dict[str, Document]:
    """Each stored family's `result`, with its `mismatches` where the rows were wrong."""
    with leader.reconciling:
        started = time.perf_counter()
        run = _Reconcile(leader, tenant, mode)
        try:
            try:
                run.run(scan=None)
            except OperationFailure as error:
                if error.code != Code.SNAPSHOT_TOO_OLD:
                    raise
                run.run(Scan(leader.store, tenant))
        except (Superseded, StreamBroken):
            leader.needs_repairs.set()
        metrics.REBUILD_SECONDS.observe(time.perf_counter() - started)
    if run.trigger:
        request_checkpoint(leader, tenant, run.trigger)
    if mode == "audit":
        for report in run.reports.values():
            metrics.AUDITS.labels(report["result"]).inc()
    return run.reports


class _Reconcile:
    def __init__(self, leader: Leader, tenant: str, mode: Mode) -> None:
        self._leader = leader
        self._store = leader.store
        self._tenant = tenant
        self._selector = {"_id": tenant}
        self._mode = mode
        self.reports: dict[str, Document] = {}
        self.trigger: str | None = None

    def run(self, scan: Scan | None) -> None:
        store, leader = self._store, self._leader
        now = run_sync(clock.now(store))
        controls = run_sync(read_controls(store, self._tenant, now))
        claimed, checked = self._choose(controls)
        if checked and not leader.fold_to_now(_FOLD_WAIT_SECONDS):
            checked = []
        if not claimed and not checked:
            return
        if claimed:
            leader.transact(partial(self._claim, claimed, now))
        # On shards, rows can be compared only at a position of the projector's own choosing.
        is_routed = run_sync(clock.is_routed(store))
        if is_routed and claimed and not leader.fold_to_now(_FOLD_WAIT_SECONDS):
            raise Superseded
        if scan:
            run_sync(scan.read(leader.position if is_routed else None))
            leader.fold_to_now()
        found = compare(leader, self._tenant, [*claimed, *checked], scan)
        epochs = dict(found.epochs)
        wrong = [name for name in checked if found.differences[name]]
        if wrong or found.oversized:
            leader.transact(partial(self._stop_serving, found, wrong))
            epochs.update({name: epochs[name] + 1 for name in wrong})
        self._report_checks(found, checked)
        mended = {name: epochs[name] for name in (*claimed, *wrong) if name not in found.oversized}
        *early, last = _chunks(found.differences[name] for name in mended)
        for chunk in early:
            leader.transact(partial(self._add, mended, chunk))
        leader.transact(partial(self._finish, mended, last, found.at))
        metrics.REPAIRS.inc(len(mended))
        if mended:
            self.trigger = "repair" if "projection" in controls.revisions else "backfill"
        self.reports.update({name: {"result": "Rebuilt"} for name in claimed if name in mended})

    def _choose(self, controls: Controls) -> tuple[list[str], list[str]]:
        """The families to build, and the Fresh ones to check."""
        claimed, checked = [], []
        is_wanted = controls.is_current and controls.switches.allows(controls.state.allowed)
        for name, state in controls.state.families.items():
            self.reports[name] = _inconclusive("Superseded")
            if not (is_wanted and controls.switches.writes(name)):
                self.reports[name] = _inconclusive("SwitchedOff")
            elif state.lifecycle is not Lifecycle.FRESH and self._mode == "audit":
                self.reports[name] = _inconclusive(state.lifecycle.value)
            elif state.lifecycle is not Lifecycle.FRESH:
                claimed.append(name)
            elif self._mode == "backfill":
                self.reports[name] = {"result": "AlreadyCurrent"}
            else:
                checked.append(name)
        return claimed, checked

    def _claim(self, families: list[str], floor: ClusterTime, session: Session) -> None:
        """From here on, the fold adds the changes above the floor to whatever the rows hold."""
        store = self._store
        build, switches = (
            run_sync(read_build(store, session)),
            run_sync(read_switches(store, session)),
        )
        state = run_sync(read_tenants(store, self._selector, session)).get(self._tenant)
        position = store.control.find_one({"_id": "position"}, session=session) or {}
        if (
            position.get("time") is None
            or build.definitions != store.catalogue.definitions
            or not switches.allows(state.allowed if state else None)
            or not all(map(switches.writes, families))
        ):
            raise Superseded
        update = transition("claim", families, floor=to_timestamp(floor))
        update["$set"].update({f"families.{name}.era": build.eras[name] for name in families})
        store.tenants.update_one(self._selector, update, upsert=True, session=session)

    def _stop_serving(self, found: Comparison, wrong: list[str], session: Session) -> None:
        store, tenant = self._store, self._tenant
        self._require("claim", found.epochs, session)
        if wrong:
            store.tenants.update_one(self._selector, transition("claim", wrong), session=session)
        for name in wrong:
            evidence: Document = {"tenant": tenant, "family": name, "as_of": format_time(found.at)}
            evidence.update(found.evidence(name), found_at=datetime.now(UTC))
            store.own("mismatches").insert_one(evidence, session=session)
        distrust(store, session, Applied(set(), {(tenant, name) for name in found.oversized}))

    def _report_checks(self, found: Comparison, checked: list[str]) -> None:
        for name in checked:
            self.reports[name] = {"result": "InParity" if self._mode == "audit" else "Rebuilt"}
            if found.differences[name]:
                self.reports[name] = {"result": "Mismatch", **found.evidence(name)}
                metrics.MISMATCHES.inc()
                log.error(
                    "stored counts were wrong", extra={"tenant": self._tenant, "family": name}
                )
        for name in found.oversized:
            self.reports[name] = _inconclusive("StatisticsScopeCapacityExceeded")

    def _add(self, epochs: dict[str, int], chunk: Difference, session: Session) -> None:
        self._require("finish", epochs, session)
        if run_sync(add_to_rows(self._store, session, chunk)).oversized:
            raise Superseded

    def _finish(
        self, epochs: dict[str, int], chunk: Difference, at: ClusterTime, session: Session
    ) -> None:
        store = self._store
        revision: Document = {"$set": {"audited_at": datetime.now(UTC)}}
        if epochs:
            self._add(epochs, chunk, session)
            store.tenants.update_one(self._selector, transition("finish", epochs), session=session)
            revision["$max"] = {"projection": to_timestamp(at)}
        store.revisions.update_one(self._selector, revision, upsert=True, session=session)

    def _require(self, step: Step, epochs: dict[str, int], session: Session) -> None:
        """The lease alone would let a difference apply twice, or to rows it was not made for."""
        state = run_sync(read_tenants(self._store, self._selector, session)).get(self._tenant)
        for name, epoch in epochs.items():
            family = state and state.families[name]
            if not family or family.epoch != epoch or family.lifecycle not in TRANSITIONS[step][0]:
                raise Superseded


def _inconclusive(reason: str) -> Document:
    return {"result": "Inconclusive", "reason": reason}


def _chunks(differences: Iterable[Difference]) -> Iterator[Difference]:
    """At least one, each small enough for a transaction."""
    chunk: Difference = {}
    buckets = 0
    for difference in differences:
        for row, moved in difference.items():
            if len(chunk) >= _ROWS_PER_COMMIT or buckets >= _BUCKETS_PER_COMMIT:
                yield chunk
                chunk, buckets = {}, 0
            chunk[row] = moved
            buckets += len(moved)
    yield chunk
