"""What befalls an application's own process: a fork, and an exception between any two steps."""

import faulthandler
import inspect
import multiprocessing
import os
import signal
import sys
import traceback
from collections import Counter
from contextlib import contextmanager

from bson.errors import InvalidBSON

FORKING = multiprocessing.get_context("fork")
_PATIENCE_SECONDS = 120

_OURS = "truetally.", "tests.support.bakery"
# Code that the product runs as its own. Inside PyMongo, asyncio and threading, an
# exception can lose a lock or a task's wake-up, whatever their caller does.
_BORROWED = "cachetools", "contextlib", "weakref"
# Python drops an exception that is raised in these.
_FINALIZERS = {"__del__", "remove", "_remove"}
# The functions that raise a test's interruptions.
_RAISERS = {"visit", "handler"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Interrupted(Exception):
    """Like Celery's soft time limit, which any `except Exception` catches."""


class Cancelled(BaseException):
    """Like Ctrl-C, which would also end the test run."""


@contextmanager
def forked(work):
    """Runs `work` in a forked child meanwhile. Its failure or its hang is raised here."""
    receiver, sender = FORKING.Pipe(duplex=False)

    def run():
        faulthandler.register(signal.SIGUSR2, sys.__stderr__, chain=True)
        try:
            work()
            sender.send(None)
        except BaseException:
            sender.send(traceback.format_exc())

    child = FORKING.Process(target=run)
    child.start()
    try:
        yield
        if not receiver.poll(_PATIENCE_SECONDS):
            os.kill(child.pid, signal.SIGUSR2)
            child.join(5)
            raise AssertionError("the forked child hangs; its stack went to standard error")
        failure = receiver.recv()
        assert failure is None, f"in the forked child: {failure}"
    finally:
        child.kill()
        child.join()
        receiver.close()
        sender.close()


def is_in_product(frame):
    while frame and frame.f_code.co_name not in _FINALIZERS:
        module = frame.f_globals.get("__name__") or ""
        if not module.startswith(_BORROWED):
            return module.startswith(_OURS)
        frame = frame.f_back
    return False


@contextmanager
def at_each_point(visit):
    """Calls `visit(point)` wherever this thread could run a signal's handler in the product.

    Python does so as a function starts and as a call returns. It ends at the first exception.
    """

    def profile(frame, event, _):
        if event == "c_return":
            caller, callee = frame, None
        elif event in ("call", "return") and not frame.f_code.co_flags & _RESUMABLE:
            caller, callee = frame.f_back, frame.f_code.co_name
        else:
            return
        if callee not in _FINALIZERS and callee != "call_soon" and is_in_product(caller):
            visit((caller.f_code.co_filename, caller.f_lineno, caller.f_lasti, event, callee))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_due_to(error, kind):
    """An exception in a catalogue's own code is reported as the cause of a typed error.

    One inside PyMongo's decoder becomes InvalidBSON, and only its traceback is kept.
    """
    if isinstance(error, InvalidBSON):
        return traceback.extract_tb(error.__traceback__)[-1].name in _RAISERS
    return isinstance(error, kind) or (error is not None and is_due_to(error.__cause__, kind))


@contextmanager
def surviving(kind):
    try:
        yield
    except BaseException as error:
        if not is_due_to(error, kind):
            raise


@contextmanager
def interrupted_at(step, kind=Interrupted):
    """Raises `kind` at the block's `step`th point, and catches it. The list gets that point."""
    hit, steps = [], iter(range(step, -1, -1))

    def visit(point):
        if next(steps) == 0:
            hit.append(point)
            raise kind

    with surviving(kind), at_each_point(visit):
        yield hit


class Sweep:
    """Interrupts each run at a new point, or at a point's second visit, until none is left.

    With a `stride`, it passes over all but one in that many.
    """

    def __init__(self, kind, stride=1):
        self.points = []
        self.is_done = False
        self._kind, self._stride, self._seen = kind, stride, set()

    @contextmanager
    def run(self, is_target=lambda: True):
        visits, hits = Counter(), len(self.points)

        def visit(point):
            if not is_target():
                return
            visits[point] += 1
            if (key := (point, min(visits[point], 2))) not in self._seen:
                self._seen.add(key)
                if len(self._seen) % self._stride == 0:
                    self.points.append(point)
                    raise self._kind

        with surviving(self._kind), at_each_point(visit):
            yield
        self.is_done = len(self.points) == hits
