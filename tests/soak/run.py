"""Starts everything, injects faults until the targets are met, and checks the end."""

import queue
import tempfile
import time
from contextlib import ExitStack, suppress

import psutil
from pymongo import MongoClient

from tests.soak import reading, writing
from tests.soak.faults import Faults, Projectors
from tests.soak.plan import DEPLOYMENTS, ORDERS, PROCESSES, PROJECTS, SETTINGS, STUDIES, Board
from tests.soak.report import MIB, Report, lost_or_doubled
from tests.soak.study_rollups import create_rollups, unsound_rollups
from tests.support import generate, servers
from tests.support.bakery import Bakery, order
from tests.support.sharding import shard_studies
from tests.support.tools import holder, meanwhile
from tests.support.world import World, eventually
from truetally.hook.operations import Operations

_PATIENCE_SECONDS = 300
_PROGRESS_SECONDS = 15


def soak(plan, say):
    with ExitStack() as stack:
        deployment = stack.enter_context(DEPLOYMENTS[plan.deployment]())
        uri = servers.with_database(deployment.uri, "soak")
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        database = stack.enter_context(MongoClient(uri)).soak
        if deployment.shards:
            shard_studies(database, "hashed")
            database.client.admin.command("shardCollection", "soak.orders", key={"_id": "hashed"})
        world, bakery = World(database, uri, **SETTINGS), Bakery(database, uri, **SETTINGS)
        stack.enter_context(world.exits)
        stack.enter_context(bakery.exits)
        _populate(world, bakery, plan)
        run = _Run(world, bakery, deployment, Board(plan, uri), Projectors(world, log), say)
        report = run.run()
        log.seek(0)
        defects = [line for line in log if "Traceback" in line]
        report.notes.append(f"Tracebacks in the projectors' logs: {len(defects)}")
        for line in defects[:3]:
            say(line.rstrip())
        return report


def _populate(world, bakery, plan):
    rng = plan.rng("studies")
    projects = {it: plan.project(it) for it in PROJECTS}
    world.projects.insert_many(projects.values())
    world.studies.insert_many(
        generate.random_study(rng, projects[key.partition("-")[0]], key) for key in STUDIES
    )
    for project_id in PROJECTS:
        world.admin.enable(project_id)
    bakery.orders.insert_many({"_id": key, **order(rng)} for key in ORDERS)
    bakery.admin.enable("a")
    create_rollups(world.admin)


class _Run:
    def __init__(self, world, bakery, deployment, board, projectors, say):
        self._world, self._board, self._plan, self._say = world, board, board.plan, say
        self._bakery, self._projectors, self._veteran = bakery, projectors, projectors.veteran
        self._faults = Faults(world, deployment, projectors, board)
        self._processes = [
            PROCESSES.Process(target=it, args=(board,)) for it in (reading.read, writing.write)
        ]
        self._started = self._said_at = time.monotonic()
        self._report = Report("")

    def run(self):
        plan, report = self._plan, self._report
        for process in self._processes:
            process.start()
            self._world.exits.callback(process.join)
            self._world.exits.callback(process.kill)
        with meanwhile(self._sample, pause=0.5):
            self._inject_until_done()
        seconds = time.monotonic() - self._started
        report.heading = f"Seed {plan.seed}, deployment {plan.deployment}: {self._progress()}"
        report.counts += self._faults.counts
        self._check_the_end(self._collect())
        self._check_the_bakery()
        report.judge_memory(self._board.writes.value, seconds)
        return report

    def _inject_until_done(self):
        board, plan = self._board, self._plan
        while not board.stopping.is_set():
            work, faults = min(board.shares().values()), self._faults.counts.total() / plan.faults
            if min(work, faults) >= 1:
                return
            if self._veteran.poll() is not None or not all(it.is_alive() for it in self._processes):
                self._report.failures.append("A process ended by itself.")
                return
            if time.monotonic() - self._started > plan.minutes * 60:
                self._report.failures.append(f"The targets took over {plan.minutes} minutes.")
                return
            if faults < min(work, 1):
                self._faults.inject()
            time.sleep(0.1)

    def _progress(self):
        return (
            f"{self._board.reads.value:,} checked reads, {self._board.writes.value:,} writes "
            f"and {self._faults.counts.total()} faults in {time.monotonic() - self._started:.0f} s"
        )

    def _sample(self, _):
        watched = {"projector": self._veteran, "reading process": self._processes[0]}
        for name, process in watched.items():
            with suppress(psutil.NoSuchProcess):
                self._report.memory[name].append(psutil.Process(process.pid).memory_info().rss)
        if time.monotonic() > self._said_at + _PROGRESS_SECONDS:
            self._said_at = time.monotonic()
            resident = self._report.memory["projector"][-1] / MIB
            self._say(f"{self._progress()}; the projector holds {resident:.0f} MiB")

    def _collect(self):
        self._board.stopping.set()
        expected = {}
        try:
            for _ in self._processes:
                for counts, failures, left in self._board.results.get(timeout=_PATIENCE_SECONDS):
                    self._report.counts += counts
                    self._report.failures += failures
                    expected.update(left)
        except queue.Empty:
            self._report.failures.append("A worker never finished.")
        return expected

    def _check_the_end(self, expected):
        world, report = self._world, self._report
        failures = report.failures
        written = [*world.studies.find(), *world.projects.find(), *self._bakery.orders.find()]
        failures += lost_or_doubled(expected, written)
        for project_id in PROJECTS:
            if not Operations(*world.parts).await_idle(project_id, _PATIENCE_SECONDS):
                failures.append(f"An operation on {project_id} never ended.")
            try:
                world.await_stored(project_id)
            except AssertionError as error:
                failures.append(f"{project_id} did not end stored and exact: {error}")
            families = world.admin.audit(project_id)["families"]
            report.counts.update(("final audit", it["result"]) for it in families.values())
        if report.counts["final audit", "InParity"] < report.total("final audit"):
            failures.append("Not every family ended InParity.")
        # A repair would hide these from the final audit.
        failures += (f"MISMATCH: {it}" for it in world.store.own("mismatches").find(limit=5))
        if report.counts["answers", "Materialized"] * 2 < report.total("answers"):
            failures.append("Most answers were live, which says little about the stored counts.")
        failures += unsound_rollups(world.admin)
        if report.counts["rollups", "Materialized"] * 2 < max(report.total("rollups"), 1):
            failures.append("Most of the rollups' answers were live.")

    def _check_the_bakery(self):
        """With the veteran alone, whose edition it has."""
        bakery, failures = self._bakery, self._report.failures
        self._projectors.recruit.kill()
        eventually(lambda: f":{self._veteran.pid}:" in holder(self._world), _PATIENCE_SECONDS)
        try:
            bakery.await_stored()
        except AssertionError as error:
            failures.append(f"The bakery did not end stored and exact: {error}")
        if (result := bakery.admin.audit("a")["families"]["sizes"]["result"]) != "InParity":
            failures.append(f"The bakery ended {result}.")
        failures += (f"MISMATCH: {it}" for it in bakery.admin.store.own("mismatches").find(limit=5))
        if not self._report.counts["second catalogue", "Materialized"]:
            failures.append("No answer of the second catalogue came from its stored counts.")
