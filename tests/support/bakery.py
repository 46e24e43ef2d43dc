"""A small catalogue in two editions, and a database that checks its answers by counting."""

import random
from collections import Counter
from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest
from pymongo import MongoClient

from tests.support.servers import with_database
from tests.support.world import eventually, read_at
from truetally.core import Catalogue, Count, Family, Tenant
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader
from truetally.store.config import Config

SIZES = "sizes@shop"
_QUICK_MONITOR = {"heartbeatFrequencyMS": 500}
STATES = ["new", "paid", "sent"]


def _edition(large_cents):
    def classify(order):
        yield Count((order["state"], "large" if order["cents"] >= large_cents else "small"))

    def by_size(context):
        return {" ".join(key): count for key, count in context.row().items()}

    sizes = Family(
        "sizes", footprint=["state", "cents"], classify=classify, views={"shop": by_size}
    )
    return Catalogue("shop", collection="orders", tenant=Tenant("shop"), families=[sizes])


# A redeploy changes what counts as a large order.
FIRST, SECOND = _edition(50), _edition(80)
EDITIONS = {"FIRST": FIRST, "SECOND": SECOND}
_LARGE_CENTS = {"FIRST": 50, "SECOND": 80}


def catalogue_options(edition):
    """For a `truetally run` that keeps the review catalogue too."""
    return ["--catalogue", "truetally.review:CATALOGUE", "--catalogue", f"{__name__}:{edition}"]


def order(rng, shop="a"):
    return {"shop": shop, "state": rng.choice(STATES), "cents": rng.randrange(100)}


def expected(orders, edition):
    large = _LARGE_CENTS[edition]
    return Counter(f"{it['state']} {'small' if it['cents'] < large else 'large'}" for it in orders)


class Bakery:
    def __init__(self, database, uri, **settings):
        self.database, self.uri, self.orders = database, uri, database.orders
        self.settings = {"lease_seconds": 4, "catch_up_seconds": 20, **settings}
        self.config = Config(**self.settings)
        self.rng = random.Random(0)
        self.exits = ExitStack()
        self.deploy("FIRST")
        self.admin.init()

    def deploy(self, edition):
        """Whatever was made before keeps its own edition."""
        self.edition = edition
        self.parts = self.database, EDITIONS[edition], self.config
        self.admin, self.hook = Admin(*self.parts), Hook(*self.parts)
        self.reader = self.exits.enter_context(Reader(*self.parts))

    def parts_with(self, **options):
        """The same on a client of their own."""
        client = self.exits.enter_context(MongoClient(self.uri, **_QUICK_MONITOR, **options))
        return client[self.database.name], *self.parts[1:]

    def open(self, orders=10, shop="a"):
        self.add(orders, shop)
        self.admin.enable(shop)

    def add(self, count=1, shop="a"):
        self.orders.insert_many([order(self.rng, shop) for _ in range(count)])

    def churn(self, shop="a"):
        """Changes what every order counts for, and their number stays."""
        cents = {"$mod": [{"$add": ["$cents", self.rng.randrange(1, 100)]}, 100]}
        self.orders.update_many({"shop": shop}, [{"$set": {"cents": cents}}])

    def projector(self):
        return Projector(*self.parts).running()

    def now(self):
        reply = self.database.command("find", "orders", limit=1, readConcern={"level": "majority"})
        return f"{reply['operationTime'].time:010d}.{reply['operationTime'].inc:010d}"

    def compare(self, bundle, acknowledged="", shop="a", edition=None):
        assert bundle.as_of >= acknowledged
        orders = read_at(self.orders, {"shop": shop}, bundle.as_of)
        assert bundle[SIZES] == expected(orders, edition or self.edition), bundle
        return bundle

    def check(self, reader=None, shop="a", edition=None, **options):
        acknowledged = self.now()
        bundle = (reader or self.reader).query(shop, SIZES, caller=SYSTEM, **options)
        return self.compare(bundle, acknowledged, shop, edition)

    def stored(self, reader=None, shop="a"):
        """The number of orders, from an exact answer that was not counted live."""
        bundle = self.check(reader, shop)
        assert (bundle.read_source, bundle.fallback_reason) == ("Materialized", None)
        return sum(bundle[SIZES].values())

    def await_stored(self, reader=None, shop="a"):
        """Every answer on the way is checked too."""
        eventually(lambda: self.check(reader, shop).read_source == "Materialized")


@contextmanager
def bakery_on(deployment, **settings):
    uri = with_database(deployment.uri, f"bakery_{uuid4().hex[:8]}")
    with MongoClient(uri, **_QUICK_MONITOR) as client:
        bakery = Bakery(client.get_default_database(), uri, **settings)
        with bakery.exits:
            yield bakery


@pytest.fixture
def make_bakery(database, uri):
    with ExitStack() as exits:

        def make(**settings):
            bakery = Bakery(database, uri, **settings)
            exits.enter_context(bakery.exits)
            return bakery

        yield make


@pytest.fixture
def bakery(make_bakery):
    """The shop `a` has ten orders, and the reader has answered once."""
    bakery = make_bakery()
    bakery.open()
    bakery.stored()
    return bakery
