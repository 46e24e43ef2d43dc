"""The answer to a query."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal, NamedTuple

import orjson

from truetally.core.errors import StatisticsResponseCapacityExceeded
from truetally.core.keys import digest, to_json
from truetally.core.lifecycle import FallbackReason
from truetally.core.selection import SelectionLike, as_selection
from truetally.core.times import format_time
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.store.config import Config
from truetally.store.control import FORMAT_VERSION

ReadSource = Literal["Materialized", "AuthoritativeFallback", "MaterializedCheckpoint"]


class Block(NamedTuple):
    metric: str
    scope: str
    lifecycle: str
    values: dict[str, Any]


class Answer(NamedTuple):
    """Blocks as JSON, which many bundles can share since nobody can change it."""

    blocks_json: bytes
    content_digest: str

    @classmethod
    def of(cls, blocks: list[dict[str, Any]], config: Config) -> Answer:
        encoded = to_json(blocks)
        if len(encoded) > config.max_response_bytes:
            raise StatisticsResponseCapacityExceeded(
                f"The answer is over {config.max_response_bytes} bytes. Ask for fewer selections."
            )
        content = [(block["metric"], block["scope"], block["values"]) for block in blocks]
        return cls(encoded, digest(to_json(content)))


@dataclass
class Bundle:
    """Blocks from one snapshot. `bundle["metric@scope"]` is one block's values."""

    read_source: ReadSource
    fallback_reason: str | None
    as_of: str
    source_revision: str
    projection_revision: str | None
    mode_epoch: int
    checkpoint_id: str | None
    catalogue_version: str
    configuration_digest: str
    content_digest: str
    observed_at: str
    format_version: int
    trigger: str
    blocks_json: bytes

    @cached_property
    def blocks(self) -> list[Block]:
        return [Block(**block) for block in parse_json(self.blocks_json)]

    def __getitem__(self, selection: SelectionLike) -> dict[str, Any]:
        wanted = as_selection(selection)
        for block in self.blocks:
            if block[:2] == wanted:
                return block.values
        raise KeyError(str(wanted))

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)

    def to_json(self, **more: object) -> bytes:
        return orjson.dumps({**self._header(), **more, "blocks": orjson.Fragment(self.blocks_json)})

    def to_dict(self) -> dict[str, Any]:
        return {**self._header(), "blocks": parse_json(self.blocks_json)}

    def _header(self) -> Mapping[str, Any]:
        return {name: getattr(self, name) for name in _HEADER}


_HEADER = [field.name for field in fields(Bundle) if field.name != "blocks_json"]
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


def parse_json(encoded: bytes) -> Any:
    # orjson would round a sum beyond 64 bits to a float.
    is_huge = b"0" * 19 in encoded.translate(_DIGITS_AS_ZEROS)
    return json.loads(encoded) if is_huge else orjson.loads(encoded)


def current_bundle(
    snapshot: TenantSnapshot, answer: Answer, version: str, reason: FallbackReason | None
) -> Bundle:
    controls, folded_at = snapshot.controls, snapshot.cached.folded_at
    return Bundle(
        read_source="AuthoritativeFallback" if reason else "Materialized",
        fallback_reason=reason.value if reason else None,
        as_of=format_time(snapshot.at),
        source_revision=format_time(snapshot.source_revision),
        projection_revision=format_time(folded_at) if folded_at else None,
        mode_epoch=controls.switches.mode_epoch,
        checkpoint_id=None,
        catalogue_version=version,
        configuration_digest=controls.configuration_digest,
        content_digest=answer.content_digest,
        observed_at=datetime.now(UTC).isoformat(),
        format_version=FORMAT_VERSION,
        trigger="query",
        blocks_json=answer.blocks_json,
    )
