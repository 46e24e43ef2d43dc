"""One database with rollups on `orders`, whose answers are checked against MongoDB's."""

import pytest

from tests.support.rollups import oracle
from truetally.cli.local.process import wait_until
from truetally.mongo.driver import run_sync
from truetally.projector import Admin, Projector
from truetally.reader import Reader
from truetally.store.config import Config
from truetally.store.position import read_position
from truetally.store.store import DatabaseStore

# Under load a reader must not give up and answer live.
CONFIG = Config(catch_up_seconds=30, heartbeat_seconds=0.1)
_SOURCES = {"name": {"$in": ["orders", "customers"]}, "type": "collection"}


class Shop:
    def __init__(self, database, config=CONFIG):
        self.database = database = database.with_options(codec_options=oracle.CODEC)
        self.config = config
        self.orders, self.customers = database.orders, database.customers
        self.admin, self.reader = Admin(database, config=config), Reader(database, config=config)

    def create(self, pipeline, *by, name="r", **options):
        return self.admin.create_rollup(name, "orders", pipeline, by, on_warning=len, **options)

    def ask(self, pipeline, reason=None, **rules):
        """The answer, which must be MongoDB's, and stored unless there is a `reason`."""
        answer = self.reader.aggregate("orders", pipeline)
        assert answer.fallback_reason == reason, answer.detail
        expected = oracle.own_answer(self.database, "orders", pipeline, answer.as_of)
        assert oracle.is_same(answer, expected, **rules), (answer, expected)
        return answer

    def ask_before_and_after_a_fold(self, pipeline, **rules):
        self.ask(pipeline, **rules)
        self.fold()
        return self.ask([{"$match": {}}, *pipeline], **rules)  # not the remembered question

    def projector(self):
        return Projector(self.database, config=self.config).running()

    def fold(self):
        """Runs a projector until every rollup is built and holds every write so far."""
        store = DatabaseStore(self.database)
        now = run_sync(store.now(*self.database.list_collection_names(filter=_SOURCES)))

        def is_current():
            times = run_sync(read_position(store)).times
            builds = list(self.database["truetally.rollups"].find())
            is_built = all(it["state"] == "Fresh" or it["problem"] for it in builds)
            return is_built and all(times.get(f"rollup-{it['_id']}", 0) >= now for it in builds)

        with self.projector():
            assert wait_until(is_current)

    def rows(self):
        return self.database[self.database["truetally.rollups"].find_one()["rows"]]

    def starts(self):
        """How often the rollup was counted from nothing."""
        return self.database["truetally.rollups"].find_one()["starts"]


@pytest.fixture
def shop(database):
    shop = Shop(database)
    with shop.reader:
        yield shop
