"""A primary whose secondaries take no writes. Every writer gets a typed error, and none hangs."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from pymongo import AsyncMongoClient, WriteConcern

from examples.orders import ORDERS
from tests.support import servers
from tests.support.bakery import SIZES, bakery_on, order
from tests.support.world import fail_point
from truetally.cli.local.replica_set import connect_directly
from truetally.core.errors import CommitUnknown, TruetallyError
from truetally.hook import AsyncHook, Hook
from truetally.projector import Admin

# Far below the minute that a commit is waited for by default.
HANG_SECONDS = 30


@pytest.fixture(scope="module")
def members():
    with servers.three_members() as deployment:
        yield deployment


@pytest.fixture
def bakery(members):
    with bakery_on(members) as bakery:
        bakery.open()
        yield bakery


@contextmanager
def no_majority(members, stalled=2):
    """Yields a function that makes a call, and fails if that hangs."""
    with ThreadPoolExecutor() as threads, ExitStack() as held:
        for member in list(set(members.members) - {members.primary()})[:stalled]:
            client = held.enter_context(connect_directly(member))
            held.enter_context(fail_point(client, "stopReplProducer", "alwaysOn"))
        yield lambda call, *arguments: threads.submit(call, *arguments).result(HANG_SECONDS)


def impatient(bakery):
    return *bakery.parts[:2], bakery.config.model_copy(update={"transaction_retry_seconds": 0.3})


def by_the_uri(bakery, document):
    Hook(*bakery.parts_with(wTimeoutMS=300)).insert(document, operation="once")


def by_the_database(bakery, document):
    database = bakery.database.with_options(write_concern=WriteConcern(1, wtimeout=300))
    Hook(database, *bakery.parts[1:]).insert(document, operation="once")


def by_the_setting(bakery, document):
    Hook(*impatient(bakery)).insert(document, operation="once")


def by_the_clients_deadline(bakery, document):
    Hook(*bakery.parts_with(timeoutMS=2_000)).insert(document, operation="once")


def on_an_async_client(bakery, document):
    async def insert():
        async with AsyncMongoClient(bakery.uri, wTimeoutMS=300) as client:
            hook = AsyncHook(client[bakery.database.name], *bakery.parts[1:])
            await hook.insert(document, operation="once")

    asyncio.run(insert())


@pytest.mark.parametrize(
    "insert",
    [by_the_uri, by_the_database, by_the_setting, by_the_clients_deadline, on_an_async_client],
)
def test_a_hooked_write_ends_within_its_limit_and_its_repeat_counts_once(members, bakery, insert):
    document = {"_id": "late", **order(bakery.rng)}
    with no_majority(members) as call, pytest.raises(CommitUnknown, match="majority"):
        call(insert, bakery, document)
    assert bakery.hook.insert(document, operation="once").replayed
    assert sum(bakery.check()[SIZES].values()) == 11


@pytest.mark.slow
@pytest.mark.parametrize(
    "action",
    [
        lambda admin: admin.set_switch("serve", False),
        lambda admin: admin.enable("b"),
        lambda admin: admin.rebuild("a"),
        lambda admin: Admin(admin.store.database, ORDERS, admin.store.config).init(),
    ],
    ids=["switch", "enable", "rebuild", "init"],
)
def test_an_operators_write_ends_too(members, bakery, action):
    with no_majority(members) as call, pytest.raises(TruetallyError, match="majority"):
        call(action, Admin(*impatient(bakery)))


def test_an_index_is_added_without_one_member_and_refused_without_two(members, bakery):
    admin, index = Admin(*impatient(bakery)), bakery.admin.store.prefix + "by_tenant"
    bakery.orders.drop_index(index)
    with no_majority(members) as call, pytest.raises(TruetallyError, match="majority"):
        call(admin.init)
    with no_majority(members, stalled=1) as call:
        call(bakery.admin.init)
    assert index in bakery.orders.index_information()
