"""An operator's actions. Each works whether or not a daemon is running."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from truetally.core import errors
from truetally.core.catalogue import Catalogue
from truetally.core.errors import MissingPrivilege, TruetallyError
from truetally.core.tenant import TenantId
from truetally.mongo.connection import AnyDatabase
from truetally.mongo.driver import run_sync
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document
from truetally.mongo.retry import Backoff
from truetally.projector.administration import atlas as atlas_roles
from truetally.projector.administration import (
    doctor,
    enabling,
    fleet,
    installation,
    position,
    repositioning,
    script,
    status,
)
from truetally.projector.administration.problems import backfill_problems
from truetally.projector.daemon import Projector
from truetally.projector.rollups import commands as rollups
from truetally.projector.rollups.creation import checked_request
from truetally.store import jobs, ledger, schema, switches
from truetally.store.config import Config
from truetally.store.controls import Controls, current_controls
from truetally.store.store import DatabaseStore, Store

_LASTING = MissingPrivilege, errors.UnsupportedServer

OnProgress = Callable[[Document], None]


class Admin:
    def __init__(
        self,
        database: AnyDatabase,
        catalogue: Catalogue | None = None,
        config: Config | None = None,
    ) -> None:
        self.database_store = (
            Store(database, catalogue, config) if catalogue else DatabaseStore(database, config)
        )

    @property
    def store(self) -> Store:
        if not isinstance(self.database_store, Store):
            raise errors.InvalidConfiguration("This needs a catalogue. Pass one to Admin.")
        return self.database_store

    @explained()
    def create_rollup(
        self,
        name: str,
        collection: str,
        pipeline: Sequence[Mapping[str, Any]],
        by: Sequence[str] = (),
        *,
        claims: Mapping[str, str] | None = None,
        on_progress: OnProgress | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> Document:
        """Builds a rollup from an example, or replaces the one of this name, and tries it.

        `claims` binds fields to the claims of HTTP tokens. Warnings of size and missing indexes
        come before the build, and are logged unless `on_warning` takes them.
        """
        store = self.database_store
        request = checked_request(store, name, collection, pipeline, by, claims or {})
        return rollups.create(store, request, on_progress, on_warning)

    @explained()
    def list_rollups(self) -> list[Document]:
        return rollups.summaries(self.database_store)

    @explained()
    def audit_rollup(self, name: str, on_progress: OnProgress | None = None) -> Document:
        """Compares the rows with a recount, and repairs them."""
        return rollups.audit(self.database_store, name, on_progress)

    @explained()
    def drop_rollup(self, name: str) -> None:
        rollups.drop(self.database_store, name)

    @explained()
    def init(self) -> list[Document]:
        """Creates what is missing, and returns the commands that it ran."""
        return installation.install(self.database_store)

    def setup_plan(self, *, atlas: bool = False) -> Document:
        """The commands of `init`, and those that create the roles. It needs no server.

        With `atlas`, the roles alone, as commands of the Atlas CLI.
        """
        plan = atlas_roles.setup_plan if atlas else script.setup_plan
        return plan(self.database_store)

    @explained()
    def uninstall(self, *, dry_run: bool = False, rollups: bool = False) -> Document:
        """Reverses `init`, and says what it `removed` and what it `kept`.

        The rollups go with `rollups`, or where there is no catalogue.
        """
        store = self.database_store
        removal = installation.plan_removal(store, rollups or not isinstance(store, Store))
        if not dry_run:
            installation.remove(store, removal)
        return {"removed": removal.removed, "kept": removal.kept, "dry_run": dry_run}

    @explained()
    def doctor(self, role: str = "projector") -> list[Document]:
        """Checks the server, the set-up, and that this user has the role's privileges."""
        return [check._asdict() for check in doctor.examine(self.database_store, role)]

    @explained()
    def enable(self, tenant: TenantId) -> Document:
        """Allowlists and backfills. `switched_off` and `problems` say what stands in the way."""
        enabled = self.enable_each([tenant])
        [families] = enabled.pop("projects").values()
        return {"families": families, **enabled}

    @explained()
    def enable_each(
        self, tenants: Sequence[TenantId], on_progress: OnProgress | None = None
    ) -> Document:
        """`projects` has each tenant's families. None is enabled if one is unknown."""
        names = [self.controls(tenant).tenant for tenant in tenants]
        off, families = run_sync(switches.allow(self.store, names)), {}
        for done, name in enumerate(names, 1):
            families[name] = self.run_job("backfill", name)["families"]
            if on_progress:
                on_progress({"done": done, "total": len(names)})
        found = enabling.inspect_backfill(self.store, names)
        lifecycles = {it.tenant: it.lifecycle.value for it in found.tenants}
        return {
            "projects": families,
            "lifecycles": lifecycles,
            "switched_off": off,
            **found.public(),
        }

    @explained()
    def enable_all(self, on_progress: OnProgress | None = None) -> Document:
        """Turns on the wildcard and backfills every tenant. `projects` counts the outcomes."""
        run_sync(schema.require_format(self.store))
        off = run_sync(switches.allow(self.store, None))
        outcomes = self.run_job("backfill", None, on_progress)
        found = enabling.inspect_backfill(self.store, None)
        return {**outcomes, "switched_off": off, **found.public()}

    @explained()
    def disable(self, tenant: TenantId) -> None:
        run_sync(switches.disallow(self.store, self.controls(tenant).tenant))

    @explained()
    def audit(self, tenant: TenantId) -> Document:
        """Compares each Fresh family with a recount, and repairs any that differs."""
        return self.run_job("audit", self.controls(tenant).tenant)

    @explained()
    def rebuild(self, tenant: TenantId) -> Document:
        """Recounts every family. `problems` says why one is still not Fresh."""
        name = self.controls(tenant).tenant
        rebuilt = self.run_job("rebuild", name)
        problems = backfill_problems(self.store, list(fleet.tenant_statuses(self.store, [name])))
        return {**rebuilt, "problems": [problem.public() for problem in problems]}

    @explained()
    def switches(self) -> dict[str, bool]:
        run_sync(schema.require_format(self.store))
        return run_sync(switches.read_switches(self.store)).table(self.store.catalogue)

    @explained()
    def set_switch(self, name: str, on: bool) -> None:
        run_sync(schema.require_format(self.store))
        run_sync(switches.set_switch(self.store, name, on))

    @explained()
    def ledger(self, tenant: TenantId, limit: int = 20) -> list[Document]:
        return run_sync(ledger.recent_entries(self.store, self.controls(tenant).tenant, limit))

    @explained()
    def status(self, tenants: Sequence[TenantId] | None = None) -> Document:
        store = self._checked_store()
        names = None if tenants is None else [self.controls(it).tenant for it in tenants]
        return status.read_status(store, names)

    @explained()
    def position(self) -> Document:
        return position.describe(self._checked_store())

    @explained()
    def verify_position(self) -> Document:
        return position.verify(self._checked_store())

    @explained()
    def move_position(
        self, target: str | None, *, dry_run: bool = False, on_progress: OnProgress | None = None
    ) -> Document:
        """Moves to a resume token or a time, or with None to now, and recounts every tenant."""
        store = self.store
        run_sync(schema.require_format(store))
        at = None if target is None else repositioning.resolve(store, target)
        plan = {**repositioning.plan(store, at), "dry_run": dry_run}
        if dry_run:
            return plan
        repositioning.move(store, at)
        self.run_job("backfill", None, on_progress)
        return {**plan, "lifecycles": fleet.count_lifecycles(fleet.tenant_statuses(store))}

    @explained()
    def controls(self, tenant: TenantId) -> Controls:
        """Raises StatisticsUnavailable for an unknown or deleted tenant."""
        store = self.store
        run_sync(schema.require_format(store))
        name = store.catalogue.tenant.text(tenant)
        controls = run_sync(current_controls(store, name))
        if not controls.is_current:
            raise errors.StatisticsUnavailable()
        return controls

    def run_job(
        self, kind: str, tenant: str | None, on_progress: OnProgress | None = None
    ) -> Document:
        """Waits for the lease holder to run the job, and takes the lease whenever it is free.

        Interrupting the wait cancels the job.
        """
        store = self.store
        job = run_sync(jobs.submit(store, kind, tenant))
        standby = Projector(store.database, store.catalogue, store.config, only_job=job.id)
        try:
            with standby.running():
                job = self._await_job(job.id, standby, on_progress)
        except KeyboardInterrupt:
            run_sync(jobs.cancel(store, job))
            raise
        if job.result is not None:
            return job.result
        error = job.error or {"error": "", "message": f"The {kind} was cancelled."}
        raise getattr(errors, error["error"], TruetallyError)(error["message"])

    def _checked_store(self) -> DatabaseStore:
        store = self.database_store
        run_sync(
            schema.require_format(store) if isinstance(store, Store) else schema.check_server(store)
        )
        return store

    def _await_job(
        self, job_id: str, standby: Projector, on_progress: OnProgress | None
    ) -> jobs.Job:
        backoff = Backoff(0.01, 0.05)
        while True:
            job = run_sync(jobs.find_job(self.store, job_id))
            if job is None:
                raise TruetallyError("The job was deleted before it finished. Start it again.")
            if job.is_finished:
                return job
            if standby.failure:
                raise standby.failure
            is_stuck = isinstance(standby.trouble, _LASTING) or not standby.health.is_alive
            if is_stuck and standby.trouble:
                raise standby.trouble
            if on_progress and job.progress:
                on_progress(job.progress._asdict())
            time.sleep(backoff.pause())
