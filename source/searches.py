"""Looks through a tenant's documents for some examples. Nothing here needs a snapshot."""

from collections.abc import Iterable, Sequence
from contextlib import aclosing
from typing import Any

from pymongo.collection import Collection

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier, Image
from truetally.core.deltas import MAX_UNCLASSIFIED_IDS
from truetally.core.samples import SAMPLES_AT_ONCE
from truetally.mongo.driver import batches, maybe_await
from truetally.mongo.ids import key_of
from truetally.mongo.queries import SIMPLE, Document, listed
from truetally.source.failures import blaming_stages
from truetally.source.footprints import (
    fields_of,
    image_expression,
    parse_image,
    tenant_filter,
    tenants_filter,
)
from truetally.source.recount import plan_scans
from truetally.source.stages import source_stages

_DOCUMENTS_FOR_SAMPLES = 2_000
_MAX_SAMPLE_BYTES = 256 << 10


async def sample_images(
    collection: Collection[Document], catalogue: Catalogue, tenants: Sequence[str]
) -> list[Image]:
    """Distinct ones, from among the tenants' first documents."""
    pipeline: list[Document] = [
        {"$match": tenants_filter(catalogue, tenants)},
        {"$limit": _DOCUMENTS_FOR_SAMPLES},
        *source_stages(catalogue).stages,
        {"$replaceWith": image_expression(catalogue, catalogue.tree)},
        {"$match": {"$expr": {"$lte": [{"$bsonSize": "$$ROOT"}, _MAX_SAMPLE_BYTES]}}},
        {"$group": {"_id": "$$ROOT"}},
        {"$limit": SAMPLES_AT_ONCE},
    ]
    with blaming_stages(catalogue):
        groups = await listed(collection.aggregate(pipeline, collation=SIMPLE, allowDiskUse=True))
    return list(filter(None, (parse_image(catalogue, it["_id"]) for it in groups)))


async def unclassified_ids(
    collection: Collection[Document], catalogue: Catalogue, tenant: str, families: Iterable[str]
) -> list[Any]:
    """Of the documents that one of these families cannot classify, up to a limit."""
    found: dict[object, Any] = {}
    for scan in plan_scans(catalogue, [frozenset([name]) for name in families]):
        fields, classifier = fields_of(catalogue, scan), Classifier(catalogue, scan)
        ids = {"$firstN": {"input": "$_id", "n": MAX_UNCLASSIFIED_IDS}}
        pipeline = [
            {"$match": tenant_filter(catalogue, tenant)},
            *source_stages(catalogue, fields).stages,
            {"$group": {"_id": image_expression(catalogue, sorted(fields)), "ids": ids}},
        ]
        cursor = await maybe_await(
            collection.aggregate(pipeline, collation=SIMPLE, allowDiskUse=True)
        )
        async with aclosing(batches(cursor, 100)) as groups:
            async for batch in groups:
                for group in batch:
                    image = parse_image(catalogue, group["_id"])
                    if image and classifier.fails_on(image.footprint):
                        found.update((key_of(it), it) for it in group["ids"])
                if len(found) >= MAX_UNCLASSIFIED_IDS:
                    return list(found.values())[:MAX_UNCLASSIFIED_IDS]
    return list(found.values())
