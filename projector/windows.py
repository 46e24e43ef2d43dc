"""Which time a cursor's events can be folded through."""

import time
from collections.abc import Callable, Sequence

from truetally.mongo.changes import Event
from truetally.mongo.cursor import Cursor
from truetally.mongo.driver import run_sync
from truetally.mongo.topology import Window
from truetally.mongo.watches import Watch
from truetally.projector.term import Term

_WINDOW_SECONDS = 1.0
_STILL_SECONDS = 10.0


def take_window(term: Term, watches: Sequence[Watch]) -> Window | None:
    """One that begins now. On shards, taking it also moves the stream on."""
    store = term.store
    names = list(dict.fromkeys([store.projector.name, *(it.collection for it in watches)]))
    return run_sync(run_sync(store.topology()).window(names, time.monotonic() + _WINDOW_SECONDS))


def read_to_horizon(
    term: Term, cursor: Cursor, window: Window, take: Callable[[list[Event]], object]
) -> bool:
    """Hands each batch to `take`. False if the stream stands still short of the horizon."""
    moved_at = time.monotonic()
    while cursor.through < window.horizon:
        term.check()
        before = cursor.through
        take(run_sync(cursor.poll(window.horizon)))
        if cursor.through > before or not cursor.is_drained:
            moved_at = time.monotonic()
        elif time.monotonic() - moved_at > _STILL_SECONDS:
            return False
    return True
