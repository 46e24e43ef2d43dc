"""Catches up after an outage longer than the snapshot window, where an operator keeps pre-images.

Each changed document's first pre-image stands in for the snapshot that is gone.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import bson

from truetally.core.footprint import CODEC
from truetally.core.times import ClusterTime
from truetally.mongo.changes import EVENT_BYTES, REPLACED, Event, Span, span_of
from truetally.mongo.cursor import Cursor, StreamBroken
from truetally.mongo.driver import run_sync
from truetally.mongo.ids import RawId, key_of
from truetally.mongo.queries import Document
from truetally.mongo.watches import Watch
from truetally.projector.term import Term
from truetally.projector.windows import read_to_horizon, take_window


def span_from_images(term: Term, watches: Sequence[Watch], after: ClusterTime) -> Span | None:
    """The span from `after` to now. None if an image is missing, or if they are too many."""
    store = term.store
    topology, window = run_sync(store.topology()), take_window(term, watches)
    collected = _Collected(watches, topology.is_sharded, store.config.max_fold_bytes)
    cursor = Cursor(store.database, topology, watches, after, with_images=True)
    try:
        run_sync(cursor.open())
        if window is None or not read_to_horizon(term, cursor, window, collected.add):
            return None
    except StreamBroken:
        return None
    finally:
        run_sync(cursor.close())
    span = span_of(
        collected.events, after, window.at, window.horizon if topology.is_sharded else None
    )
    return replace(span, images=collected.images)


class _Collected:
    def __init__(self, watches: Sequence[Watch], is_sharded: bool, max_bytes: int) -> None:
        self._counted = {watch.collection for watch in watches if watch.is_counted}
        self._is_sharded = is_sharded
        self._room = max_bytes
        self._seen: set[tuple[str, Hashable]] = set()
        self.events: list[Event] = []
        self.images: defaultdict[str, dict[Hashable, Document]] = defaultdict(dict)

    def add(self, events: list[Event]) -> None:
        for event in events:
            carried = dict(event.carried or {})
            image, session = carried.pop("before", None), carried.pop("session", None)
            if event.collection in self._counted and event.operation != REPLACED:
                # The rows may hold such a transaction already, though its events come later.
                if session and self._is_sharded:
                    raise StreamBroken("late-events")
                self._add_image(event, image)
            self.events.append(event._replace(carried=carried))
            self._room -= EVENT_BYTES
            if self._room < 0:
                raise StreamBroken("backlog")

    def _add_image(self, event: Event, image: Document | None) -> None:
        key = key_of(event.id)
        if isinstance(event.id, RawId):
            raise StreamBroken("ambiguous-id")
        if (event.collection, key) in self._seen:
            return
        self._seen.add((event.collection, key))
        if image is not None:
            self.images[event.collection][key] = image
            self._room -= len(bson.encode(image, False, CODEC))
        elif event.operation != "insert":
            raise StreamBroken("image-missing")
