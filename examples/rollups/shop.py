"""A shop that knows nothing of Truetally. It places orders, refunds some and erases a few."""

import os
import random
import sys
from datetime import datetime, timedelta

from pymongo import MongoClient

orders = MongoClient(os.environ["TRUETALLY_URI"]).get_default_database().example_orders
orders.create_index("placed")

placed = orders.insert_many(
    {
        "placed": datetime(2026, 1, 1) + timedelta(seconds=random.randrange(180 * 86_400)),
        "state": "paid",
        "channel": random.choice(["web", "app", "till"]),
        "cents": random.randrange(100, 20_000),
    }
    for _ in range(int(sys.argv[1]))
)
some = [order["_id"] for order in orders.aggregate([{"$sample": {"size": 60}}])]
orders.update_many({"_id": {"$in": some[:50]}}, {"$set": {"state": "refunded"}})
orders.delete_many({"_id": {"$in": some[50:]}})
print(f"The shop placed {len(placed.inserted_ids):,} orders, refunded 50 and erased 10.")
