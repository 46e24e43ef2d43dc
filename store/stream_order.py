"""Where a sharded cluster's change stream and its snapshots disagree, and by how much.

A transaction across shards is visible to snapshots from its commit timestamp, but its events on
each shard carry the later time at which that shard committed.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from truetally.core.classifier import Image
from truetally.core.deltas import Change
from truetally.core.times import ClusterTime
from truetally.mongo.queries import Document, read_at
from truetally.store.cursor import exact_id, transaction_of
from truetally.store.pipelines import image_expression, parse_image, tenant_filter
from truetally.store.store import Store

_IDS_PER_READ = 5_000


def is_whole(position: Document | None) -> bool:
    """Whether the stored position is known to lie inside no transaction's events."""
    return position is not None and position.get("whole_at", 0) == position.get("time")


def per_document(tenant: str, changes: Iterable[Change]) -> list[Change]:
    """The tenant's side of the changes, with one change per document and transaction.

    A document that changes shards is deleted on one and inserted on the other, in either order.
    """
    groups: dict[Hashable, list[Change]] = {}
    for index, change in enumerate(changes):
        if _own(tenant, change.before) or _own(tenant, change.after):
            key = transaction_of(change) or index, exact_id(change.document_id)
            groups.setdefault(key, []).append(change)
    merged = []
    for group in groups.values():
        net = Counter(_own(tenant, change.after) for change in group)
        net.subtract(_own(tenant, change.before) for change in group)
        before = next((image for image, count in net.items() if image and count < 0), None)
        after = next((image for image, count in net.items() if image and count > 0), None)
        if before or after:
            merged.append(Change(group[0].time, before, after, group[0].document_id))
    return merged


async def corrections(
    store: Store, tenant: str, at: ClusterTime, late: list[Change]
) -> list[Change]:
    """What turns the tenant as the stream has it at `at` into the snapshot at `at`.

    `late` is every change from `at` to its horizon. If `at` may lie inside a transaction, they
    must hold no transaction's delete: it could be the second half of a move between shards.
    """
    suspects = {exact_id(it.document_id) for it in late if transaction_of(it)}
    first: dict[bytes, Change] = {}
    for change in per_document(tenant, late):
        if (key := exact_id(change.document_id)) in suspects:
            first.setdefault(key, change)
    seen = await _images_at(store, tenant, at, [it.document_id for it in first.values()])
    return [
        Change(at, change.before, seen.get(key), change.document_id)
        for key, change in first.items()
        if change.before != seen.get(key)
    ]


async def _images_at(
    store: Store, tenant: str, at: ClusterTime, ids: list[object]
) -> dict[bytes, Image | None]:
    catalogue, images = store.catalogue, {}
    for start in range(0, len(ids), _IDS_PER_READ):
        chosen = {"_id": {"$in": ids[start : start + _IDS_PER_READ]}}
        pipeline: list[Document] = [
            {"$match": {"$and": [tenant_filter(catalogue, tenant), chosen]}},
            {"$project": {"image": image_expression(catalogue, "$", catalogue.tree)}},
        ]
        for found in await read_at(store.source, pipeline, at):
            images[exact_id(found["_id"])] = _own(tenant, parse_image(catalogue, found["image"]))
    return images


def _own(tenant: str, image: Image | None) -> Image | None:
    return image if image and image.tenant == tenant else None
