"""The dashboard of a catalogue that has no page of its own."""

from datetime import UTC, datetime, timedelta

import pytest
from bson import ObjectId
from playwright.sync_api import expect

from examples.orders import ORDERS
from tests.support.browser import (
    DESKTOP,
    address,
    badge,
    button,
    card,
    charted,
    column,
    figure,
    visiting,
)
from tests.support.sidecar import bearer, serving, token
from tests.support.world import eventually
from truetally.core import Catalogue, Count, Family, Tenant, View
from truetally.projector import Admin

HOSTILE = '<img src=x onerror="document.title=1"></h1><script>alert(1)</script>'
SHOP = ObjectId()


def order(state, placed, cents):
    return {"shop": {"ref": SHOP}, "state": state, "placed": placed, "total": {"cents": cents}}


def link(sidecar, tenant):
    return address(sidecar, project=tenant, token=token(tenant=str(tenant)))


def prepare(database, catalogue, tenant, documents):
    admin = Admin(database, catalogue)
    admin.init()
    database[catalogue.collection].insert_many(documents)
    admin.enable(tenant)


def test_plain_tables_stay_exact_across_a_restart(database, uri, start_sidecar, browser):
    prepare(database, ORDERS, SHOP, [order(HOSTILE, datetime(2026, 3, 1), 2**60)])
    sidecar = start_sidecar("--catalogue", "examples.orders:ORDERS", uri=uri)
    assert sidecar.get(str(SHOP), "scopes", headers=bearer(tenant="another")).status_code == 404
    with visiting(browser, link(sidecar, SHOP)) as page:
        cells = card(page, "Sales · shop").locator("td")
        expect(cells).to_contain_text([HOSTILE, "1", f"{2**60:,}"])
        expect(card(page, "Sales · day")).to_contain_text("2026-03-01")
        assert sidecar.stop() == 0
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        expect(badge(page)).to_contain_text("Not up to date")
        database.orders.insert_one(order(HOSTILE, datetime(2026, 3, 1), 1))
        sidecar.start()
        expect(cells).to_contain_text([HOSTILE, "2", f"{2**60 + 1:,}"])
        expect(page.get_by_role("alert")).to_have_count(0)
        streams = [it for it in page.requests if it.url.endswith("/events")]
        assert streams[-1].headers["last-event-id"]


def test_two_years_of_days_have_ranges_totals_a_trend_and_steady_columns(database, uri, browser):
    today = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    days = [today - timedelta(days=ago) for ago in range(730)]
    # The first page has no refund, and the second has one on a day without a shipment.
    states = {20: "refunded", 21: "paid"}
    orders = [order(states.get(ago, "shipped"), day, 100 + ago) for ago, day in enumerate(days)]
    prepare(database, ORDERS, SHOP, orders[:2] + orders[3:])
    with serving(uri, ORDERS) as sidecar, visiting(browser, link(sidecar, SHOP), DESKTOP) as page:
        sales = card(page, "Sales · day")
        expect(column(sales, 1).first).to_have_text(f"{today:%Y-%m-%d}")
        expect(figure(sales, "shipped · orders")).to_have_text("27")
        assert charted(sales)[1]["shipped"][-4:] == [1, 0, 1, 1]
        expect(page.get_by_text("checkpoint")).to_have_count(0)

        def layout():
            parts = [*sales.locator("th").all(), button(sales, "Next")]
            return [(it.text_content(), round(it.bounding_box()["x"])) for it in parts]

        before = layout()
        assert sales.locator(".scroll").evaluate("(it) => it.scrollWidth <= it.clientWidth")
        button(sales, "Next").click()
        expect(sales).to_contain_text("16\u201329")
        assert layout() == before
        database.orders.update_one({"state": "paid"}, {"$set": {"state": "refunded"}})
        expect(figure(sales, "refunded · orders")).to_have_text("2")
        assert [name for name, _ in layout()] == [name for name, _ in before]

        sales.get_by_label("Range").select_option("Last week")
        last_week = [ago for ago in range(today.weekday() + 1, today.weekday() + 8) if ago != 2]
        cents = str(sum(100 + ago for ago in last_week))
        expect(figure(sales, "shipped · revenue_cents")).to_have_text(cents)
        expect(sales.locator("tfoot td").last).to_have_text(cents)
        sales.get_by_label("Range").select_option("All time")
        expect(sales).to_contain_text("729 days")


def _count(ticket):
    yield Count((ticket["kind"],))
    yield Count((ticket["floor"],), row=("floors",))


def _facts(context):
    return {"first": 2019, "urgent_share": 1 / 3, "mean_hours": 200 / 3}


def _floor(context, floor):
    return {"tickets": context.row("floors")[(int(floor),)]}


def tickets(by_kind):
    views = {
        "kinds": by_kind,
        "facts": _facts,
        "floor:N": View(_floor, scopes=lambda context: context.row("floors")),
    }
    family = Family("tickets", footprint=["kind", "floor"], classify=_count, views=views)
    return Catalogue("desk", collection="tickets", tenant=Tenant("team"), families=[family])


@pytest.mark.parametrize("wrap", [int, lambda count: {"count": count}], ids=["plain", "nested"])
def test_a_category_named_unclassified_is_shown(database, uri, browser, wrap):
    catalogue = tickets(lambda context: {kind: wrap(n) for (kind,), n in context.row().items()})
    kinds = ["bug", "idea", "unclassified"] * 40
    prepare(database, catalogue, "t", [{"team": "t", "kind": it, "floor": 1} for it in kinds])
    with serving(uri, catalogue) as sidecar, visiting(browser, link(sidecar, "t")) as page:
        shown = card(page, "Tickets · kinds").locator("tbody tr, dl div")
        expect(shown).to_have_text(["bug40", "idea40", "unclassified40"])
        expect(page.get_by_text("fit no category")).to_have_count(0)

        database.tickets.insert_one({"team": "t"})
        expect(page.get_by_text("fit no category: at least 1.")).to_be_visible()
        expect(shown).to_have_text(["bug40", "idea40", "unclassified40"])


def test_numbers_are_written_and_ordered_as_people_expect(database, uri, browser):
    catalogue = tickets(lambda context: {kind: n for (kind,), n in context.row().items()})
    documents = [{"team": "t", "kind": "bug", "floor": it} for it in range(-2, 60)]
    prepare(database, catalogue, "t", [*documents, {"team": "t"}])
    with serving(uri, catalogue) as sidecar, visiting(browser, link(sidecar, "t")) as page:
        expect(card(page, "Tickets · facts").locator("dd")).to_have_text(["2019", "0.333", "66.67"])
        expect(page.get_by_text("fit no category: at least 1.")).to_be_visible()
        floors = card(page, "Tickets · floor")
        expect(column(floors, 1)).to_have_text([str(it) for it in range(-2, 23)])
        place = button(floors, "Next").bounding_box()["x"]
        for first in ("23", "48"):
            button(floors, "Next").click()
            expect(column(floors, 1).first).to_have_text(first)
            assert button(floors, "Next").bounding_box()["x"] == place
        floors.get_by_label("Filter rows").fill("59")
        eventually(lambda: column(floors, 1).all_text_contents() == ["59"])
