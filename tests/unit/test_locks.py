import signal
import threading

from tests.support.accidents import Interrupted
from truetally.core.locks import exclusive


class Counter:
    def __init__(self):
        self.lock, self.count = threading.RLock(), 0

    @exclusive
    def add(self):
        self.count += 1


def is_free(lock):
    taken = []
    other = threading.Thread(target=lambda: taken.append(lock.acquire(blocking=False)))
    other.start()
    other.join()
    return taken == [True]


def test_a_real_signal_never_leaves_the_lock_held():
    def handler(*_):
        raise Interrupted

    # Not SIGALRM, which times the tests.
    previous = signal.signal(signal.SIGVTALRM, handler)
    try:
        for _ in range(100):
            counter = Counter()
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                while True:
                    counter.add()
            except Interrupted:
                assert is_free(counter.lock)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
