"""What classifiers and views may be given and may return, stored and live alike."""

import time
from contextlib import ExitStack
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID, uuid4

import httpx
import pytest
from bson import DBRef, Decimal128
from pymongo import MongoClient

from truetally.cli.local.process import free_port
from truetally.cli.testing import check_catalogue
from truetally.core import Catalogue, Count, Family, Settings, Tenant, View, errors
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.projector.endpoints import serve_endpoints
from truetally.reader import SYSTEM, Reader

INFINITY = float("inf")


def by_value(document):
    yield Count((document["v"],))


def listed(context):
    return {"groups": [[value, count] for (value,), count in context.row().items()]}


def catalogue(view=listed, classify=by_value, pattern="all", tenant="shop", **options):
    family = Family("f", footprint=["v", "w"], classify=classify, views={pattern: view})
    return Catalogue("c", collection="c", tenant=Tenant(tenant), families=[family], **options)


@pytest.fixture
def ask(database):
    """Counts half of the documents in the backfill and half as changes."""
    with ExitStack() as exits:

        def ask(declared, documents, selection="f@all"):
            admin, half = Admin(database, declared), len(documents) // 2
            admin.init()
            database.c.insert_many({"shop": "a", **it} for it in documents[half:])
            admin.enable("a")
            for document in documents[:half]:
                database.c.insert_one({"shop": "a", **document})
            reader = exits.enter_context(Reader(database, declared))
            stored, live = (reader.query("a", selection, caller=SYSTEM, live=it) for it in (0, 1))
            assert (stored.read_source, stored[selection]) == ("Materialized", live[selection])
            return stored[selection]

        yield ask


def test_values_that_mongodb_groups_apart_stay_apart(ask, database):
    values = [True, 1, False, 0, float("nan"), INFINITY, -INFINITY, None]
    documents = [{"v": it} for count, it in enumerate(values, 1) for _ in range(count)]
    groups = ask(catalogue(), documents)["groups"]
    spellings = ["True", "1", "False", "0", "'NaN'", "'Infinity'", "'-Infinity'", "None"]
    assert {repr(value): count for value, count in groups} == dict(
        zip(spellings, range(1, 9), strict=True)
    )
    assert len(groups) == len(list(database.c.aggregate([{"$group": {"_id": "$v"}}])))


def test_any_two_decimals_can_be_subtracted_and_each_can_be_a_key(ask):
    def classify(document):
        yield Count(("price", document["v"]))
        yield Count(("net", document["v"] - document["w"]))

    def view(context):
        return {f"{name} {value}": count for (name, value), count in context.row().items()}

    pairs = [("19.99", "0.50"), ("0.5", "0.10"), ("20.00", "0.51"), ("19.990", "19.99")]
    documents = [{"v": Decimal128(price), "w": Decimal128(off)} for price, off in pairs]
    assert ask(catalogue(view, classify), documents) == {
        "price 19.99": 2,
        "price 0.5": 1,
        "price 20": 1,
        "net 19.49": 2,
        "net 0.4": 1,
        "net 0": 1,
    }


def test_a_view_can_sum_and_name_decimal_keys(ask):
    def view(context):
        row = context.row()
        total = sum(price * count for (price,), count in row.items())
        return {
            "total": total,
            "at": row[Decimal("19.990")],
            "by": {k: n for (k,), n in row.items()},
        }

    documents = [{"v": Decimal128(it)} for it in ("19.99", "0.50", "3", "19.99")]
    expected = {"total": "43.48", "at": 2, "by": {"19.99": 2, "0.5": 1, "3": 1}}
    assert ask(catalogue(view), documents) == expected


def test_a_tenant_inside_a_dbref_is_counted_once_however_often_it_changes(database):
    declared = catalogue(tenant="shop.name")
    admin = Admin(database, declared)
    admin.init()
    database.c.insert_one({"shop": DBRef("shops", 1, name="a"), "v": 0})
    admin.enable("a")
    with Reader(database, declared) as reader:
        for value in (7, 8, 9):
            database.c.update_one({}, {"$set": {"v": value}})
            bundle = reader.query("a", caller=SYSTEM)
            assert (bundle.read_source, bundle["f@all"]) == (
                "Materialized",
                {"groups": [[value, 1]]},
            )
    assert admin.audit("a")["families"]["f"]["result"] == "InParity"


@pytest.mark.parametrize("representation", ["csharpLegacy", "javaLegacy", "pythonLegacy"])
def test_a_legacy_uuid_names_the_same_tenant_for_its_writer_and_for_us(uri, representation):
    shop, tenant = uuid4(), Tenant("shop", UUID, uuid_representation=representation)
    declared = Catalogue("c", collection="c", tenant=tenant, families=catalogue().stored)
    with MongoClient(uri, uuidRepresentation=representation) as client:
        database = client.get_default_database()
        Admin(database, declared).init()
        database.c.insert_one({"shop": shop, "v": 7})
        Admin(database, declared).enable(shop)
        Hook(database, declared).insert({"shop": shop, "v": 7})
        with Reader(database, declared) as reader:
            bundle = reader.query(str(shop), caller=SYSTEM)
    assert (bundle.read_source, bundle["f@all"]) == ("Materialized", {"groups": [[7, 2]]})


def test_a_view_that_returns_a_list_is_told_what_to_return(ask):
    def view(context):
        return [{"_id": value, "count": count} for (value,), count in context.row().items()]

    with pytest.raises(errors.InvalidCatalogue, match=r"returned a list.*'rows'"):
        ask(catalogue(view), [{"v": "x"}])


def test_a_bucket_of_one_part_is_found_without_a_tuple(ask):
    assert ask(catalogue(lambda it: {"n": it.row()["x"]}), [{"v": "x"}] * 2) == {"n": 2}


def test_a_scope_argument_that_the_view_cannot_read_is_the_callers_fault(ask):
    view = View(lambda context, day: {"n": context.row()[(str(date.fromisoformat(day)),)]})
    with pytest.raises(errors.InvalidSelection, match=r"day:yesterday.*day:DAY"):
        ask(catalogue(view, pattern="day:DAY"), [{"v": "x"}], "f@day:yesterday")


def test_a_scope_argument_that_the_permission_rule_cannot_read_is_refused(database):
    declared = catalogue(
        lambda context, day: {},
        pattern="day:DAY",
        authorize=lambda access: all(int(day) > 0 for day in access.arguments),
    )
    Admin(database, declared).init()
    with Reader(database, declared) as reader:
        assert reader.query("a", "f@day:1", caller="u1")["f@day:1"] == {}
        with pytest.raises(errors.StatisticsUnavailable):
            reader.query("a", "f@day:yesterday", caller="u1")


SAMPLES = [{"shop": "a", "v": datetime(2026, 3, day)} for day in (1, 2)]


OPENED = datetime(2020, 1, 1)


def overdue(now):
    def view(context):
        moment = now(context)
        dates = context.row().items()
        return {"overdue": sum(n for (due,), n in dates if datetime.fromisoformat(due) < moment)}

    return view


@pytest.mark.parametrize(
    "declared",
    [
        catalogue(overdue(lambda context: datetime.now())),
        catalogue(overdue(lambda context: datetime.now(UTC).replace(tzinfo=None))),
        catalogue(overdue(lambda context: datetime.fromtimestamp(time.time()))),
        catalogue(overdue(lambda context: datetime(*time.gmtime()[:6]))),
        catalogue(classify=lambda it: [Count((it["v"].date() < date.today(),))]),
        catalogue(settings=Settings("shops", lambda it: datetime.now())),
        catalogue(overdue(lambda context, at=datetime.now(): at)),  # noqa: B008
    ],
    ids=["now", "now in UTC", "time", "gmtime", "in a classifier", "in the settings", "at import"],
)
def test_the_test_helper_catches_every_other_clock(server_uri, declared):
    with pytest.raises(
        AssertionError, match=r"reads the clock.*test_catalogue_values.*context\.now"
    ):
        check_catalogue(declared, SAMPLES, settings=[{"_id": "a"}], uri=server_uri)


def test_the_test_helper_passes_a_view_that_reads_the_contexts_clock(server_uri):
    def view(context):
        return {"at": context.now, "epoch": time.gmtime(0).tm_year, "opened": OPENED}

    assert check_catalogue(catalogue(view), SAMPLES, uri=server_uri) is None


@pytest.mark.parametrize("host", ["::1", "[::1]", "127.0.0.1"])
def test_the_daemons_endpoints_listen_on_either_kind_of_address(database, host):
    Admin(database, catalogue()).init()
    port = free_port()
    with serve_endpoints(Projector(database, catalogue()), host, port):
        url = httpx.URL(scheme="http", host=host.strip("[]"), port=port, path="/healthz")
        assert httpx.get(url, trust_env=False).json()["role"] == "standby"
