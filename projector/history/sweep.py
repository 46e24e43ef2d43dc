"""The scheduled part of history. Idle tenants cost one scan of their small revisions documents."""

import time
from datetime import UTC, date, datetime, timedelta

from truetally.mongo.driver import run_sync
from truetally.projector.containment import contained
from truetally.projector.history import checkpoints
from truetally.projector.leader import Leader
from truetally.store import revisions, tenants
from truetally.store.controls import current_controls
from truetally.store.switches import Switches, read_switches


class Sweep:
    """Takes what is owed, then the day's checkpoints, then applies retention."""

    def __init__(self, leader: Leader) -> None:
        self._leader = leader
        self._store = leader.store
        self._recounted_on: date | None = None

    def __call__(self, now: datetime | None = None) -> None:
        """`now` stands in for the clock. Without it, each checkpoint gets its own true time."""
        leader, store = self._leader, self._store
        started = now or datetime.now(UTC)
        checkpoints.take_all_owed(leader, now)
        for tenant in self._changed(started.date()):
            leader.check()
            checkpoints.take_owed(leader, tenant, daily=True, now=now)
            time.sleep(1 / store.config.backfills_per_second)
        self._recounted_on = started.date()
        for tenant in run_sync(revisions.due_for_compaction(store, started)):
            with contained("compaction", tenant):
                self._compact(tenant, started)

    def _changed(self, day: date) -> list[str]:
        store = self._store
        switches = run_sync(read_switches(store))
        unseen = self._unfolded(switches) if day != self._recounted_on else []
        flags = sorted(switches.flags(store.catalogue))
        return run_sync(revisions.due_for_daily(store, day, flags, unseen))

    def _unfolded(self, switches: Switches) -> list[str]:
        """No repair follows a change that these missed, so only a live count can show it."""
        store = self._store
        off = [name for name in store.catalogue.definitions if not switches.writes(name)]
        switched_off = run_sync(tenants.find_unfresh(store, off, switches.is_on("all-projects")))
        return [*switched_off, *run_sync(tenants.find_over_capacity(store))]

    def _compact(self, tenant: str, now: datetime) -> None:
        store = self._store
        if run_sync(current_controls(store, tenant)).is_current:
            checkpoints.compact_history(self._leader, tenant, now)
            return
        # A deleted tenant keeps all that it has, for as long as it can be restored.
        later = now + timedelta(days=1)
        self._leader.transact(
            lambda session: run_sync(revisions.schedule_compaction(store, session, tenant, later))
        )
