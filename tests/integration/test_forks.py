"""A reader that was used before a fork is exact in the parent and in every child."""

import asyncio
import gc
import os
import threading

import pytest
from pymongo import AsyncMongoClient

from tests.support.accidents import FORKING, forked
from tests.support.bakery import FIRST, SIZES, order
from tests.support.servers import change_cursors
from tests.support.tools import meanwhile
from truetally.core import Catalogue, Settings
from truetally.core.errors import TruetallyError
from truetally.projector import Admin
from truetally.reader import SYSTEM, AsyncReader, Reader

HANG_SECONDS = 30
# A pool sends its tasks as pickles, so they find the bakery here.
inherited = {}


def write_and_read(bakery, rounds=5):
    for _ in range(rounds):
        bakery.add()
        bakery.stored()


def hear_a_write(bakery):
    with bakery.reader.notifications("a", caller=SYSTEM) as notifications:
        bakery.add()
        assert notifications.get(HANG_SECONDS)
    bakery.stored()


def in_pool(task):
    task(inherited["bakery"])


def test_parent_and_child_both_see_every_write(bakery):
    with forked(lambda: write_and_read(bakery)):
        write_and_read(bakery)
    assert bakery.stored() == 20


def test_a_forking_pool_answers_and_notifies_while_the_parent_does(bakery, monkeypatch):
    monkeypatch.setitem(inherited, "bakery", bakery)
    with (
        bakery.reader.notifications("a", caller=SYSTEM) as notifications,
        FORKING.Pool(2, maxtasksperchild=2) as pool,
    ):
        tasks = pool.map_async(in_pool, [write_and_read, hear_a_write] * 4, chunksize=1)
        write_and_read(bakery)
        tasks.get(4 * HANG_SECONDS)
        before = bakery.now()
        bakery.add()
        while notifications.get(HANG_SECONDS).revision <= before:
            pass
    assert bakery.stored() == 40


def test_a_child_of_a_child_is_exact(bakery):
    def fork_again():
        write_and_read(bakery, 1)
        with forked(lambda: write_and_read(bakery)):
            write_and_read(bakery)

    with forked(fork_again):
        write_and_read(bakery)
    assert bakery.stored() == 26


def test_a_fork_while_other_threads_are_reading_leaves_no_lock_held(bakery):
    def work():
        write_and_read(bakery, 1)
        bakery.check(live=True)
        bakery.hook.insert(order(bakery.rng))

    def read(number):
        bakery.reader.query("a", SIZES, caller=SYSTEM, live=number % 2 == 0)

    with meanwhile(read, pause=0), meanwhile(read, pause=0), meanwhile(read, pause=0):
        for _ in range(8):
            with forked(work):
                bakery.stored()
    assert bakery.stored() == 26


def test_a_fork_while_another_thread_parses_settings_leaves_no_lock_held(bakery):
    is_parsing, is_forked, parent = threading.Event(), threading.Event(), os.getpid()

    def parse(document):
        if os.getpid() == parent:
            is_parsing.set()
            is_forked.wait(HANG_SECONDS)

    catalogue = Catalogue(
        "slow",
        collection="orders",
        tenant=FIRST.tenant,
        settings=Settings("shops", parse),
        families=list(FIRST.families.values()),
    )
    Admin(bakery.database, catalogue).init()
    bakery.database.shops.insert_one({"_id": "a"})
    with Reader(bakery.database, catalogue) as reader, meanwhile(lambda _: bakery.check(reader)):
        assert is_parsing.wait(HANG_SECONDS)
        with forked(lambda: bakery.check(reader)):
            is_forked.set()


def test_a_child_that_closes_the_reader_leaves_the_parent_its_cursor(bakery):
    def cursors():
        return {it["cursor"]["cursorId"] for it in change_cursors(bakery.database)}

    def close():
        bakery.reader.close()
        gc.collect()
        bakery.database.client.close()

    before = cursors()
    with forked(close):
        pass
    write_and_read(bakery)
    assert cursors() & before


def test_an_inherited_subscription_says_that_it_hears_nothing(bakery):
    def listen():
        bakery.add()
        with pytest.raises(TruetallyError, match="Subscribe again"):
            notifications.get(5)
        notifications.close()

    with bakery.reader.notifications("a", caller=SYSTEM) as notifications, forked(listen):
        assert notifications.get(HANG_SECONDS)


def test_an_async_reader_that_was_made_before_a_fork_is_exact_in_each_child(bakery):
    client = AsyncMongoClient(bakery.uri)
    reader = AsyncReader(client[bakery.database.name], *bakery.parts[1:])

    async def work():
        async with client, reader:
            for _ in range(3):
                bakery.add()
                acknowledged = bakery.now()
                bakery.compare(await reader.query("a", SIZES, caller=SYSTEM), acknowledged)

    with forked(lambda: asyncio.run(work())), forked(lambda: asyncio.run(work())):
        asyncio.run(work())
