"""Orders per shop, by status and day, with revenue in cents."""

from bson import ObjectId

from truetally.core import Catalogue, Count, Family, Tenant, View


def classify(order):
    status, day = order["state"], order["placed"].date().isoformat()
    yield Count((day,), row=("days",))
    for row in ((), (day,)):
        yield Count((status, "orders"), row=row)
        yield Count((status, "revenue_cents"), order["total"]["cents"], row)


def by_status(context, *day):
    """Orders and revenue for each status."""
    values = {}
    for (status, measure), amount in context.row(*day).items():
        values.setdefault(str(status), {"orders": 0, "revenue_cents": 0})[measure] = amount
    return values


SALES = Family(
    "sales",
    footprint=["state", "placed", "total.cents"],
    days=["placed"],
    amounts=["total.cents"],
    classify=classify,
    views={
        "shop": by_status,
        "day:DAY": View(by_status, scopes=lambda context: context.row("days")),
    },
)

ORDERS = Catalogue(
    "orders", collection="orders", tenant=Tenant("shop.ref", ObjectId), families=[SALES]
)
