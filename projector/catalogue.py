"""A catalogue as the daemon keeps it: one projection, and the tasks around it."""

from collections.abc import Sequence
from functools import partial

from pymongo.errors import OperationFailure

from truetally.core.classifier import Classifier
from truetally.core.times import ClusterTime
from truetally.mongo.changes import Span
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import is_denied
from truetally.mongo.queries import Session
from truetally.mongo.watches import Watch
from truetally.projector.fold import Fold
from truetally.projector.history.checkpoints import run_requests
from truetally.projector.history.sweep import Sweep
from truetally.projector.job_runner import run_jobs
from truetally.projector.leader import Leader
from truetally.projector.projection import PeriodicTask, Projection, StartOver, Write
from truetally.projector.recovery import recover_operations
from truetally.projector.repairs import Repairs, run_scheduled_audits
from truetally.projector.retention import reclaim_receipts
from truetally.projector.setup_restorer import SetupRestorer
from truetally.projector.sweeps import Sweeps
from truetally.store import control, ledger, revisions, schema, tenants
from truetally.store.activity import break_in, catalogue_watches
from truetally.store.identity import catalogue_identity, same_identity
from truetally.store.samples import rebuild_differing
from truetally.store.upgrade import upgrade

# Folding one changed document costs about as much as recounting this many.
_DOCUMENTS_PER_CHANGE = 3
# A tenant's reconcile has a fixed cost of about this many changes.
_CHANGES_PER_TENANT = 300


class CatalogueProjection:
    list_watches: Sequence[Watch] = ()

    def __init__(self, leader: Leader, restorer: SetupRestorer) -> None:
        self._leader = leader
        self._store = store = leader.store
        self._restorer = restorer
        self._classifier = Classifier(store.catalogue)
        self._has_checked_samples = False
        self.key = store.prefix
        self.watches = catalogue_watches(store, folding=True)

    def projections(self) -> Sequence[Projection]:
        run_sync(schema.require_format(self._store))
        run_sync(upgrade(self._store))
        return [self]

    def tasks(self, only_job: str | None) -> Sequence[PeriodicTask]:
        """The stream wakes those that a user waits for, so they seldom ask the server."""
        leader, config, name = self._leader, self._store.config, self._store.catalogue.name
        jobs = PeriodicTask(
            f"{name} jobs",
            config.lease_seconds,
            partial(run_jobs, leader, only_job),
            leader.has_jobs,
        )
        if only_job:
            return [jobs]
        return [
            jobs,
            PeriodicTask(
                f"{name} set-up", 3 * config.lease_seconds, self._restorer.run, leader.setup_changed
            ),
            PeriodicTask(f"{name} repairs", 0.05, Repairs(leader)),
            PeriodicTask(
                f"{name} audits",
                min(30, config.audit_hours * 3600),
                partial(run_scheduled_audits, leader),
            ),
            PeriodicTask(
                f"{name} operations",
                config.operation_lease_seconds / 4,
                partial(recover_operations, leader),
            ),
            PeriodicTask(f"{name} checkpoints", 0.1, partial(run_requests, leader)),
            PeriodicTask(f"{name} history", config.checkpoint_sweep_seconds, Sweep(leader)),
            PeriodicTask(f"{name} sweeps", config.sweep_seconds, Sweeps(leader)),
            PeriodicTask(
                f"{name} receipts", config.retention_seconds, partial(reclaim_receipts, leader)
            ),
        ]

    def check(self, position: ClusterTime | None) -> None:
        store = self._store
        build = run_sync(control.read_build(store))
        if position is None:
            raise StartOver(build.cause or "first-start")
        if not same_identity(build.identity, run_sync(catalogue_identity(store))):
            raise StartOver("source-changed")
        if build.definitions != store.catalogue.definitions:
            self._leader.transact(self._adopt_definitions)
            self._leader.needs_repairs.set()
        # Only the lease holder adds samples, so once in a term is enough.
        if not self._has_checked_samples:
            if self._leader.transact(lambda session: run_sync(rebuild_differing(store, session))):
                self._leader.needs_repairs.set()
            self._has_checked_samples = True

    def _adopt_definitions(self, session: Session) -> None:
        """Only the families that differ lose their rows. That includes those that it lacks."""
        store, new = self._store, self._store.catalogue.definitions
        old = run_sync(control.read_build(store, session)).definitions
        changed = [name for name in {*old, *new} if old.get(name) != new.get(name)]
        run_sync(control.start_builds(store, session, changed, definitions=new, cause="definition"))

    def invalidate(self, cause: str, session: Session) -> None:
        run_sync(control.start_builds(self._store, session, cause=cause))

    def begin(self, cause: str) -> tuple[ClusterTime, Write]:
        store = self._store
        self._restore_setup()
        identity, now = run_sync(catalogue_identity(store)), run_sync(store.now())
        # Settling is not fenced. It is safe if the term outlasted `now`: a successor starts later.
        self._leader.transact(lambda session: None)
        run_sync(ledger.settle_visible(store, now))
        run_sync(revisions.forget_after(store, now))

        def write(session: Session) -> None:
            build = {
                "identity": identity,
                "definitions": store.catalogue.definitions,
                "cause": cause,
            }
            run_sync(control.start_builds(store, session, None, **build))
            run_sync(control.note_fleet_change(store, session, now))

        return now, write

    def _restore_setup(self) -> None:
        try:
            run_sync(schema.initialise(self._store))
        except OperationFailure as error:
            # Counts stay right without an index. `status` names what is missing.
            if not is_denied(error):
                raise

    def prepare(self, span: Span) -> Write:
        if self.is_cheaper_to_recount(span):
            raise StartOver("backlog")
        return self._fold(span).write

    def give_up(self, span: Span) -> Write:
        return self._fold(span).give_up

    def is_cheaper_to_recount(self, span: Span) -> bool:
        store = self._store
        if len(span.events) < store.config.min_skip_events:
            return False
        documents = store.source.estimated_document_count()
        fixed = _CHANGES_PER_TENANT * run_sync(tenants.estimated_count(store))
        least = max(documents // _DOCUMENTS_PER_CHANGE + fixed, store.config.min_skip_events)
        if len(span.events) < least:
            return False
        # An inserted document is read once, as in a recount.
        histories = span.histories(store.source.name).values()
        return sum(events[0].operation != "insert" for events in histories) >= least

    def _fold(self, span: Span) -> Fold:
        if cause := break_in(self._store, span):
            raise StartOver(cause)
        return Fold(self._store, self._classifier, span)

    def committed(self, span: Span | None) -> None:
        leader, store = self._leader, self._store
        controls = [store.control.name, store.tenants.name]
        controls += [] if store.settings is None else [store.settings.name]
        if span is None or any(map(span.touches, controls)):
            leader.needs_repairs.set()
            leader.setup_changed.set()
        if span is None or span.touches(store.jobs.name):
            leader.has_jobs.set()
