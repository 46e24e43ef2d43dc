"""Change events, and the span of them that lies between two snapshots."""

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple

from truetally.core.times import ClusterTime
from truetally.mongo.ids import RawId, key_of
from truetally.mongo.queries import Document

# The operation of an event that says a collection was dropped, made, renamed or resharded.
REPLACED = "replaced"

# Roughly the memory that one event holds.
EVENT_BYTES = 250

_TIME = itemgetter(0)


class Event(NamedTuple):
    """`moves` marks an update of a watch's `owner`. `carried` has the values of its `carries`."""

    time: ClusterTime
    collection: str
    operation: str
    id: Any = None
    moves: bool = False
    carried: Mapping[str, Any] | None = None


def events_between(
    events: Sequence[Event], after: ClusterTime, through: ClusterTime
) -> Sequence[Event]:
    return events[bisect_right(events, after, key=_TIME) : bisect_right(events, through, key=_TIME)]


def ids_in(history: Sequence[Event]) -> list[Any]:
    """One id, unless several decode alike."""
    if len(history) == 1:
        return [history[0].id]
    exact = {it.id.element if type(it.id) is RawId else None: it.id for it in history}
    return list(exact.values())


@dataclass
class Span:
    """The events of every change between the snapshots at `after` and at `through`.

    Where events can be late (on shards), it also has those above `through` up to the horizon, and
    the next span has them again. That is harmless: an unchanged document's difference is zero.

    `images` stands in for an earlier snapshot that the server no longer keeps. By collection and
    key, it has each changed document as it was at `after`, unless it did not exist.
    """

    after: ClusterTime
    through: ClusterTime
    events: Sequence[Event]
    has_late_events: bool = False
    images: Mapping[str, Mapping[Hashable, Document]] | None = None
    _histories: dict[str, dict[Hashable, list[Event]]] = field(default_factory=dict)

    @property
    def earlier(self) -> ClusterTime:
        """The time to read the earlier snapshot at. A quiet spell does not age it."""
        if self.has_late_events or not self.events:
            return self.after
        return self.events[0].time - 1

    def earlier_for(self, collection: str) -> ClusterTime:
        """The same for one collection, which may have changed later than the others."""
        first = next(iter(self.histories(collection).values()), None)
        return self.earlier if self.has_late_events or not first else first[0].time - 1

    def histories(self, collection: str) -> dict[Hashable, list[Event]]:
        """Each changed document's events, by the key of its id."""
        if collection not in self._histories:
            found: dict[Hashable, list[Event]] = {}
            for event in self.events:
                if event.collection == collection and event.operation != REPLACED:
                    found.setdefault(key_of(event.id), []).append(event)
            self._histories[collection] = found
        return self._histories[collection]

    def ids(self, collection: str) -> list[Any]:
        """Select them with `id_selector`."""
        return [it for events in self.histories(collection).values() for it in ids_in(events)]

    def touches(self, collection: str) -> bool:
        return any(event.collection == collection for event in self.events)

    def replaces(self, *collections: str) -> bool:
        return any(it.operation == REPLACED and it.collection in collections for it in self.events)

    def time_of(self, event: Event) -> ClusterTime:
        """The latest time at which the event's change can have entered this span's snapshot."""
        return min(event.time, self.through)

    def middle(self) -> ClusterTime | None:
        """A time that halves the span. None if its events share one, which is never split."""
        times = sorted({it.time for it in self.events if it.time <= self.through})
        return times[(len(times) - 1) // 2] if len(times) > 1 else None


def span_of(
    events: Sequence[Event], after: ClusterTime, through: ClusterTime, horizon: ClusterTime | None
) -> Span:
    """`events` are in order, and complete through the horizon. That is None on a replica set."""
    return Span(after, through, events_between(events, after, horizon or through), bool(horizon))
