"""Tells an error of a catalogue's code from a signal handler's exception that passed through it."""

from collections.abc import Callable


def fails_again(work: Callable[[], object], error: Exception) -> bool:
    """That code is pure, so its own error comes again."""
    try:
        work()
    except type(error):
        return True
    return False
