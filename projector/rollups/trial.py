"""Runs a new rollup's example both ways at one snapshot, for the times and as a check."""

import time
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from bson import Decimal128

from truetally.core.errors import InvalidPipeline
from truetally.core.lifecycle import FallbackReason
from truetally.core.times import parse_time
from truetally.mongo.driver import run_sync
from truetally.mongo.ids import key_of
from truetally.reader.rollups.live import run_live
from truetally.reader.rollups.reader import RollupReader
from truetally.reader.snapshots import SnapshotReader
from truetally.store.rollups.records import Rollup
from truetally.store.store import DatabaseStore


class Trial(NamedTuple):
    live_seconds: float | None = None
    stored_seconds: float | None = None
    matches_live: bool | None = None
    warning: str | None = None
    is_behind: bool = False  # the rows can serve again only once they are rebuilt


def try_example(store: DatabaseStore, rollup: Rollup) -> Trial:
    snapshots = SnapshotReader(store)
    reader, example = RollupReader(snapshots), rollup.example
    try:
        # The first answer also opens the cursor. Another pipeline is not taken from memory.
        run_sync(reader.aggregate(rollup.collection, [{"$match": {}}, *example]))
        started = time.perf_counter()
        stored = run_sync(reader.aggregate(rollup.collection, example))
        stored_seconds = time.perf_counter() - started
        if stored.rollup is None:
            warning = f"The example is answered live. {stored.detail}"
            is_behind = stored.fallback_reason != FallbackReason.UNCOUNTED
            return Trial(stored_seconds, warning=warning, is_behind=is_behind)
        started = time.perf_counter()
        live = run_sync(run_live(store, rollup.collection, example, parse_time(stored.as_of)))
        live_seconds = time.perf_counter() - started
    except InvalidPipeline as error:
        return Trial(warning=f"The example fails on some documents, as it does live. {error}")
    finally:
        run_sync(snapshots.close())
    if Counter(map(_roughly, stored)) == Counter(map(_roughly, live)):
        return Trial(live_seconds, stored_seconds, True)
    warning = (
        "The stored and live answers to the example differ. That is right where the pipeline "
        "leaves MongoDB a choice, such as ties under $limit, $first or $top. Otherwise run "
        f"`truetally rollup audit {rollup.name}`."
    )
    return Trial(live_seconds, stored_seconds, False, warning)


def _roughly(value: Any) -> Hashable:
    """Sets have no order, and sums may differ in their last digits."""
    if isinstance(value, Mapping):
        return tuple((name, _roughly(item)) for name, item in value.items())
    if isinstance(value, list):
        return frozenset(Counter(map(_roughly, value)).items())
    if isinstance(value, Decimal128):
        value = float(value.to_decimal())
    if isinstance(value, float) and not value.is_integer():
        return f"{value:.10g}"
    return key_of(value)
