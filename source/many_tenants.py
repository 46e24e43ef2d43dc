"""Counts many small tenants in one pass, which costs little more than counting one of them."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

import bson
from pymongo.collection import Collection

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Classifier
from truetally.core.deltas import Deltas
from truetally.core.footprint import CLASSIFIER_CODEC
from truetally.core.keys import encode_partition
from truetally.core.times import ClusterTime
from truetally.mongo.driver import Driver, maybe_await
from truetally.mongo.queries import SIMPLE, Document, listed, snapshot_at
from truetally.source.failures import blaming_stages
from truetally.source.footprints import fields_of, image_expression, image_parts, tenants_filter
from truetally.source.stages import source_stages


async def count_documents(
    collection: Collection[Document], catalogue: Catalogue, tenants: Sequence[str]
) -> dict[str | None, int]:
    """Of those that have any, from the index alone."""
    sizes = {"$group": {"_id": catalogue.tenant.expression, "count": {"$sum": 1}}}
    found = await listed(
        collection.aggregate(
            [{"$match": tenants_filter(catalogue, tenants)}, sizes], collation=SIMPLE
        )
    )
    return {catalogue.tenant.of(it["_id"]): it["count"] for it in found}


async def recount_many(
    collection: Collection[Document],
    catalogue: Catalogue,
    tenants: Sequence[str],
    scans: list[frozenset[str]],
    at: ClusterTime,
) -> list[Deltas]:
    """One for each scan. A footprint arrives once, with its number in each tenant."""

    async def grouped(families: frozenset[str]) -> list[Any]:
        fields = fields_of(catalogue, families)
        image = image_expression(catalogue, sorted(fields))
        shared = {part: f"$_id.{part}" for part in ("p", "f")}
        owner = {"t": "$_id.t", "n": "$count"}
        pipeline = [
            {"$match": tenants_filter(catalogue, tenants)},
            *source_stages(catalogue, fields).stages,
            {"$group": {"_id": image, "count": {"$sum": 1}}},
            # An array that holds an id is matched too. It names no tenant, and may be large.
            {"$match": {"_id.t": {"$not": {"$type": "array"}}}},
            {"$group": {"_id": {"image": shared}, "owners": {"$push": owner}}},
        ]
        options = {"allowDiskUse": True, **snapshot_at(at)}
        return await listed(
            await maybe_await(collection.aggregate_raw_batches(pipeline, **options))
        )

    counted, driver = list[Deltas](), Driver.of(collection)
    with blaming_stages(catalogue):
        async with aclosing(driver.ahead(map(grouped, scans))) as results:
            async for batches in results:
                counted.append(_classified(catalogue, scans[len(counted)], batches))
    return counted


def _classified(catalogue: Catalogue, families: frozenset[str], batches: list[bytes]) -> Deltas:
    classifier = Classifier(catalogue, families)
    deltas, name_of = Deltas(classifier), catalogue.tenant.of
    for batch in batches:
        for group in bson.decode_all(batch, CLASSIFIER_CODEC):
            _, partition, fields = image_parts(catalogue, group["_id"]["image"])
            part = encode_partition(partition) if catalogue.partition else None
            outcomes = classifier.classify(fields)
            for owner in group["owners"]:
                if (name := name_of(owner["t"])) is not None:
                    deltas.add(name, part, outcomes, owner["n"])
    return deltas
