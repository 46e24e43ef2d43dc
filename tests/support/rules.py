"""A classifier whose behaviour no digest can see, since it reads a file."""

from pathlib import Path

from truetally.core import Catalogue, Count, Family, Tenant


def catalogue(limit_file):
    path = str(limit_file)

    def classify(order):
        yield Count((order["cents"] > int(Path(path).read_text()),))

    def view(context):
        return {str(is_large): count for (is_large,), count in context.row().items()}

    large = Family("large", footprint=["cents"], classify=classify, views={"shop": view})
    return Catalogue("orders", collection="orders", tenant=Tenant("shop"), families=[large])
