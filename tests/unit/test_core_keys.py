"""Keys, numbers and footprints."""

import itertools
import math
import operator
from decimal import Decimal

import pytest
from bson import DBRef, Decimal128, Int64
from hypothesis import given
from hypothesis import strategies as st

from truetally.core import InvalidCatalogue
from truetally.core.footprint import prune, tree_of, value_at
from truetally.core.keys import add_buckets, decode_key, encode_key, encode_row
from truetally.core.numbers import plain_number
from truetally.core.times import format_time, parse_time

DECIMALS = st.decimals(-(10**9), 10**9, places=4)
PARTS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | DECIMALS
KEYS = st.lists(PARTS, max_size=3).map(tuple)


def as_mongodb_groups(key):
    return [("bool", it) if type(it) is bool else it if it == it else ("NaN",) for it in key]


@given(KEYS)
def test_a_key_is_a_safe_field_name_and_comes_back_equal(key):
    text = encode_key(key)
    assert text.startswith("[")
    assert not {".", "\0"} & set(text)
    assert as_mongodb_groups(decode_key(text)) == as_mongodb_groups(key)


def test_keys_are_equal_exactly_when_mongodb_would_group_them():
    parts = [True, False, 1, 0, 1.0, -0.0, "1", None, math.nan, math.inf, -math.inf, 0.5]
    parts += [Decimal("0.50"), Decimal("0.1"), 0.1, Decimal("NaN"), 2**70, float(2**70)]
    for one, other in itertools.product(parts, repeat=2):
        keys = {decode_key(encode_key(("k", it))) for it in (one, other)}
        assert (len(keys) == 1) == (as_mongodb_groups([one]) == as_mongodb_groups([other]))


def test_a_row_is_named_by_text_of_a_bounded_length():
    assert encode_row((7,)) == encode_row(("7",))
    assert encode_row((Decimal("19.990"),)) == encode_row(("19.99",))
    one, other = (encode_row(("x" * 10**6 + end,)) for end in "ab")
    assert one != other
    assert len(one) < 300


@pytest.mark.parametrize(
    "forms", [(1, 1.0, Int64(1), Decimal128("1.00")), (0.5, Decimal128("0.50"), Decimal128("5E-1"))]
)
def test_numbers_that_mongodb_groups_as_one_look_alike(forms):
    assert len({(type(it), repr(it)) for it in map(plain_number, forms)}) == 1


@given(DECIMALS, DECIMALS, st.sampled_from([operator.add, operator.sub, operator.mul]))
def test_stored_decimals_calculate_with_each_other_and_with_constants(one, other, operation):
    first, second = (plain_number(Decimal128(it)) for it in (one, other))
    assert operation(first, other) == operation(one, second) == operation(one, other)
    assert math.isclose(operation(first, second), operation(one, other))


def test_a_fraction_that_a_double_holds_stays_fit_for_both_kinds_of_arithmetic():
    half = plain_number(Decimal128("0.50"))
    assert -abs(half * 3 - 1) + Decimal("19.99") == Decimal("19.49")
    assert half * 0.1 == 0.05
    assert plain_number(19.99) - Decimal("0.09") == Decimal("19.90")


def test_buckets_that_reach_zero_are_dropped():
    buckets = {"a": 1, "b": 2}
    add_buckets(buckets, {"a": 1, "c": 3}, sign=-1)
    assert buckets == {"b": 2, "c": -3}


def test_a_footprint_reaches_into_arrays_and_keeps_values_of_the_wrong_shape():
    tree = tree_of(["items.sku", "total", "total.cents"])
    document = {"items": [{"sku": 1, "note": 2}, "odd"], "total": {"cents": 3, "tax": 4}, "x": 5}
    assert prune(document, tree) == {"items": [{"sku": 1}, "odd"], "total": {"cents": 3, "tax": 4}}


def test_a_path_runs_through_a_dbref_but_not_through_an_array():
    assert value_at({"shop": DBRef("shops", 1, name="a")}, "shop.name") == "a"
    assert value_at({"shop": [{"name": "a"}]}, "shop.name") is None


@pytest.mark.parametrize("path", ["", "a..b", "$a", "a.$id", "a\0"])
def test_a_path_that_the_server_would_misread_is_refused(path):
    with pytest.raises(InvalidCatalogue, match="not a field path"):
        tree_of([path])


@given(st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1))
def test_times_as_text_sort_and_parse_as_the_times_do(one, other):
    assert (format_time(one) < format_time(other)) == (one < other)
    assert parse_time(format_time(one)) == one
