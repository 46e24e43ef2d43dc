"""The aggregation expressions that cut a document down to its image."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from truetally.core.catalogue import Catalogue
from truetally.core.classifier import Image, make_image
from truetally.core.footprint import Tree
from truetally.mongo.queries import Document
from truetally.source.stages import already_pruned


def pruned(value: str, tree: Tree, leaves: Mapping[str, Any]) -> Any:
    """The server's twin of `core.footprint.prune`.

    A plain projection would silently drop a scalar that stands where an object should.
    `leaves` are expressions that stand in for fields outside arrays, each under its "$path".
    """
    if not tree:
        return leaves.get(value, value)
    each = {"$map": {"input": value, "in": _pruned_object("$$this", tree, leaves)}}
    return {"$cond": [{"$isArray": value}, each, _pruned_object(value, tree, leaves)]}


def _pruned_object(value: str, tree: Tree, leaves: Mapping[str, Any]) -> Document:
    fields = {name: pruned(f"{value}.{name}", below, leaves) for name, below in tree.items()}
    return {"$cond": [{"$eq": [{"$type": value}, "object"]}, fields, value]}


def fields_of(catalogue: Catalogue, families: Iterable[str]) -> frozenset[str]:
    return frozenset(root for name in families for root in catalogue.families[name].tree)


def footprint_expression(
    catalogue: Catalogue, fields: Iterable[str], leaves: Mapping[str, Any] = {}
) -> Document:
    """For a document that has been through the catalogue's stages."""
    whole = already_pruned(catalogue)
    return {
        it: pruned(f"${it}", {} if it in whole else catalogue.tree[it], leaves) for it in fields
    }


def image_expression(
    catalogue: Catalogue, fields: Iterable[str], leaves: Mapping[str, Any] = {}
) -> Document:
    image: Document = {"t": catalogue.tenant.expression}
    footprint = footprint_expression(catalogue, fields, leaves)
    # Sent twice, a large value would exceed the size of a document.
    if (partition := catalogue.partition) and footprint.get(partition) != f"${partition}":
        image["p"] = f"${partition}"
    return {**image, "f": footprint} if footprint else image


def image_parts(catalogue: Catalogue, image: Document) -> tuple[Any, Any, Document]:
    """The tenant's value, the partition's value and the footprint."""
    fields = image.get("f", {})
    return image.get("t"), image.get("p", fields.get(catalogue.partition)), fields


def parse_image(catalogue: Catalogue, image: Document | None) -> Image | None:
    return None if image is None else make_image(catalogue, *image_parts(catalogue, image))


def tenant_filter(catalogue: Catalogue, tenant: str) -> Document:
    return catalogue.tenant.selector(tenant)


def tenants_filter(catalogue: Catalogue, tenants: Sequence[str]) -> Document:
    if len(tenants) == 1:
        return tenant_filter(catalogue, tenants[0])
    return {catalogue.tenant.path: {"$in": list(map(catalogue.tenant.value, tenants))}}
