"""The faults, each undone before the next begins."""

import signal
import subprocess
import time
from collections import Counter
from contextlib import suppress

from pymongo.errors import PyMongoError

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


class Projectors:
    """The veteran is paused but never killed, so that its memory has the whole run to grow."""

    def __init__(self, world, log):
        self._start = lambda: world.spawn("run", stderr=log, stdout=subprocess.DEVNULL)
        self.veteran, self.recruit = self._start(), self._start()

    def replace_recruit(self):
        self.recruit.kill()
        self.recruit.wait()
        self.recruit = self._start()


class Faults:
    def __init__(self, world, deployment, projectors, rng):
        self._world, self._deployment = world, deployment
        self._projectors, self._rng = projectors, rng
        self.counts = Counter()
        # Dealt like cards, so that every kind comes up in any run of some length.
        self._deck = [self.projector_fault] * 6 + [self.fail_point] * 9 + [self.primary_paused]
        self._deck.append(self.primary_killed)
        if len(deployment.members) > 1:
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

    def election(self):
        with connect_directly(self._secondary()) as client:
            client.admin.command("replSetStepUp")

    def primary_paused(self):
        primary = self._deployment.primary()
        primary.pause()
        time.sleep(self._rng.uniform(0.5, 4))
        primary.resume()

    def primary_killed(self):
        self._crash(self._deployment.primary())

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
        primary = self._deployment.primary()
        return self._rng.choice([it for it in self._deployment.members if it is not primary])
