"""A shop that knows nothing of Truetally. Each run places 100 orders and prints the shop's id."""

import random
import sys
from datetime import datetime, timedelta

from bson import ObjectId
from pymongo import MongoClient

SHOP = ObjectId("65a000000000000000000001")

MongoClient(sys.argv[1]).get_default_database().orders.insert_many(
    {
        "shop": {"ref": SHOP, "name": "Corner shop"},
        "state": random.choice(["paid", "shipped", "refunded"]),
        "placed": datetime(2026, 3, 1) + timedelta(hours=random.randrange(72)),
        "total": {"cents": random.randrange(100, 20_000), "currency": "EUR"},
    }
    for _ in range(100)
)
print(SHOP)
