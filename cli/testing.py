"""For catalogue authors: checks a catalogue's stored, live and moved counts against each other."""

import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from uuid import uuid4

import bson
from pymongo import MongoClient
from pymongo.collection import Collection
from pymongo.database import Database

from truetally.cli import local
from truetally.cli.purity import check_purity
from truetally.core.catalogue import Catalogue
from truetally.core.footprint import CODEC
from truetally.core.selection import Selection, SelectionLike, as_selection
from truetally.hook import Hook
from truetally.mongo.queries import Document
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.source.stages import settings_stages, source_stages
from truetally.store.config import Config

_UNLIMITED = 1 << 30


def check_catalogue(
    catalogue: Catalogue,
    documents: Iterable[Mapping[str, Any]],
    *,
    settings: Iterable[Mapping[str, Any]] = (),
    selections: Iterable[SelectionLike] = (),
    uri: str | None = None,
    seed: int = 0,
) -> None:
    """Raises AssertionError at the first disagreement.

    `documents` are samples of the source, and `settings` their tenants' settings documents.
    Every scope that the catalogue can list is compared, and also `selections`. It all happens in
    a scratch database on the server at `uri`, or on the local MongoDB.
    """
    with _scratch_database(uri) as database, ExitStack() as exits:
        samples = [_as_stored(database, {**it, "_id": n}) for n, it in enumerate(documents)]
        if len(samples) < 2:
            raise AssertionError("Give at least two sample documents.")
        stored_settings = [_as_stored(database, it) for it in settings]
        chosen = list(map(as_selection, selections))
        shaped = _through(database, source_stages(catalogue).stages, samples)
        shaped_settings = _through(database, settings_stages(catalogue), stored_settings)
        tenants, timed = check_purity(catalogue, shaped, shaped_settings, chosen)
        trial = _Trial(database, catalogue, exits, tenants, chosen, timed)
        trial.run(samples, stored_settings, random.Random(seed))


@contextmanager
def _scratch_database(uri: str | None) -> Iterator[Database[Document]]:
    client: MongoClient[Document] = MongoClient(uri or local.start(), uuidRepresentation="standard")
    name = f"truetally_check_{uuid4().hex[:16]}"
    with client:
        try:
            yield client[name]
        finally:
            client.drop_database(name)


def _as_stored(database: Database[Document], document: Mapping[str, Any]) -> Document:
    return bson.decode(bson.encode(document, codec_options=database.codec_options), CODEC)


def _through(
    database: Database[Document], stages: list[Document], documents: list[Document]
) -> list[Document]:
    if not (stages and documents):
        return documents
    pipeline = [{"$documents": {"$literal": documents}}, *stages]
    return database.with_options(codec_options=CODEC).aggregate(pipeline).to_list()


class _PlainWriter:
    """Stands in for the hook, where the catalogue only reads."""

    def __init__(self, collection: Collection[Document]) -> None:
        self._collection = collection

    def insert(self, document: Document) -> None:
        self._collection.insert_one(document)

    def replace(self, document_id: object, document: Document) -> None:
        self._collection.replace_one({"_id": document_id}, document)

    def delete(self, document_id: object) -> None:
        self._collection.delete_one({"_id": document_id})


class _Trial:
    def __init__(
        self,
        database: Database[Document],
        catalogue: Catalogue,
        exits: ExitStack,
        tenants: list[str],
        selections: list[Selection],
        timed: set[str],
    ) -> None:
        limits = ("selections", "selection_bytes", "pending_entries", "entry_moves", "entry_rows")
        unlimited: Document = {f"max_{name}": _UNLIMITED for name in limits}
        config = Config(**unlimited, writers="any", catch_up_seconds=60)
        self._admin = Admin(database, catalogue, config)
        self._tenants = tenants
        self._selections = selections
        self._timed = timed
        self._readers = {"stream": exits.enter_context(Reader(database, catalogue, config))}
        self._hook: Hook | _PlainWriter = _PlainWriter(self._admin.store.source)
        if not catalogue.read_only:
            self._hook = Hook(database, catalogue, config)
            declared = config.model_copy(update={"writers": "declared"})
            self._readers["ledger"] = Reader(database, catalogue, declared)

    def run(self, samples: list[Document], settings: list[Document], rng: random.Random) -> None:
        store, hook, half = self._admin.store, self._hook, len(samples) // 2
        self._admin.init()
        if store.settings is not None and settings:
            store.settings.insert_many(settings)
        store.source.insert_many(samples[:half])
        for tenant in self._tenants:
            self._admin.enable(tenant)
        self._compare("the backfill")
        for sample in samples[half:]:
            hook.insert(sample)
        self._compare("inserts")
        for sample in rng.sample(samples, half):
            hook.replace(sample["_id"], {**rng.choice(samples), "_id": sample["_id"]})
        self._compare("replacements")
        for sample in rng.sample(samples, half):
            hook.delete(sample["_id"])
        self._compare("deletions")
        for tenant in self._tenants:
            for family, report in self._admin.audit(tenant)["families"].items():
                if report["result"] != "InParity":
                    raise AssertionError(f"The folded rows of {family} for {tenant}: {report}")
        self._compare("the fold")

    def _compare(self, step: str) -> None:
        for tenant in self._tenants:
            first = self._readers["stream"]
            selections = [*self._selections, *first.describe(tenant, caller=SYSTEM)["selections"]]
            live = first.query(tenant, selections, caller=SYSTEM, live=True)
            for source, reader in self._readers.items():
                where = f"After {step}, for {tenant}, rows plus the {source}"
                stored = reader.query(tenant, selections, caller=SYSTEM)
                if stored.fallback_reason:
                    raise AssertionError(f"{where} were not served: {stored.fallback_reason}")
                for ours, theirs in zip(stored.blocks, live.blocks, strict=True):
                    # Two answers are from two times, so the audit alone checks a timed family.
                    if ours.values != theirs.values and ours.metric not in self._timed:
                        raise AssertionError(f"{where} give {ours}, and live gives {theirs.values}")
