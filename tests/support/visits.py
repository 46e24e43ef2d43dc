"""A catalogue with no tenant, which the command line can load."""

from truetally.core import Catalogue, Count, Family


def by_page(visit):
    yield Count((visit["page"],))


def pages(context):
    return {page: count for (page,), count in context.row().items()}


VISITS = Catalogue(
    "visits",
    collection="visits",
    partition="batch",
    families=[Family("pages", footprint=["page"], classify=by_page, views={"site": pages})],
)
