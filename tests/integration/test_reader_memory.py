"""What a reader remembers stays within its limit, and is checked against the stored rows."""

import gc
import logging
import tracemalloc
from contextlib import contextmanager

import pytest
from pymongo import AsyncMongoClient

from tests.support.bakery import SIZES
from tests.support.tools import metric
from tests.support.world import eventually
from truetally.core import Catalogue, Count, Family, Tenant, View
from truetally.core.errors import StatisticsResponseCapacityExceeded
from truetally.projector import Admin
from truetally.reader import SYSTEM, AsyncReader, Reader
from truetally.store.config import Config

LIMIT_BYTES = 400_000
TENANTS = [f"t{number}" for number in range(12)]
# Each tenant's row of words takes about two thirds of the limit, and all of them eight times it.
WORDS, WORD_BYTES = 60, 2_000


def classify(document):
    yield Count((), row=("size",))
    for number in range(document["words"]):
        yield Count((str(number).ljust(WORD_BYTES, "x"),))


WORDY = Catalogue(
    "wordy",
    collection="texts",
    tenant=Tenant("tenant"),
    families=[
        Family(
            "words",
            footprint=["words"],
            classify=classify,
            views={
                "size": lambda context: {"texts": context.row("size").total()},
                "total": lambda context: {"words": context.row().total()},
                "all": lambda context: {word: n for (word,), n in context.row().items()},
                "half:N": View(
                    lambda context, half: {}, scopes=lambda it: [(it.row().total() % 2,)]
                ),
            },
        )
    ],
)


@contextmanager
def retaining_at_most(limit):
    """Counts what Python still holds, whatever the cache believes."""
    tracemalloc.start()
    try:
        yield
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < limit


@pytest.fixture
def wordy(database):
    """Starts a reader that has answered one selection for every tenant."""
    config = Config(
        max_cache_bytes=LIMIT_BYTES,
        max_buffer_bytes=100_000,
        max_response_bytes=50_000,
        catch_up_seconds=20,
        backfills_per_second=1_000,
    )
    admin = Admin(database, WORDY, config)
    admin.init()

    def start(words, selection):
        database.texts.insert_many({"tenant": it, "words": words} for it in TENANTS)
        admin.enable_all()
        for tenant in TENANTS:
            assert reader.query(tenant, selection, caller=SYSTEM).read_source == "Materialized"
        return reader

    with Reader(database, WORDY, config) as reader:
        yield start


def by_a_query(reader, tenant):
    assert reader.query(tenant, "words@total", caller=SYSTEM)["words@total"] == {"words": WORDS}


def by_a_refused_query(reader, tenant):
    with pytest.raises(StatisticsResponseCapacityExceeded):
        reader.query(tenant, "words@all", caller=SYSTEM)


def by_a_description(reader, tenant):
    assert "half:0" in [it["scope"] for it in reader.describe(tenant, caller=SYSTEM)["selections"]]


def by_an_export(reader, tenant):
    assert str(WORDS).encode() in reader.export(tenant, caller=SYSTEM, selections="words@total")


@pytest.mark.parametrize("load", [by_a_query, by_a_refused_query, by_a_description, by_an_export])
def test_rows_that_are_loaded_after_the_first_read_count_against_the_limit(wordy, load):
    reader = wordy(WORDS, "words@size")
    with retaining_at_most(2.5 * LIMIT_BYTES):
        for tenant in TENANTS:
            load(reader, tenant)


def test_rows_that_grow_after_their_first_read_count_against_the_limit(database, wordy):
    reader = wordy(1, "words@total")
    with retaining_at_most(2.5 * LIMIT_BYTES):
        for tenant in TENANTS:
            database.texts.update_one({"tenant": tenant}, {"$set": {"words": WORDS}})
            by_a_query(reader, tenant)


def spoil(tenant):
    """As a defect would: one order too many in a cached row, and no answer kept from before."""
    gc.collect()
    [cached] = [
        it
        for it in gc.get_objects()
        if type(it).__name__ == "CachedTenant" and it.controls.tenant == tenant and it.answers
    ]
    row = next(it for it in cached.rows.values() if it)
    row[next(iter(row))] += 1
    cached.decoded.clear()
    cached.answers.clear()


def total(bundle):
    return sum(bundle[SIZES].values())


def checks():
    return {it: metric("cache_checks_total", result=it) for it in ("match", "mismatch")}


def test_a_reader_finds_its_own_spoilt_memory_reports_it_and_heals(make_bakery, caplog):
    bakery = make_bakery(cache_check_seconds=0.05)
    bakery.open(10, "spoilt")
    before = checks()

    def read():
        return total(bakery.reader.query("spoilt", SIZES, caller=SYSTEM))

    eventually(lambda: read() == 10 and checks()["match"] > before["match"])
    assert checks()["mismatch"] == before["mismatch"]
    spoil("spoilt")
    eventually(lambda: read() and checks()["mismatch"] > before["mismatch"])
    eventually(lambda: read() == 10)
    assert bakery.stored(shop="spoilt") == 10
    assert {it.tenant for it in caplog.records if it.levelno == logging.ERROR} == {"spoilt"}


@pytest.mark.anyio
async def test_an_async_reader_heals_too(make_bakery):
    bakery = make_bakery(cache_check_seconds=0.5)
    bakery.open(10, "spoilt async")
    async with (
        AsyncMongoClient(bakery.uri) as client,
        AsyncReader(client[bakery.database.name], *bakery.parts[1:]) as reader,
    ):

        async def read():
            return total(await reader.query("spoilt async", SIZES, caller=SYSTEM))

        assert await read() == 10
        spoil("spoilt async")
        assert await read() == 11
        while await read() != 10:
            pass


def test_the_check_raises_no_false_alarm_under_writes(make_bakery):
    bakery = make_bakery(cache_check_seconds=0.001)
    bakery.open()
    before = checks()
    with bakery.projector():
        while checks()["match"] < before["match"] + 30:
            bakery.churn()
            bakery.stored()
    assert checks()["mismatch"] == before["mismatch"]
