"""Orders of two shops, their rollups, and a sidecar that has no catalogue."""

from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from uuid import uuid4

from bson import Decimal128

from tests.support import servers
from tests.support.sidecar import SidecarProcess
from truetally.projector import Admin, Projector

TODAY = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0, tzinfo=None)
DAY = {"$dateTrunc": {"date": "$placed", "unit": "day"}}
MEASURES = {"revenue": {"$sum": "$total"}, "orders": {"$sum": 1}, "average": {"$avg": "$total"}}


def order(shop="north", ago=0, channel="web", total=10, **fields):
    placed = TODAY - timedelta(days=ago)
    usual = {"shop": shop, "placed": placed, "channel": channel, "total": total, "state": "paid"}
    return {**usual, "product": 1, "fee": Decimal128("0.10"), **fields}


def sales(**conditions):
    month = {"$gte": TODAY - timedelta(days=29), "$lt": TODAY + timedelta(days=1)}
    return [
        {"$match": {"shop": "north", "state": "paid", "placed": month, **conditions}},
        {"$group": {"_id": DAY, **MEASURES}},
        {"$sort": {"_id": 1}},
    ]


@contextmanager
def running_shop(client, server_uri):
    """For 40 days, north sells 10 on the web and 5 in the app, and south 1,000 by phone."""
    database = client[f"test_{uuid4().hex[:16]}"]
    uri = servers.with_database(server_uri, database.name)
    try:
        for ago in range(40):
            database.orders.insert_many(
                [
                    order(ago=ago),
                    order(ago=ago, channel="app", total=5, product=2),
                    order(ago=ago, channel="internal", total=77, state="test"),
                    order("south", ago, "phone", 1000, product=3),
                ]
            )
        database.orders.create_index("placed")
        admin = Admin(database)
        with (
            Projector(database).running(),
            SidecarProcess({"TRUETALLY_URI": uri}, "--catalogue", "none") as sidecar,
        ):
            admin.create_rollup("sales", "orders", sales(), ["channel"], claims={"shop": "shop_id"})
            yield SimpleNamespace(database=database, uri=uri, admin=admin, sidecar=sidecar)
    finally:
        client.drop_database(database.name)
