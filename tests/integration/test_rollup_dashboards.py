"""What real dashboards ask, compared with MongoDB's own answer at the same snapshot."""

import math
import random
from uuid import uuid4

import pytest

from tests.support import dashboards
from tests.support.rollups.oracle import own_answer
from tests.support.rollups.shop import CONFIG, Shop
from truetally.core.errors import UnsupportedPipeline
from truetally.projector import Admin
from truetally.reader import Reader

QUERIES = dashboards.queries()

# These are answered live, and the rest from storage.
LIVE = {
    "transfers": "$push",
    "customer-history": "$push",
    "rooms-week-on-week": "a moving date among the accumulators",
}


@pytest.fixture(scope="module")
def database(client):
    database = client[f"test_{uuid4().hex[:16]}"]
    dashboards.fill(database, random.Random(0))
    yield database
    client.drop_database(database.name)


@pytest.fixture(scope="module")
def reader(database):
    with Reader(database, None, CONFIG) as reader:
        yield reader


@pytest.fixture(scope="module")
def created(database):
    """The names of the queries that became rollups, just as they were written."""
    admin, names = Admin(database, None, CONFIG), set()
    for query in QUERIES:
        try:
            admin.create_rollup(query.name, query.collection, query.pipelines[0])
            names.add(query.name)
        except UnsupportedPipeline:
            assert query.name in LIVE
    return names


@pytest.fixture(scope="module", params=["as built", "after writes", "after they are folded"])
def history(request, database, created):
    if request.param == "after writes":
        dashboards.change(database, random.Random(1))
    if request.param == "after they are folded":
        dashboards.change(database, random.Random(2))
        Shop(database).fold()


@pytest.mark.parametrize("query", QUERIES, ids=lambda it: it.name)
def test_every_answer_is_mongodbs_own(database, reader, history, query):
    sizes = []
    for pipeline in query.pipelines:
        answer = reader.aggregate(query.collection, pipeline)
        expected = own_answer(database, query.collection, pipeline, answer.as_of)
        is_sorted = any("$sort" in stage for stage in pipeline[-2:])
        assert_same(list(answer), expected, is_sorted)
        if query.name not in LIVE:
            assert (answer.read_source, answer.fallback_reason) == ("Materialized", None)
        sizes.append(len(expected))
    assert all(sizes[:2])


def test_four_in_five_are_served_from_storage_with_no_rewriting(reader, created):
    served = {
        query.name
        for query in QUERIES
        if all(reader.aggregate(query.collection, it).rollup for it in query.pipelines)
    }
    assert {query.name for query in QUERIES} - served == set(LIVE)
    assert (len(served), len(QUERIES)) == (32, 35)
    assert len(served) >= 0.8 * len(QUERIES)


def assert_same(got, expected, is_sorted=False):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for name in expected:
            assert_same(got[name], expected[name])
    elif isinstance(expected, list):
        if not is_sorted:
            got, expected = sorted(got, key=exact_part), sorted(expected, key=exact_part)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, float):
        assert math.isclose(got, expected, rel_tol=1e-12)
    else:
        assert got == expected


def exact_part(value):
    """Pairs up documents whose doubles differ in their last digits."""
    if isinstance(value, dict):
        return repr([(name, exact_part(it)) for name, it in value.items()])
    if isinstance(value, list):
        return repr(sorted(map(exact_part, value)))
    return "double" if isinstance(value, float) else repr(value)
