"""Pipelines as Extended JSON, and as Compass and mongosh write them."""

import math
from datetime import UTC, datetime, timedelta
from uuid import UUID

import bson
import pytest
from bson import (
    Binary,
    DatetimeMS,
    Decimal128,
    Int64,
    MinKey,
    ObjectId,
    Regex,
    Timestamp,
    json_util,
)
from hypothesis import given
from hypothesis import strategies as st

from truetally.core.errors import InvalidPipeline, UnsupportedPipeline
from truetally.rollup.text import MAX_TEXT_BYTES, format_pipeline, parse_pipeline

MARCH = datetime(2026, 3, 1)
ID = "65a000000000000000000001"
KEY = "3b241101-e2bb-4255-8caf-4136c566a962"
STAGES = [{"$match": {"state": "paid"}}, {"$count": "n"}]
WRITTEN = "[{$match: {state: 'paid'}}, {$count: 'n'}]"


def as_sent(value):
    return bson.encode({"value": value})


def value_of(text):
    return parse_pipeline(f"[{{$match: {{x: {text}}}}}]").pipeline[0]["$match"]["x"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ISODate('2026-03-01')", MARCH),
        ("ISODate('2026-03-01T00:00')", MARCH),
        ("ISODate('2026-03-01T05:30:00.000+05:30')", MARCH),
        ('new Date("2026-03-01")', MARCH),
        ('new Date("2026-02-28T19:00:00-0500")', MARCH),
        ("new Date(1772323200000)", MARCH),
        ("new Date(ISODate('2026-03-08') - 7 * 24 * 60 * 60 * 1_000)", MARCH),
        ("new Date(8640000000000000)", DatetimeMS(8640000000000000)),
        ('{"$date": "2026-03-01T00:00:00Z"}', MARCH),
        ('{"$date": {"$numberLong": "1772323200000"}}', MARCH),
        (f"ObjectId('{ID}')", ObjectId(ID)),
        (f"new ObjectId('{ID}')", ObjectId(ID)),
        (f"{{$oid: '{ID}'}}", ObjectId(ID)),
        ("NumberLong(5)", Int64(5)),
        ("Long('9007199254740993')", Int64(9007199254740993)),
        ("NumberInt('5')", 5),
        ("Double(5)", 5.0),
        ("Decimal128('9.90')", Decimal128("9.90")),
        ("NumberDecimal(9.99)", Decimal128("9.99")),
        (f"UUID('{KEY}')", Binary(UUID(KEY).bytes, 4)),
        (f'{{"$uuid": "{KEY}"}}', Binary(UUID(KEY).bytes, 4)),
        ("BinData(0, 'AQI=')", b"\1\2"),
        ("Timestamp({t: 5, i: 1})", Timestamp(5, 1)),
        ("MinKey()", MinKey()),
        (r"/^a[/]\/\d/i", Regex(r"^a[/]\/\d", "i")),
        ("RegExp('^a', 'i')", Regex("^a", "i")),
        ("{$regex: '^a', $ne: 'ab'}", {"$regex": "^a", "$ne": "ab"}),
        ("{$type: 'date'}", {"$type": "date"}),
        ("[1, 1.0, -1e3, .5, 0x10, 3000000000]", [1, 1.0, -1000.0, 0.5, 16, Int64(3000000000)]),
        ("[-9223372036854775808, 9223372036854775808]", [Int64(-(2**63)), float(2**63)]),
        ("[6 / 4, 8 / 2 / 2, (1 + 2) * 3, 1 - -1]", [1.5, 2, 9, 2]),
        ("[true, false, null, -Infinity,]", [True, False, None, -math.inf]),
        (r"'it\'s \"\u00e9\" \ud83d\ude00 \u{1F600}\x41\n'", 'it\'s "é" 😀 😀A\n'),
        ("'http://a /* b */'", "http://a /* b */"),
        ("`$a`", "$a"),
        ("{new: 1, const: 2, 7: 3, größe: 4}", {"new": 1, "const": 2, "7": 3, "größe": 4}),
    ],
)
def test_a_value_has_the_type_that_was_written(text, value):
    assert as_sent(value_of(text)) == as_sent(value)


def test_now_is_the_time_of_reading():
    before = datetime.now(UTC).replace(tzinfo=None) - timedelta(milliseconds=1)
    now, also, yesterday = value_of("[new Date(), ISODate(), new Date(Date.now() - 864e5)]")
    assert before <= now == also == yesterday + timedelta(days=1)


@pytest.mark.parametrize(
    ("text", "collection"),
    [
        (f"// paid\n/* only */ {WRITTEN} // done", None),
        (f"db.orders.aggregate({WRITTEN})", "orders"),
        (f"use shop\ndb.orders.old.aggregate({WRITTEN}).toArray();", "orders.old"),
        (f"// A playground\nuse('shop');\ndb['my-orders'].aggregate({WRITTEN})", "my-orders"),
        (f"db.getCollection('a b').aggregate(\n{WRITTEN},\n{{maxTimeMS: 60000}}\n);", "a b"),
        (f"db.orders.aggregate({WRITTEN[1:-1]})", "orders"),
        (f"var pipeline = {WRITTEN};\ndb.orders.aggregate(pipeline);", "orders"),
        (f"const pipeline = {WRITTEN};", None),
        ("let newest = 'paid'\nconst n = 'n';\n[{$match: {state: newest}}, {$count: n}]", None),
        *((WRITTEN.encode(it), None) for it in ("utf-8", "utf-8-sig", "utf-16")),
        (f"```js\n{WRITTEN}\n```\n", None),
        (f"// old Mac\r{WRITTEN}\r\n", None),
    ],
)
def test_what_surrounds_a_pipeline_is_understood(text, collection):
    assert parse_pipeline(text) == (STAGES, collection)


def test_count_documents_is_the_pipeline_that_drivers_send():
    assert parse_pipeline("db.orders.countDocuments({state: 'paid'})").pipeline == [
        {"$match": {"state": "paid"}},
        {"$group": {"_id": 1, "n": {"$sum": 1}}},
    ]


@pytest.mark.parametrize(
    ("value", "remedy"),
    [
        ("require('fs').rmSync('x')", "no code is run"),
        ("function () { return 1 }", "commas and brackets"),
        ("$total", "in quotes"),
        ("True", "true, false or null"),
        ("new Date('2026-03-01T10:00')", "with its time zone"),
        ("new Date(2026, 2, 1)", "with its time zone"),
        ("new Date('01/02/2026')", "with its time zone"),
        ("Date('2026-03-01')", "new Date"),
        ("ISODate('2026-02-30')", "Write it as in ISODate"),
        ("ObjectId()", "Write it as in ObjectId"),
        ("ObjectId('abc')", "Write it as in ObjectId"),
        ("NumberInt(3000000000)", "Write it as in Int32"),
        ("Long(1.5)", "Write it as in Long"),
        ("Decimal128('1,5')", "Write it as in Decimal128"),
        ('{"$date": "March"}', "$date is malformed"),
        ('{"$date": true}', "$date is malformed"),
        ('{"$oid": null}', "$oid is malformed"),
        ('{"$numberLong": "1", "b": 2}', "$numberLong is malformed"),
        ("{$gte: 1, $gte: 2}", "given twice"),
        ("{a.b: 1}", "quotes around a name with a dot"),
        ("{a: 1 b: 2}", "commas and brackets"),
        ("010", "commas and brackets"),
        ("'open", "Close the string"),
        ("`${a}`", "Close the string"),
        ("\u201cpaid\u201d", "straight quotes"),
        (r"'\ud800'", "bad escape"),
        ("/a/y", "flags"),
        ("/* open", "Close the comment"),
        ("1 / 0", "by zero"),
        ("'a' * 2", "plain numbers"),
    ],
)
def test_an_error_names_the_line_and_the_remedy(value, remedy):
    with pytest.raises(InvalidPipeline, match=r"^Line 3, column \d+: ") as raised:
        parse_pipeline(f"[\r\n  {{$match:\r\n    {{x: {value}}}}},\r\n]")
    assert remedy in str(raised.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no pipeline"),
        ("// nothing", "no pipeline"),
        ("[\n{$match: {a: 1}", r"Line 2, column 1: this \{ is never closed"),
        ("{$match: {}}", "a list of stages"),
        ("[{$match: {}}, 5]", "Stage 2 is not a stage"),
        ("name,total\na,1", "Line 1"),
        ("db.orders.drop()", "no pipeline"),
        ("db.getSiblingDB('other').orders.aggregate([])", "no pipeline"),
        ("db.orders.aggregate([]).forEach(1)", "no pipeline"),
        ("db.orders.aggregate([], {collation: {locale: 'fr'}})", "'collation' is not supported"),
        ("db.a.aggregate([]);\ndb.b.aggregate([])", "Line 2.*one pipeline"),
        ("[\n'é']".encode("cp1252"), "Line 2.*UTF-8"),
        (r"[{$match: {'a\0': 1}}]", "MongoDB cannot take"),
        pytest.param(" " * MAX_TEXT_BYTES + "[]", "over 1 MiB", id="long"),
        pytest.param("[" * 500_000, "column 101: .* 100 levels", id="deep"),
        pytest.param("var a = 1;" + "var a = [a, a];" * 60 + "a", "over 1 MiB", id="doubling"),
        pytest.param("var a = 1;" + "var a = [a];" * 3000 + "[{$set: a}]", "deep", id="growing"),
    ],
)
def test_what_is_no_pipeline_is_refused(text, message):
    with pytest.raises(InvalidPipeline, match=message):
        parse_pipeline(text)


def test_a_stage_that_writes_is_refused():
    with pytest.raises(UnsupportedPipeline, match=r"\$out"):
        parse_pipeline("[{$out: 'orders'}]")


VALUES = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.text(),
        st.integers(-(2**63), 2**63 - 1),
        st.integers(-9, 9).map(Int64),
        st.floats(allow_nan=False),
        st.decimals(-99, 99, places=2).map(Decimal128),
        st.datetimes(),
        st.binary(),
        st.uuids().map(Binary.from_uuid),
    ),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("ab.'\"\\é "), inner),
    max_leaves=8,
)


@given(VALUES)
def test_extended_json_reads_back_unchanged(value):
    pipeline = [{"$match": {"x": value}}]
    canonical = json_util.dumps(pipeline, json_options=json_util.CANONICAL_JSON_OPTIONS, indent=1)
    for text in (canonical, format_pipeline(pipeline)):
        assert as_sent(parse_pipeline(text).pipeline) == as_sent(pipeline)


@given(
    st.lists(st.sampled_from([*"[]{}(),:.-/'1a", "db", "new ", "Date", "Long", "$date", "var "]))
)
def test_any_text_is_read_or_refused(pieces):
    for text in ("".join(pieces), f"[{{$match: {''.join(pieces)}}}]"):
        try:
            assert isinstance(parse_pipeline(text).pipeline, list)
        except InvalidPipeline as error:
            assert str(error).endswith(".")
