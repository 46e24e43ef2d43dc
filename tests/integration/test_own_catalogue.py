import dataclasses
import itertools
import subprocess
import sys
import uuid
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import pytest
from bson import Binary, Decimal128, Int64, ObjectId

from examples.orders import ORDERS, SALES
from tests.support.world import eventually
from truetally.cli.testing import check_catalogue
from truetally.core import Catalogue, Count, Family, Principal, Tenant, errors
from truetally.hook import Hook
from truetally.projector import Admin, Projector
from truetally.reader import SYSTEM, Reader

SHOP, OTHER = ObjectId(), ObjectId()
ODD_KEYS = ["a.b", "$set", "a:b", "50%3A", "支払い済み", "\0", "", 'say "hi"']


def order(state="paid", cents=100, shop=SHOP, day=1):
    placed = datetime(2026, 3, day)
    return {"shop": {"ref": shop}, "state": state, "placed": placed, "total": {"cents": cents}}


def catalogue(*families, tenant=ORDERS.tenant):
    return Catalogue("orders", collection="orders", tenant=tenant, families=families)


def by_state(document):
    yield Count((), row=(document["state"],))


STATES = Family(
    "states",
    footprint=["state"],
    classify=by_state,
    views={"state:NAME": lambda context, name: {"orders": context.row(name).total()}},
)


@pytest.fixture
def start(database):
    with ExitStack() as exits:

        def start(catalogue, *tenants):
            admin = Admin(database, catalogue)
            admin.init()
            for tenant in tenants:
                admin.enable(tenant)
            return admin, exits.enter_context(Reader(database, catalogue))

        yield start


def both(reader, tenant, selection):
    stored, live = (reader.query(tenant, selection, caller=SYSTEM, live=it) for it in (False, True))
    assert (stored.read_source, stored[selection]) == ("Materialized", live[selection])
    return stored[selection]


def test_the_example_is_short_and_counts_a_collection_that_already_holds_data(database, uri, start):
    examples = Path(__file__).parents[2] / "examples"
    assert len((examples / "orders.py").read_text().splitlines()) < 40
    run_shop = [sys.executable, examples / "shop.py", uri]
    shop = subprocess.check_output(run_shop, text=True).strip()
    _, reader = start(ORDERS, shop)
    subprocess.check_output(run_shop)
    Hook(database, ORDERS).insert(order(shop=ObjectId(shop)))
    sums = {"_id": "$state", "orders": {"$sum": 1}, "revenue_cents": {"$sum": "$total.cents"}}
    expected = {it.pop("_id"): it for it in database.orders.aggregate([{"$group": sums}])}
    assert both(reader, shop, "sales@shop") == expected
    scopes = [it["scope"] for it in reader.describe(shop, caller=SYSTEM)["selections"]]
    assert scopes == ["shop", "day:2026-03-01", "day:2026-03-02", "day:2026-03-03"]


def test_keys_with_dots_dollars_colons_and_other_scripts_work(database, start):
    database.orders.insert_many(order(key) for key in ODD_KEYS)
    admin, reader = start(catalogue(SALES, STATES), SHOP)
    for key in ODD_KEYS:
        database.orders.insert_one(order(key))
        admin.audit(SHOP)
    expected = {key: {"orders": 2, "revenue_cents": 200} for key in ODD_KEYS}
    assert both(reader, SHOP, "sales@shop") == expected
    for key in ODD_KEYS:
        assert both(reader, SHOP, f"states@state:{key.replace('%', '%25')}") == {"orders": 2}


def test_sums_are_exact_whatever_the_number_type_or_size(database, start):
    admin, reader = start(ORDERS, SHOP)
    database.orders.insert_many(order(cents=it) for it in (1, 1.0, Int64(1), Decimal128("1.00")))
    assert both(reader, SHOP, "sales@shop")["paid"]["revenue_cents"] == 4
    database.orders.insert_many(order(cents=2**63 - 1) for _ in range(3))
    admin.rebuild(SHOP)
    bundle = reader.query(SHOP, caller=SYSTEM)
    assert bundle.fallback_reason == "StatisticsScopeCapacityExceeded"
    assert bundle["sales@shop"]["paid"]["revenue_cents"] == 4 + 3 * (2**63 - 1)


@pytest.mark.parametrize(
    "bad", [order(cents=0.5), order(state=["a"]), {**order(), "placed": "today"}]
)
def test_a_classifier_that_raises_marks_only_that_tenants_family(database, start, bad):
    total = Family(
        "total", classify=lambda _: [Count(())], views={"shop": lambda it: {"n": it.row()[()]}}
    )
    admin, reader = start(catalogue(SALES, total), SHOP, OTHER)
    database.orders.insert_many([dict(bad), order(), order(shop=OTHER)])
    assert {it["result"] for it in admin.audit(SHOP)["families"].values()} == {"InParity"}
    bundle = reader.query(SHOP, "sales@shop", caller=SYSTEM)
    assert (bundle.fallback_reason, bundle["sales@shop"]["unclassified"]["count"]) == (
        None,
        1,
    )
    assert both(reader, SHOP, "total@shop") == {"n": 2}
    assert both(reader, OTHER, "sales@shop")["paid"]["orders"] == 1


@pytest.mark.parametrize(
    ("kind", "stored", "spelling", "others"),
    [
        (int, [7, 7.0, Int64(7)], "7", ["07", "+7", "7.0"]),
        (str, ["7"], "7", []),
        (ObjectId, [ObjectId("ab" * 12)], "ab" * 12, ["AB" * 12]),
        (uuid.UUID, [Binary(b"\xab" * 16, 4)], str(uuid.UUID("ab" * 16)), ["ab" * 16]),
    ],
)
def test_each_tenant_type_has_one_spelling(database, start, kind, stored, spelling, others):
    _, reader = start(catalogue(STATES, tenant=Tenant("shop.ref", kind)), spelling)
    decoys = [stored, None, True, Binary(b"\xab" * 16, 3), "7" if kind is int else 7]
    database.orders.insert_many(order(shop=it) for it in (*stored, *decoys))
    assert both(reader, spelling, "states@state:paid") == {"orders": len(stored)}
    for other in others:
        with pytest.raises(errors.StatisticsUnavailable):
            reader.query(other, "states@state:paid", caller=SYSTEM)


def test_with_no_authorize_only_a_token_that_names_the_tenant_is_admitted(start):
    _, reader = start(ORDERS)
    assert reader.query(SHOP, caller=Principal("a", {"tenant": [str(SHOP)]}))["sales@shop"] == {}
    for claims in ({}, {"tenant": str(OTHER), "admin": True}, {"tenant": "*"}):
        with pytest.raises(errors.StatisticsUnavailable):
            reader.query(SHOP, caller=Principal(str(SHOP), claims))


def test_an_edited_classifier_rebuilds_its_family_alone_and_both_versions_answer(database, start):
    def by_upper_state(document):
        yield Count((), row=(document["state"].upper(),))

    database.orders.insert_one(order())
    admin, old = start(catalogue(SALES, STATES), SHOP)
    edited = catalogue(SALES, dataclasses.replace(STATES, classify=by_upper_state))
    _, new = start(edited)
    sales_before = admin.controls(SHOP).state.families["sales"]

    def ask(reader, name):
        bundle = reader.query(SHOP, f"states@state:{name}", caller=SYSTEM)
        assert bundle.blocks[0].values == {"orders": database.orders.count_documents({})}
        return bundle.fallback_reason

    assert (ask(old, "paid"), ask(new, "PAID")) == (None, "Incompatible")
    with Projector(database, edited).running():
        database.orders.insert_one(order())
        eventually(lambda: ask(new, "PAID") is None)
        assert ask(old, "paid") == "Incompatible"
    assert both(old, SHOP, "sales@shop") == both(new, SHOP, "sales@shop")
    assert admin.controls(SHOP).state.families["sales"] == sales_before


def test_a_definition_follows_the_constants_and_helpers_that_its_classifier_reaches():
    def definition(limit, helper):
        def classify(document):
            yield Count((helper(document["cents"]) > limit,))

        return catalogue(dataclasses.replace(STATES, classify=classify)).definitions["states"]

    def double(it):
        return 2 * it

    assert definition(1, abs) == definition(1, abs)
    assert len({definition(1, abs), definition(2, abs), definition(1, double)}) == 3


def test_the_review_definitions_are_the_same_in_every_process():
    program = "from truetally.review import CATALOGUE; print(CATALOGUE.version)"
    versions = {
        subprocess.check_output([sys.executable, "-c", program], env={"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(versions) == 1


SAMPLES = [order(key, n, (SHOP, OTHER)[n % 2], n % 3 + 1) for n, key in enumerate(ODD_KEYS)]
CALLS = itertools.count()


def test_the_test_helper_passes_a_sound_catalogue(server_uri):
    assert check_catalogue(ORDERS, SAMPLES, uri=server_uri) is None


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"classify": lambda it: [Count(("total" in it,))]}, "outside its footprint"),
        ({"classify": lambda it: [Count((next(CALLS),))]}, "differently each time"),
        ({"classify": lambda it: [Count((it.pop("state"),))]}, "changes the document"),
        ({"classify": lambda it: [Count((), 0.5)]}, "cannot classify"),
        ({"views": {"shop": lambda context: {"n": next(CALLS)}}}, "live gives"),
    ],
)
def test_the_test_helper_names_what_is_wrong(server_uri, change, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_catalogue(catalogue(dataclasses.replace(STATES, **change)), SAMPLES, uri=server_uri)
