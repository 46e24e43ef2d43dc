"""Reads checkpoints, under today's permissions. History never falls back to live."""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, date, datetime, timedelta
from itertools import pairwise
from typing import Any, NamedTuple

import orjson

from truetally.core.catalogue import Target
from truetally.core.errors import (
    HistoryCheckpointUnavailable,
    InvalidSelection,
    StatisticsHistoryPageCapacityExceeded,
    StatisticsResponseCapacityExceeded,
    StatisticsUnavailable,
)
from truetally.core.selection import Selection
from truetally.core.times import format_time, parse_time
from truetally.mongo.queries import Document
from truetally.reader.bundle import Answer, Bundle, parse_json
from truetally.reader.permissions import Permissions
from truetally.reader.tenant_snapshot import TenantSnapshot
from truetally.store import history
from truetally.store.checkpoint_pages import read_pages
from truetally.store.checkpoints import find_manifest, manifests_before
from truetally.store.config import Config
from truetally.store.store import Store

_DAY = timedelta(days=1)
_REMEDIES = {
    "compacted": "Retention removed it. Read a neighbouring one.",
    "damaged": "It does not match its digest. Read another, or restore it from a backup.",
    "incompatible": "Another release wrote it. Upgrade Truetally.",
}


@dataclass(frozen=True)
class Unreadable:
    """Stands in a list for a checkpoint that is compacted, damaged or incompatible."""

    checkpoint_id: str
    observed_at: str
    reason: str

    @classmethod
    def of(cls, error: HistoryCheckpointUnavailable) -> Unreadable:
        return cls(error.checkpoint_id, error.observed_at, error.reason)

    def to_dict(self) -> Document:
        return {**asdict(self), "error": "HistoryCheckpointUnavailable"}

    def to_json(self) -> bytes:
        return orjson.dumps(self.to_dict())


def _unavailable(manifest: Document, reason: history.Reason) -> HistoryCheckpointUnavailable:
    key, observed_at = str(manifest["_id"]), history.observed_at(manifest).isoformat()
    message = f"The checkpoint {key} of {observed_at} is {reason}. {_REMEDIES[reason]}"
    return HistoryCheckpointUnavailable(message, key, observed_at, reason)


class Gap(NamedTuple):
    """UTC days without a checkpoint, both ends included."""

    first: date
    last: date

    def to_dict(self) -> dict[str, str]:
        return {"from": self.first.isoformat(), "to": self.last.isoformat()}


@dataclass(frozen=True)
class HistoryPage:
    """Newest first. A bundle lacks the blocks of scopes that did not exist at its time."""

    items: list[Bundle | Unreadable]
    gaps: list[Gap]
    next_cursor: str | None

    def to_json(self) -> bytes:
        return orjson.dumps(self._with([orjson.Fragment(item.to_json()) for item in self.items]))

    def to_dict(self) -> Document:
        return self._with([item.to_dict() for item in self.items])

    def _with(self, items: list[Any]) -> Document:
        gaps = [gap.to_dict() for gap in self.gaps]
        return {"items": items, "gaps": gaps, "next_cursor": self.next_cursor}


class Place(NamedTuple):
    """Where a page starts. It names no checkpoint, so compaction cannot spoil it."""

    before: str
    day: date

    @classmethod
    def of(cls, cursor: str | None) -> Place:
        if cursor is None:
            # Today may yet get its checkpoint, so it is no gap.
            return cls("~", datetime.now(UTC).date())
        try:
            before, day = urlsafe_b64decode(cursor).decode().split(" ")
            return cls(format_time(parse_time(before)), date.fromisoformat(day))
        except TypeError, ValueError:
            raise InvalidSelection(
                "The cursor is not one of ours. Pass the `next_cursor` of the previous page."
            ) from None

    @property
    def cursor(self) -> str:
        return urlsafe_b64encode(f"{self.before} {self.day}".encode()).decode()

    def gaps(self, manifests: Iterable[Document]) -> list[Gap]:
        days = sorted({self.day, *(history.observed_at(it).date() for it in manifests)})
        spans = [(older, newer) for older, newer in pairwise(days) if newer - older > _DAY]
        return [Gap(older + _DAY, newer - _DAY) for older, newer in reversed(spans)]


def check_limit(config: Config, limit: int, selections: int) -> None:
    if type(limit) is not int or limit < 1:
        raise InvalidSelection(f"The limit must be from 1 to {config.max_history_limit}.")
    if limit > config.max_history_limit or limit * selections > config.max_history_blocks:
        raise StatisticsHistoryPageCapacityExceeded(
            f"A page holds at most {config.max_history_limit} checkpoints and "
            f"{config.max_history_blocks} blocks. Lower the limit and follow `next_cursor`."
        )


class Archive:
    """One tenant's checkpoints in the snapshot that gave the permissions.

    Compaction cannot take a page from under a reader, since the snapshot still holds it.
    """

    def __init__(
        self,
        store: Store,
        snapshot: TenantSnapshot,
        permissions: Permissions,
        targets: Sequence[Target],
        *,
        default: str = "overview",
        config: Config | None = None,
    ) -> None:
        """With no targets, each checkpoint gives its own `default` list of selections."""
        permissions.require(targets)
        self._store = store
        self._config = config or store.config
        self._tenant = snapshot.controls.tenant
        self._at = snapshot.at
        self._permissions = permissions
        self._asked = [(target.selection, history.canonical(target)) for target in targets]
        self._default = default
        # Neighbouring checkpoints share most pages, so the last load of each kind is kept.
        self._loaded: dict[str, dict[str, Any]] = {}

    async def page(self, limit: int, place: Place) -> HistoryPage:
        found = await self.manifests(place, limit + 1)
        shown = found[:limit]
        items: list[Bundle | Unreadable] = []
        size = 0
        for manifest in shown:
            try:
                bundle = await self.bundle(manifest)
            except HistoryCheckpointUnavailable as error:
                items.append(Unreadable.of(error))
                continue
            items.append(bundle)
            size += len(bundle.blocks_json)
            if size > self._config.max_response_bytes:
                raise StatisticsResponseCapacityExceeded(
                    f"The page is over {self._config.max_response_bytes} bytes. Lower the limit."
                )
        cursor = None
        if len(found) > limit:
            cursor = Place(shown[-1]["as_of"], history.observed_at(shown[-1]).date()).cursor
        return HistoryPage(items, place.gaps(shown), cursor)

    async def manifests(self, place: Place, limit: int | None = None) -> list[Document]:
        return await manifests_before(self._store, self._tenant, place.before, limit, self._at)

    async def manifest(self, checkpoint_id: str) -> Document:
        if isinstance(checkpoint_id, str) and checkpoint_id.isalnum():
            key = checkpoint_id[:100]
            if manifest := await find_manifest(self._store, self._tenant, key, self._at):
                return manifest
        raise StatisticsUnavailable()

    async def bundle(self, manifest: Document, *, whole: bool = False) -> Bundle:
        """With `whole`, a selection that the checkpoint lacks is an error."""
        if reason := history.fault(manifest):
            raise _unavailable(manifest, reason)
        wanted = self._asked or await self._defaults(manifest)
        homes = [history.page_of(manifest, stored) for _, stored in wanted]
        pages = await self._load(manifest, "blocks", set(filter(None, homes)))
        scopes = {name: {scope: rest for scope, *rest in page} for name, page in pages.items()}
        blocks = []
        for ((metric, scope), stored), home in zip(wanted, homes, strict=True):
            if home and (entry := scopes[home].get(stored.scope)):
                lifecycle, values = entry
                blocks.append(
                    {"metric": metric, "scope": scope, "lifecycle": lifecycle, "values": values}
                )
            elif whole:
                raise StatisticsUnavailable()
        answer = Answer.of(blocks, self._config)
        return Bundle(
            read_source="MaterializedCheckpoint",
            fallback_reason=None,
            checkpoint_id=manifest["_id"],
            content_digest=answer.content_digest,
            blocks_json=answer.blocks_json,
            **{field: manifest[field] for field in history.HEADER},
        )

    async def context(self, manifest: Document, role: str) -> Any:
        name = manifest["context"][role]
        return (await self._load(manifest, role, {name}))[name]

    async def _defaults(self, manifest: Document) -> list[tuple[Selection, Selection]]:
        listed = (Selection(*it) for it in await self.context(manifest, self._default))
        return [(it, it) for it in listed if self._may_read(it)]

    def _may_read(self, selection: Selection) -> bool:
        try:
            return self._permissions.may_read(self._store.catalogue.resolve(selection))
        except InvalidSelection:
            # The catalogue has dropped the metric, and with it the rule for reading it.
            return False

    async def _load(self, manifest: Document, kind: str, names: set[str]) -> dict[str, Any]:
        earlier = self._loaded.get(kind, {})
        loaded = {name: earlier[name] for name in names & earlier.keys()}
        if lacking := list(names - loaded.keys()):
            pages = await read_pages(self._store, self._tenant, lacking, self._at)
            loaded.update({name: parse_json(zlib.decompress(it)) for name, it in pages.items()})
        self._loaded[kind] = loaded
        if len(loaded) < len(names):
            raise _unavailable(manifest, "damaged")
        return loaded
