"""Real signals, since no trace function sees the moment between a lock and its block."""

import signal
import threading

import pytest
from prometheus_client import CollectorRegistry, values

from tests.support.accidents import Interrupted
from truetally.core.locks import Flag, exclusive
from truetally.store import meters


def assert_survives_signals(action):
    """After each interruption, another thread can still do the same."""

    def handler(*_):
        raise Interrupted

    # Not SIGALRM, which times the tests.
    previous = signal.signal(signal.SIGVTALRM, handler)
    try:
        for _ in range(100):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    action()
            except Interrupted:
                other = threading.Thread(target=action, daemon=True)
                other.start()
                other.join(20)
                assert not other.is_alive()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def test_a_signal_never_leaves_an_exclusive_method_locked():
    class Counter:
        lock, count = threading.RLock(), 0

        @exclusive
        def add(self):
            self.count += 1

    assert_survives_signals(Counter().add)


def test_a_signal_never_leaves_a_flag_locked():
    flag = Flag()
    assert_survives_signals(lambda: (flag.set(), flag.wait(0), flag.clear()))


def test_a_flag_wakes_every_waiter():
    flag = Flag()
    waiters = [threading.Thread(target=flag.wait, args=[None], daemon=True) for _ in range(3)]
    for waiter in waiters:
        waiter.start()
    flag.set()
    for waiter in waiters:
        waiter.join(20)
        assert not waiter.is_alive()


@pytest.mark.parametrize("is_multiprocess", [False, True])
def test_a_signal_never_leaves_a_meter_locked(is_multiprocess, monkeypatch, tmp_path):
    monkeypatch.setattr(meters, "ABANDONED_SECONDS", 0.001)
    if is_multiprocess:
        monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
        monkeypatch.setattr(values, "ValueClass", values.MultiProcessValue())
    registry = CollectorRegistry()
    counter = meters.Counter("counted", "", ["kind"], registry=registry)
    gauge = meters.Gauge("gauged", "", registry=registry)
    histogram = meters.Histogram("timed", "", registry=registry)
    assert_survives_signals(lambda: (counter.labels("a").inc(), gauge.inc(), histogram.observe(1)))
    assert registry.get_sample_value("counted_total", {"kind": "a"}) >= 100
