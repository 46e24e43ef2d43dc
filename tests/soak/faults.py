"""The faults, each undone before the next begins."""

import signal
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, suppress

from pymongo.errors import PyMongoError

from tests.soak.plan import PROJECTS, REPLICATED_SHARD
from tests.support import servers
from tests.support.bakery import EDITIONS, catalogue_options
from tests.support.tools import PROCESS, UNCONFIRMED, blocked, holder
from tests.support.world import eventually, fail_point
from truetally.cli.local.replica_set import connect_directly

FAIL_POINTS = {
    "lost commit": (["commitTransaction"], {"closeConnection": True}),
    "unconfirmed commit": (["commitTransaction"], UNCONFIRMED),
    "aborted commit": (["commitTransaction"], {"errorCode": 251}),
    "write conflict": (["findAndModify", "insert"], {"errorCode": 112}),
    "closed connection": (["find", "aggregate", "update", "getMore"], {"closeConnection": True}),
    "lost cursor": (["getMore"], {"errorCode": 43}),
    "lost history": (["getMore"], {"errorCode": 286}),
    "lost snapshot": (["aggregate"], {"errorCode": 246}),
    "slow server": (["getMore", "update", "commitTransaction"], blocked(0.2)),
}
# Enough for every project to have its turn.
_READS_BEFORE_RESTORE = 200


class Projectors:
    """The veteran is paused but never killed, so that its memory has the whole run to grow.

    It keeps the bakery's first edition. `edition` is that of the next recruit.
    """

    def __init__(self, world, log):
        self._world, self._log = world, log
        self.edition = "FIRST"
        self.veteran, self.recruit = self._start(), self._start()

    def replace_recruit(self):
        self.recruit.kill()
        self.recruit.wait()
        self.recruit = self._start()

    def _start(self):
        options = catalogue_options(self.edition)
        return self._world.spawn("run", *options, stderr=self._log, stdout=subprocess.DEVNULL)


class Faults:
    def __init__(self, world, deployment, projectors, board):
        self._world, self._board = world, board
        self._deployment = deployment
        self._replica_set = deployment.shard_sets.get(REPLICATED_SHARD, deployment)
        self._projectors, self._rng = projectors, board.plan.rng("faults")
        self.counts = Counter()
        # Dealt like cards, so that every kind comes up in any run of some length.
        self._deck = [self.projector_fault] * 6 + [self.fail_point] * 9 + [self.primary_paused]
        self._deck += [self.primary_killed, self.cursors_killed, self.cursors_killed, self.redeploy]
        # The files of several shards cannot be copied at one cluster time.
        self._deck.append(self.router_killed if deployment.shards else self.restore)
        if len(self._replica_set.members) > 1:
            self._deck += [self.election, self.election, self.secondary_killed]
        self._hand, self._fail_points = [], []

    def inject(self):
        """A fault that could not be applied, as between two primaries, is not counted."""
        self._hand = self._hand or self._rng.sample(self._deck, len(self._deck))
        fault = self._hand.pop()
        if self._projectors.recruit.poll() is not None:  # it found no server at its start
            self._projectors.replace_recruit()
        with suppress(PyMongoError):
            self.counts["faults", fault() or fault.__name__] += 1

    def projector_fault(self):
        veteran, recruit = self._projectors.veteran, self._projectors.recruit
        leader = eventually(lambda: holder(self._world))
        victim = recruit if f":{recruit.pid}:" in leader else veteran
        role = "leader" if f":{victim.pid}:" in leader else "standby"
        if victim is recruit and self._rng.random() < 0.8:
            self._projectors.replace_recruit()
            return "leader killed"
        victim.send_signal(signal.SIGSTOP)
        time.sleep(self._world.config.lease_seconds * self._rng.uniform(0.8, 1.2))
        victim.send_signal(signal.SIGCONT)
        return f"{role} paused"

    def fail_point(self):
        self._fail_points = self._fail_points or self._rng.sample([*FAIL_POINTS], len(FAIL_POINTS))
        name = self._fail_points.pop()
        commands, data = FAIL_POINTS[name]
        data = {"failCommands": commands, "appName": PROCESS, **data}
        with (
            connect_directly(self._deployment.primary()) as client,
            fail_point(client, "failCommand", {"activationProbability": 0.2}, **data),
        ):
            time.sleep(self._rng.uniform(0.3, 0.8))
        return name

    def cursors_killed(self):
        servers.kill_change_cursors(self._world.database)

    def redeploy(self):
        """A projector with the other edition takes over, while the veteran stands by."""
        projectors = self._projectors
        [projectors.edition] = EDITIONS.keys() - {projectors.edition}
        projectors.replace_recruit()
        projectors.veteran.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: f":{projectors.recruit.pid}:" in holder(self._world), 120)
        finally:
            projectors.veteran.send_signal(signal.SIGCONT)

    def restore(self):
        """Undoes deletions that the readers have seen. Writers wait, so that theirs all stay.

        Readers wait for the restore itself, since the oracle cannot read a time that was undone.
        """
        board, database = self._board, self._world.database
        with (
            board.holding("writes"),
            ExitStack() as until_restored,
            servers.restored_afterwards(self._deployment),
        ):
            try:
                database.orders.delete_many({})
                database.studies.delete_many({"project_id": {"$in": PROJECTS[::2]}})
                enough = board.reads.value + _READS_BEFORE_RESTORE
                eventually(lambda: board.reads.value > enough or board.stopping.is_set(), 300)
            finally:
                until_restored.enter_context(board.holding("reads"))

    def router_killed(self):
        [router] = self._deployment.members
        router.kill()
        router.start()

    def election(self):
        with connect_directly(self._secondary()) as client:
            client.admin.command("replSetStepUp")

    def primary_paused(self):
        primary = self._replica_set.primary()
        primary.pause()
        time.sleep(self._rng.uniform(0.5, 4))
        primary.resume()

    def primary_killed(self):
        self._crash(self._replica_set.primary())

    def secondary_killed(self):
        self._crash(self._secondary())

    def _crash(self, member):
        member.kill()
        member.start()

        def has_rejoined():
            with suppress(PyMongoError), connect_directly(member) as client:
                hello = client.admin.command("hello")
                return hello["isWritablePrimary"] or hello["secondary"]

        eventually(has_rejoined, 300)

    def _secondary(self):
        primary = self._replica_set.primary()
        return self._rng.choice([it for it in self._replica_set.members if it is not primary])
