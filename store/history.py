"""How a checkpoint is stored: one manifest, and compressed pages named by their digest.

Pages hold rendered blocks, so no later change of code alters them. A scope's page depends only
on its name and on the number of pages, so checkpoints share the pages that did not change.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import bson

from truetally.core.catalogue import Catalogue, Target
from truetally.core.errors import CheckpointCapacityExceeded
from truetally.core.footprint import CODEC
from truetally.core.keys import digest, to_json
from truetally.core.selection import Selection, scope_of
from truetally.core.times import SECOND, parse_time
from truetally.mongo.queries import Document
from truetally.store.config import KIB, MIB
from truetally.store.control import FORMAT_VERSION, READABLE_FORMATS
from truetally.store.controls import Controls
from truetally.store.store import Store

Reason = Literal["compacted", "damaged", "incompatible"]

# The fields of a manifest that its bundles repeat.
HEADER = (
    "as_of",
    "source_revision",
    "projection_revision",
    "mode_epoch",
    "catalogue_version",
    "configuration_digest",
    "observed_at",
    "format_version",
    "trigger",
)
_SEALED = ("_id", "tenant", *HEADER, "bytes", "context", "pages")
_PAGE_BYTES = 32 * KIB
_MAX_STORED_PAGE_BYTES = 15 * MIB


class Packed(NamedTuple):
    """`content` is the manifest's part that names the `pages`."""

    content: Document
    pages: dict[str, bytes]


def canonical(target: Target) -> Selection:
    """The one spelling under which a selection is stored."""
    return Selection(target.selection.metric, scope_of(target.metric.kind, target.arguments))


def labels_of(catalogue: Catalogue, controls: Controls) -> dict[str, str]:
    return dict(catalogue.settings.labels(controls.settings)) if catalogue.settings else {}


def pack(store: Store, controls: Controls, blocks: list[Document]) -> Packed:
    entries: defaultdict[str, dict[str, bytes]] = defaultdict(dict)
    for block in blocks:
        entry = to_json([block["scope"], block["lifecycle"], block["values"]])
        entries[block["metric"]][block["scope"]] = entry
    bodies = {metric: _paginate(scopes) for metric, scopes in entries.items()}
    context = {
        "selections": to_json([(block["metric"], block["scope"]) for block in blocks]),
        "overview": to_json([tuple(canonical(target)) for target in controls.overview]),
        "labels": to_json(labels_of(store.catalogue, controls)),
        "flags": to_json(sorted(controls.flags)),
        "settings": bson.encode(controls.settings_document or {}, codec_options=CODEC),
    }
    size = sum(len(body) for group in (context.values(), *bodies.values()) for body in group)
    if size > store.config.max_checkpoint_bytes:
        raise too_large(f"takes {size} bytes, over {store.config.max_checkpoint_bytes}")
    stored: dict[str, bytes] = {}

    def keep(body: bytes) -> str:
        data = zlib.compress(body)
        if len(data) > _MAX_STORED_PAGE_BYTES:
            raise too_large("has a block that no MongoDB document can hold")
        stored[name := page_id(controls.tenant, data)] = data
        return name

    content = {
        "bytes": size,
        "context": {role: keep(body) for role, body in context.items()},
        "pages": {metric: list(map(keep, group)) for metric, group in bodies.items()},
    }
    return Packed(content, stored)


def too_large(detail: str) -> CheckpointCapacityExceeded:
    return CheckpointCapacityExceeded(
        f"The checkpoint {detail}, so none was taken. Raise TRUETALLY_MAX_CHECKPOINT_BYTES, or "
        "list fewer scopes in the catalogue."
    )


def _paginate(entries: dict[str, bytes]) -> list[bytes]:
    # A power of two, so that growth seldom moves scopes to other pages.
    count = 1 << (sum(map(len, entries.values())) // _PAGE_BYTES).bit_length()
    groups: list[list[bytes]] = [[] for _ in range(count)]
    for scope in sorted(entries):
        groups[_page_number(scope, count)].append(entries[scope])
    return [b"[" + b",".join(group) + b"]" for group in groups]


def _page_number(scope: str, count: int) -> int:
    return zlib.crc32(scope.encode()) % count


def page_of(manifest: Document, selection: Selection) -> str | None:
    """The page that holds the selection's block, if the checkpoint has one."""
    names: list[str] | None = manifest["pages"].get(selection.metric)
    return names[_page_number(selection.scope, len(names))] if names else None


def page_id(tenant: str, data: bytes) -> str:
    """Tenants share no page, so purging one cannot harm another."""
    return digest(to_json(tenant) + data)


def pages_in(manifest: Document) -> Iterable[str]:
    yield from manifest["context"].values()
    for names in manifest["pages"].values():
        yield from names


def seal(manifest: Document) -> str:
    return digest(to_json([manifest.get(field) for field in _SEALED]))


def fault(manifest: Document) -> Reason | None:
    """Why the manifest cannot be read. Its pages are checked as they are loaded."""
    if manifest.get("compacted"):
        return "compacted"
    if manifest.get("format_version", FORMAT_VERSION) not in READABLE_FORMATS:
        return "incompatible"
    return None if manifest.get("digest") == seal(manifest) else "damaged"


def observed_at(manifest: Document) -> datetime:
    """Even a damaged manifest has a place in time."""
    with suppress(KeyError, TypeError, ValueError):
        return datetime.fromisoformat(manifest["observed_at"]).astimezone(UTC)
    with suppress(KeyError, AttributeError, ValueError):
        return datetime.fromtimestamp(parse_time(manifest["as_of"]) // SECOND, UTC)
    return datetime.fromtimestamp(0, UTC)
