"""Compares the numbers that a platform calculates itself with ours, before it switches over."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import orjson

from truetally.core.errors import InvalidSelection, StatisticsSelectionCapacityExceeded
from truetally.core.keys import json_scalar, to_json
from truetally.core.selection import Selection, as_selection
from truetally.core.times import ClusterTime, parse_time
from truetally.mongo.queries import Document
from truetally.reader.bundle import Bundle
from truetally.store import metrics
from truetally.store.config import Config
from truetally.store.mismatches import MAX_EVIDENCE, record_mismatch
from truetally.store.store import Store

log = logging.getLogger("truetally.reader")

LEGACY_COMPARISONS = metrics.counter(
    "legacy_comparisons", "Blocks compared with a platform's own numbers", "family", "result"
)

# By selection, some or all of the block's fields.
Numbers = Mapping[Selection, Mapping[str, Any]] | Mapping[str, Mapping[str, Any]]
Result = Literal["InParity", "Mismatch", "Inconclusive"]

_MAX_DEPTH = 12
_MAX_EVIDENCE_CHARACTERS = 1_000
_ABSENT = object()


class Difference(NamedTuple):
    """`field` is a path with dots. `ours` is None for a field that the block lacks."""

    metric: str
    scope: str
    field: str
    legacy: Any
    ours: Any


class LegacyComparison(NamedTuple):
    """It is Inconclusive if numbers differ, but the tenant changed while they were calculated."""

    result: Result
    compared: int
    differences: list[Difference]
    as_of: str
    read_source: str

    def to_dict(self) -> Document:
        return {**self._asdict(), "differences": [it._asdict() for it in self.differences]}


def checked(numbers: Numbers, config: Config) -> dict[Selection, Document]:
    """The numbers as they would arrive in JSON."""
    if not isinstance(numbers, Mapping) or not numbers:
        raise _malformed()
    selections = list(map(as_selection, numbers))
    if len(set(selections)) < len(selections):
        raise InvalidSelection("A selection is given twice. Give all its numbers together.")
    try:
        encoded = orjson.dumps(list(numbers.values()), json_scalar, orjson.OPT_NON_STR_KEYS)
    except orjson.JSONEncodeError as error:
        raise InvalidSelection(f"The numbers are not JSON ({error}). Correct them.") from None
    if len(encoded) > config.max_response_bytes:
        raise StatisticsSelectionCapacityExceeded(
            f"A comparison takes at most {config.max_response_bytes} bytes. Split it."
        )
    blocks = orjson.loads(encoded)
    if not all(type(values) is dict and values for values in blocks):
        raise _malformed()
    if _depth(blocks) > _MAX_DEPTH:
        raise InvalidSelection(
            f"The numbers nest more than {_MAX_DEPTH} levels deep. Flatten them."
        )
    return dict(zip(selections, blocks, strict=True))


def checked_time(since: str | None) -> ClusterTime | None:
    try:
        return None if since is None else parse_time(since)
    except AttributeError, ValueError:
        raise InvalidSelection("`since` must be the `as_of` of an earlier answer.") from None


async def compare(
    store: Store,
    tenant: str,
    numbers: Mapping[Selection, Document],
    bundle: Bundle,
    has_changed: bool,
) -> LegacyComparison:
    """Counts each block in the metric, and keeps the evidence of a mismatch."""
    if_different: Result = "Inconclusive" if has_changed else "Mismatch"
    compared, by_family = 0, defaultdict[str, list[Difference]](list)
    for block in bundle:
        pairs = list(_pairs(numbers[Selection(block.metric, block.scope)], block.values))
        differences = [
            Difference(block.metric, block.scope, field, legacy, None if ours is _ABSENT else ours)
            for field, legacy, ours in pairs
            if ours is _ABSENT or _comparable(legacy) != _comparable(ours)
        ]
        compared += len(pairs)
        LEGACY_COMPARISONS.labels(block.metric, if_different if differences else "InParity").inc()
        if differences:
            by_family[block.metric] += differences
    for family, differences in {} if has_changed else by_family.items():
        log.warning("legacy numbers differ", extra={"tenant": tenant, "family": family})
        at = parse_time(bundle.as_of)
        await record_mismatch(store, None, tenant, family, at, _evidence(differences))
    return LegacyComparison(
        if_different if by_family else "InParity",
        compared,
        [it for differences in by_family.values() for it in differences],
        bundle.as_of,
        bundle.read_source,
    )


def _pairs(legacy: Document, ours: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each field that the platform gave, with both values."""
    for name, value in legacy.items():
        own = ours.get(name, _ABSENT) if isinstance(ours, dict) else _ABSENT
        if isinstance(value, dict) and value:
            yield from _pairs(value, own, f"{prefix}{name}.")
        else:
            yield prefix + name, value, own


def _comparable(value: Any) -> str:
    """10 equals 10.0, true does not equal 1, and the order of a list does not matter."""
    if isinstance(value, list):
        return f"[{','.join(sorted(map(_comparable, value)))}]"
    if isinstance(value, dict):
        return (
            f"{{{','.join(sorted(f'{name!r}:{_comparable(it)}' for name, it in value.items()))}}}"
        )
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _evidence(differences: list[Difference]) -> Document:
    mismatches = [
        {name: _storable(value) for name, value in it._asdict().items() if name != "metric"}
        for it in differences[:MAX_EVIDENCE]
    ]
    return {"against": "legacy", "mismatch_count": len(differences), "mismatches": mismatches}


def _storable(value: Any) -> Any:
    """A number stays one. Anything that could be large, or that BSON lacks, becomes short text."""
    if isinstance(value, float | None) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    text = value if isinstance(value, str) else to_json(value).decode()
    return text[:_MAX_EVIDENCE_CHARACTERS]


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _malformed() -> InvalidSelection:
    return InvalidSelection(
        "Give some fields for each selection, as in {'project-screening@project': {'total': 10}}."
    )
