"""The writing process: hooked and raw writers, and the rarer work of an operator."""

import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import orjson
from pymongo import WriteConcern, monitoring
from pymongo.errors import PyMongoError

from tests.soak.plan import ORDERS, PROJECTS, STUDIES, Worker, run_workers
from tests.support import bakery, generate
from truetally.core.errors import CommitUnknown, InvalidCommand, TruetallyError
from truetally.hook import Hook
from truetally.hook.operations import Operations
from truetally.projector import Admin
from truetally.review.operations import delete_search, holding_id, import_search, restore_search

_WRITERS = 8
_VISITORS = 2
_INTERRUPTED = 0.05
_MAJORITY = WriteConcern("majority")
_PATIENCE_SECONDS = 180


class _Sent(monitoring.CommandListener):
    """Notices a write or a commit that was sent again.

    The reply to a repeat has the member's latest time, which a majority may yet lack.
    """

    def __init__(self):
        self._thread = threading.local()

    def started(self, event):
        command = event.command
        sent = event.command_name, command.get("lsid"), command.get("txnNumber")
        self._thread.is_repeat = sent == getattr(self._thread, "sent", None)
        self._thread.sent = sent

    def succeeded(self, event):
        pass

    def failed(self, event):
        pass

    def time_of(self, session):
        return None if self._thread.is_repeat else session.operation_time


_SENT = _Sent()


def _is_refusal(error):
    return isinstance(error, InvalidCommand) and "has been deleted" in str(error)


class Writer(Worker):
    """Every update also raises this writer's own counter in the study.

    `expected[study, field]` holds the least and the most that a counter may be. They differ only
    by raw writes that ended in an error: a hooked one is repeated until its result is known.
    """

    def __init__(self, board, name, parts):
        super().__init__(board, name)
        self._database = parts[0].with_options(write_concern=_MAJORITY)
        self._hook = Hook(*parts)
        self._projects = [board.plan.project(it) for it in PROJECTS]
        self._visitors = []
        self._serial = 0

    def run(self):
        weights = {
            self.raw_update: 45,
            self.hooked_update: 30,
            self.raw_move: 3,
            self.hooked_move: 3,
            self.transaction: 6,
            self.insert_or_delete: 10,
            self.settings_change: 1,
            self.order_update: 10,
        }
        for _ in self.board.turns("writes"):
            [write] = self.rng.choices(list(weights), weights.values())
            self._serial += 1
            self._project = self.rng.choice(self._projects)
            self.counts["writes", write.__name__ if write() else "unacknowledged"] += 1

    def raw_update(self, change=None):
        key, update = self.rng.choice(STUDIES), self._update(change)
        studies = self._database.studies
        return self._raw([key], lambda it: studies.update_one({"_id": key}, update, session=it))

    def hooked_update(self, change=None):
        key = self.rng.choice(STUDIES)
        return self._hooked(key, 1, self._hook.update, key, self._update(change))

    def raw_move(self):
        return self.raw_update({"$set": {"project_id": self._project["_id"]}})

    def hooked_move(self):
        return self.hooked_update({"$set": {"project_id": self._project["_id"]}})

    def transaction(self):
        keys, updates = self.rng.choices(STUDIES, k=3), [self._update() for _ in range(3)]

        def work(session):
            self._hook.update(keys[0], updates[0], session=session)
            for key, update in zip(keys[1:], updates[1:], strict=True):
                self._database.studies.update_one({"_id": key}, update, session=session)

        return self._raw(keys, lambda it: it.with_transaction(work, write_concern=_MAJORITY))

    def insert_or_delete(self):
        if len(self._visitors) >= _VISITORS:
            key = self._visitors.pop(0)
            return self._hooked(key, -1, self._hook.delete, key)
        key = f"{self.name}-{self._serial}"
        study = generate.random_study(self.rng, self._project, key)
        if is_written := self._hooked(key, 1, self._hook.insert, {**study, self.name: 1}):
            self._visitors.append(key)
        return is_written

    def settings_change(self):
        stage = self._project["stages"][0]
        # The readers ask for these questions.
        kept = {name: stage.get(name) or [] for name in ("questions", "system_questions")}
        changed = {**generate.random_stage(self.rng, "s1", []), **kept}
        settings = {"screening": generate.random_thresholds(self.rng), "stages.0": changed}
        key, update = self._project["_id"], {"$set": settings, "$inc": {self.name: 1}}
        projects = self._database.projects
        return self._raw([key], lambda it: projects.update_one({"_id": key}, update, session=it))

    def order_update(self):
        key, orders = self.rng.choice(ORDERS), self._database.orders
        update = self._update({"$set": bakery.order(self.rng)})
        return self._raw([key], lambda it: orders.update_one({"_id": key}, update, session=it))

    def _update(self, change=None):
        update = change or generate.random_update(self.rng, self._project)
        if isinstance(update, dict):
            return {**update, "$inc": {self.name: 1}}
        return [*update, {"$set": {self.name: {"$sum": [f"${self.name}", 1]}}}]

    def _raw(self, keys, write):
        with self._database.client.start_session() as session:
            try:
                write(session)
            except (PyMongoError, InvalidCommand) as error:
                if not (isinstance(error, PyMongoError) or _is_refusal(error)):
                    raise
                is_acknowledged = False
            else:
                is_acknowledged = True
                self.board.note_write(_SENT.time_of(session))
        for key in keys:
            self._expect(key, int(is_acknowledged), 1)
        return is_acknowledged

    def _hooked(self, key, step, write, *arguments):
        """False if it was refused, since it would add a study to a deleted search."""
        operation, deadline = f"{self.name}-{self._serial}", time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                if self.rng.random() < _INTERRUPTED:
                    with self.interrupted("write"):
                        write(*arguments, operation=operation)
                with self._database.client.start_session() as session:
                    receipt = write(*arguments, operation=operation, session=session)
                    # A repeat's reply does not carry the time of the first commit.
                    self.board.note_write(None if receipt.replayed else _SENT.time_of(session))
                self._expect(key, step, step)
                return True
            except (PyMongoError, TruetallyError) as error:
                if _is_refusal(error):
                    return False
                is_passing = isinstance(error, PyMongoError | CommitUnknown)
                is_passing = is_passing or isinstance(error.__cause__, PyMongoError)
                if not is_passing or time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def _expect(self, key, least, most):
        before = self.expected.get((key, self.name), (0, 0))
        self.expected[key, self.name] = before[0] + least, before[1] + most


class Operator(Worker):
    """A fault may end any of these half way. The daemon must then finish or undo it."""

    def __init__(self, board, name, parts):
        super().__init__(board, name)
        self._database = parts[0]
        self._admin, self._operations = Admin(*parts), Operations(*parts)
        self._serial = 0

    def run(self):
        work = [self.audit, self.search_import, self.search_deletion, self.rebuild, self.backfill]
        work.append(self.tracking_switch)
        for _ in self.board.turns("writes", keeps_step=False):
            task = work[self._serial % len(work)]
            self._serial += 1
            try:
                task(self.rng.choice(PROJECTS))
                self.counts["operator", task.__name__] += 1
            except TruetallyError as error:
                self.counts["typed errors", type(error).__name__] += 1
            self.board.stopping.wait(self.rng.uniform(0.2, 2))

    def audit(self, project_id):
        self._admin.audit(project_id)

    def rebuild(self, project_id):
        self._admin.rebuild(project_id)

    def backfill(self, project_id):
        with suppress(TruetallyError):
            self._admin.disable(project_id)
        for _ in range(100):
            with suppress(TruetallyError):
                return self._admin.enable(project_id)
            time.sleep(0.5)
        return self.fail(f"{project_id} could not be enabled again")

    def tracking_switch(self, project_id):
        self._admin.set_switch("tracking", self.rng.random() < 0.5)

    def search_deletion(self, project_id):
        with suppress(TruetallyError):  # an earlier fault may have left it deleted
            delete_search(self._operations, project_id, "x2", wait_seconds=5)
        restore_search(self._operations, project_id, "x2")

    def search_import(self, project_id):
        """The search is removed again, so that projects stay small."""
        search_id, project = f"import{self._serial}", self.board.plan.project(project_id)
        votes = [{"member_id": "m1", "stage_id": project["stages"][0]["id"], "decision": "include"}]
        lines = [{"title": f"{search_id} {n}", "screenings": votes[: n % 2]} for n in range(6)]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "studies.jsonl")
            path.write_bytes(b"\n".join(map(orjson.dumps, lines)))
            import_search(self._operations, project_id, path, search_id=search_id)
        self.board.stopping.wait(0.3)
        delete_search(self._operations, project_id, search_id, wait_seconds=5)
        with suppress(PyMongoError):
            parked = {"project_id": holding_id(project_id), "search_id": search_id}
            self._database.studies.delete_many(parked)
            entry = {"$pull": {"searches": {"id": search_id}}}
            self._database.projects.update_one({"_id": project_id}, entry)


def write(board):
    monitoring.register(_SENT)
    parts = board.parts()
    with parts[0].client:
        writers = [Writer(board, f"writer{n}", parts) for n in range(_WRITERS)]
        run_workers(board, [*writers, Operator(board, "operator", parts)])
