"""One tenant at one time: the rows, plus what changed since their position."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from truetally.core.classifier import Classifier
from truetally.core.deltas import TOTAL, Change, Deltas, RowId, Rows
from truetally.core.family import DecodedRow
from truetally.core.keys import add_buckets, encode_partition
from truetally.core.lifecycle import FallbackReason, Lifecycle
from truetally.core.times import ClusterTime, from_timestamp
from truetally.mongo.queries import Document, read_at
from truetally.store.clock import is_routed
from truetally.store.controls import Controls, Position
from truetally.store.cursor import Event, Signal
from truetally.store.feed import Moment, Unprovable
from truetally.store.ledger import pending_entries
from truetally.store.rows import buckets_of, document_id, row_id
from truetally.store.schema import same_identity
from truetally.store.store import Store
from truetally.store.stream_order import is_whole

_IDS_PER_READ = 20_000


@dataclass(slots=True)
class Snapshot:
    """Holds from `since` until the tenant's next event. Rows and answers are added on demand.

    `changed_at` has each stored family's last change, and the last change to all of them under
    "". A name is absent where that time is unknown.
    """

    controls: Controls
    # The very identity object of the cursor that can vouch for it. A new start makes a new one.
    stream: Document | None
    since: ClusterTime
    checked: ClusterTime
    changed_at: dict[str, ClusterTime]
    folded_at: ClusterTime
    rows: Rows = field(default_factory=dict)
    decoded: dict[tuple[str, str], DecodedRow] = field(default_factory=dict)
    answers: dict[Hashable, Any] = field(default_factory=dict)
    row_bytes: int = 0
    answer_bytes: int = 0

    def advanced(self, events: list[Event], classifier: Classifier) -> "Snapshot | None":
        """The snapshot after the events, or None if the controls must be read again."""
        signals = [event for event in events if isinstance(event, Signal)]
        if any(signal.kind == "tenant" for signal in signals):
            return None
        later = replace(self, since=events[-1].time, checked=events[-1].time)
        later.folded_at = max([self.folded_at, *(signal.value for signal in signals)])
        # Never shared: a row loaded into the earlier snapshot may be out of date for this one.
        later.decoded, later.answers = dict(self.decoded), dict(self.answers)
        later.rows = dict(self.rows)
        moves = Deltas(classifier).record(event for event in events if isinstance(event, Change))
        if moves.moved_at:
            later.answers, later.answer_bytes = {}, 0
            later.changed_at = _with_moves(self.changed_at, moves, self.controls.tenant)
            for key, moved in moves.visible(self.controls.tenant, self.controls.hidden).items():
                later.decoded.pop(key, None)
                if key in later.rows:
                    later.rows[key] = dict(later.rows[key])
                    add_buckets(later.rows[key], moved)
        return later


def _with_moves(
    known: dict[str, ClusterTime], moves: Deltas, tenant: str
) -> dict[str, ClusterTime]:
    return {name: max(time, moves.moved_at.get((tenant, name), 0)) for name, time in known.items()}


def new_snapshot(
    controls: Controls, at: ClusterTime, moment: Moment | None, classifier: Classifier
) -> Snapshot:
    stored, position = controls.revisions, controls.position
    snapshot = Snapshot(controls, None, at, at, {}, from_timestamp(stored.get("projection")))
    if not (moment and position.time and moment.start <= position.time <= at):
        return snapshot
    snapshot.stream = moment.identity
    if not stored or not controls.switches.allows(controls.state.allowed):
        return snapshot
    events = moment.events(controls.tenant, position.time)
    changed = {name: from_timestamp(time) for name, time in stored.get("changed", {}).items()}
    known = {
        name: max(changed.get(name, 0), state.floor)
        for name, state in controls.state.families.items()
        if state.lifecycle is Lifecycle.FRESH
    }
    known[""] = max(
        from_timestamp(stored.get("controls_changed")),
        position.controls_changed,
        min(moment.controls_changed, at),
        *(it.time for it in events if isinstance(it, Signal) and it.kind == "tenant"),
    )
    moves = Deltas(classifier).record(it for it in events if isinstance(it, Change))
    snapshot.changed_at = _with_moves(known, moves, controls.tenant)
    return snapshot


class Tail(Protocol):
    async def moves(self, controls: Controls, position: ClusterTime, families: set[str]) -> Rows:
        """What the families' visible rows lack. Raises Unprovable if that cannot be known."""


@dataclass(frozen=True, slots=True)
class StreamTail:
    """The events from the reader's own cursor, which sees every writer."""

    moment: Moment
    classifier: Classifier
    corrections: Sequence[Change] = ()

    async def moves(self, controls: Controls, position: ClusterTime, families: set[str]) -> Rows:
        if not same_identity(controls.build.identity, self.moment.identity):
            raise Unprovable(FallbackReason.SOURCE_CHANGED)
        floors = {name: max(position, it.floor) for name, it in controls.state.families.items()}
        events = self.moment.events(controls.tenant, min(floors[name] for name in families))
        ordered = [floors[name] for name in self.classifier.names]
        moves = Deltas(self.classifier).record(
            (event for event in events if isinstance(event, Change)), lambda tenant: ordered
        )
        return moves.record(self.corrections).visible(controls.tenant, controls.hidden)


@dataclass(frozen=True, slots=True)
class LedgerTail:
    """The pending ledger entries, for operators who declare that every writer leaves them."""

    store: Store
    at: ClusterTime

    async def moves(self, controls: Controls, position: ClusterTime, families: set[str]) -> Rows:
        entries = await pending_entries(self.store, controls.tenant, self.at)
        # Below a floor, a pending entry may be in the rows already.
        recounted = any(controls.state.families[name].floor > position for name in families)
        if len(entries) > self.store.config.max_pending_entries or (entries and recounted):
            raise Unprovable(FallbackReason.PENDING_WRITES)
        rows: Rows = {}
        for entry in entries:
            if "partition" in entry and encode_partition(entry["partition"]) in controls.hidden:
                continue
            if entry["moves"] is None or entry["catalogue_version"] != self.store.catalogue.version:
                raise Unprovable(FallbackReason.PENDING_WRITES)
            for tenant, partition, family, row, buckets in entry["moves"]:
                if tenant == controls.tenant and partition not in controls.hidden:
                    add_buckets(rows.setdefault((family, row), {}), buckets)
        return rows


async def load_rows(
    store: Store, controls: Controls, at: ClusterTime, tail: Tail, keys: Collection[tuple[str, str]]
) -> Rows:
    """The visible rows as they are at `at`: totals, less hidden partitions, plus the tail."""
    partitions = [TOTAL, *controls.hidden]
    ids = [document_id(RowId(controls.tenant, *key, part)) for key in keys for part in partitions]
    rows: Rows = {key: {} for key in keys}
    position = None
    for document in await _read_rows(store, ids, at):
        if document["_id"] == "position":
            position = Position.parse(document).time
            # Inside a transaction, its entry and its change may be on different sides.
            if isinstance(tail, LedgerTail) and not is_whole(document) and await is_routed(store):
                raise Unprovable(FallbackReason.PENDING_WRITES)
            continue
        row, (buckets, whole) = row_id(document), buckets_of(document)
        if not whole:
            raise Unprovable(FallbackReason.STALE)
        add_buckets(rows[row.family, row.row], buckets, 1 if row.partition == TOTAL else -1)
    if position is None or position > at:
        raise Unprovable(FallbackReason.STALE)
    for key, moved in (await tail.moves(controls, position, {name for name, _ in keys})).items():
        if key in rows:
            add_buckets(rows[key], moved)
    return rows


async def _read_rows(store: Store, ids: list[str], at: ClusterTime) -> Iterable[Document]:
    position = [{"$match": {"_id": "position"}}, {"$project": {"time": 1, "whole_at": 1}}]
    found = []
    for start in range(0, len(ids), _IDS_PER_READ):
        pipeline: list[Document] = [
            {"$match": {"_id": {"$in": ids[start : start + _IDS_PER_READ]}}},
            {"$unionWith": {"coll": store.control.name, "pipeline": position}},
        ]
        found += await read_at(store.rows, pipeline, at)
    return found
