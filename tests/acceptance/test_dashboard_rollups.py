"""A rollup's page, in a browser."""

from datetime import datetime

import pytest
from bson import ObjectId
from playwright.sync_api import expect

from tests.support.browser import (
    address,
    badge,
    button,
    card,
    charted,
    column,
    download,
    figure,
    in_every_browser,
    visiting,
)
from tests.support.shop import MEASURES, order
from tests.support.sidecar import token

HOSTILE = '<img src=x onerror="document.title=1">'
NORTH = {"$match": {"shop": "north", "state": "paid"}}
PRODUCTS = [{"$group": {"_id": "$product", "fees": {"$sum": "$fee"}, **MEASURES}}]
IN_BERLIN = {"date": "$at", "timezone": "Europe/Berlin"}
SINCE_2026 = {"$match": {"at": {"$gte": datetime(2026, 3, 1), "$lt": datetime(2026, 4, 1)}}}
ROLLUPS = {
    "products": ("orders", [NORTH, *PRODUCTS, {"$sort": {"_id": -1}}], []),
    "summary": (
        "orders",
        [
            NORTH,
            {"$facet": {"all": [{"$count": "orders"}], "channels": [{"$sortByCount": "$channel"}]}},
        ],
        [],
    ),
    "days": (
        "visits",
        [SINCE_2026, {"$sortByCount": {"$dateToString": {**IN_BERLIN, "format": "%Y-%m-%d"}}}],
        ["user"],
    ),
    "months": (
        "visits",
        [
            {
                "$group": {
                    "_id": {"year": {"$year": "$at"}, "month": {"$month": "$at"}, "page": "$page"},
                    "visits": {"$sum": 1},
                }
            }
        ],
        [],
    ),
}
VISITOR = ObjectId()


@pytest.fixture(scope="module")
def link(shop):
    # The clocks in Berlin go forward on the 29th, whose last hour begins at 21:00 UTC.
    times = [(3, 28, 22), (3, 28, 23), (3, 29, 21), (3, 29, 22)]
    visits = [{"at": datetime(2026, *it), "page": HOSTILE, "user": VISITOR} for it in times]
    visits += [{"at": datetime(2026, 1, 5), "page": "home", "user": it} for it in range(300)]
    shop.database.visits.insert_many(visits)
    for name, definition in ROLLUPS.items():
        shop.admin.create_rollup(name, *definition)

    def to(rollup, shop_id="north", **view):
        signed = token(rollups=["sales", *ROLLUPS], shop_id=shop_id)
        return address(shop.sidecar, rollup=rollup, token=signed, **view)

    return to


@in_every_browser
def test_a_range_a_filter_and_an_order_survive_a_reload(link, browser):
    with visiting(browser, link("sales")) as page:
        expect(figure(page, "Revenue")).to_have_text("450")
        assert charted(page) == ["line", {"Revenue": [15] * 30}]
        expect(page.locator("tfoot td")).to_have_text(["Total", "450", "60", ""])
        expect(page.get_by_label("Channel").locator("option")).to_have_text(["All", "app", "web"])

        page.get_by_label("Range").select_option("Last 90 days")
        page.get_by_label("Channel").select_option("app")
        expect(figure(page, "Revenue")).to_have_text("200")
        page.locator(".tabs").get_by_text("Orders").click()
        expect(card(page, "Orders by day")).to_be_visible()
        button(page, "Day").click()
        button(page, "Next").click()
        days = column(page, 1).all_text_contents()

        page.reload()
        expect(column(page, 1)).to_have_text(days)
        expect(figure(page, "Revenue")).to_have_text("200")
        assert charted(page) == ["line", {"Orders": [1] * 40}]
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 390
        lines = download(page, "Download CSV").decode().splitlines()
        assert lines[0] == "_id,revenue,orders,average"
        assert [line.partition(",")[2] for line in lines[1:]] == ["5,1,5.0"] * 40


def test_an_order_appears_without_a_reload_and_an_empty_day_is_zero(shop, link, browser):
    own = browser.browser_type.name
    shop.database.orders.insert_one(order(own, ago=3))
    with visiting(browser, link("sales", own)) as page:
        expect(badge(page)).to_contain_text("Stored")
        shop.database.orders.insert_one(order(own, total=2.5))
        expect(figure(page, "Revenue")).to_have_text("12.5")
        assert charted(page)[1] == {"Revenue": [10, 0, 0, 2.5]}
        page.get_by_label("Range").select_option("Yesterday")
        expect(card(page, "No results")).to_be_visible()


def test_each_shape_gets_its_chart(link, browser):
    with visiting(browser, link("products")) as page:
        expect(page.locator("thead th")).to_have_text(
            ["Product", "Fees", "Revenue", "Orders", "Average"]
        )
        expect(page.locator("tfoot td")).to_have_text(["Total", "8", "600", "80", ""])
        button(page.locator("thead"), "Revenue").click()
        expect(column(page, 1)).to_have_text(["1", "2"])
        assert charted(page) == ["bar", {"Fees": [4, 4]}]

        page.get_by_role("link", name="Summary").click()
        expect(figure(page, "Orders")).to_have_text("80")
        assert charted(card(page, "Channels")) == ["bar", {"Count": [40, 40]}]

        page.get_by_role("link", name="Months").click()
        expect(page.locator("tbody tr")).to_have_text([f"Mar 2026{HOSTILE}4", "Jan 2026home300"])
        assert charted(page) == ["line", {HOSTILE: [0, 0, 4], "home": [300, 0, 0]}]
        ticks, points = page.locator("tally-chart canvas").evaluate("""(canvas) => {
            const { scales, data } = Chart.getChart(canvas);
            return [scales.x.ticks.map((it) => it.value), data.datasets[0].data.map((it) => it.x)];
        }""")
        assert ticks == points


def test_days_are_the_pipelines_own_and_many_values_are_typed(link, browser):
    with visiting(browser, link("days")) as page:
        # The last 30 days are empty.
        expect(page.get_by_label("Range")).to_have_value("all")
        page.get_by_label("User").press_sequentially(str(VISITOR))
        page.get_by_label("User").press("Enter")
        expect(figure(page, "Count")).to_have_text("4")
        for end in ("From", "To"):
            page.get_by_label(end, exact=True).fill("2026-03-29")
            expect(page.get_by_label("Range")).to_have_value("custom")
        expect(page.locator("tbody td")).to_have_text(["Mar 29, 2026", "2"])


def test_a_view_that_is_refused_keeps_its_controls(link, browser):
    with visiting(browser, link("sales", **{"by.channel": '={"$ne": 1}'})) as page:
        expect(page.get_by_text("takes plain values")).to_be_visible()
        page.get_by_label("Channel").select_option("web")
        expect(figure(page, "Revenue")).to_have_text("300")


def test_a_link_to_a_forbidden_rollup_leaves_the_others_open(link, browser):
    with visiting(browser, link("secret")) as page:
        expect(page.get_by_role("alert")).to_contain_text("There is no rollup “secret”")
        page.get_by_role("link", name="Products").click()
        expect(card(page, "Fees by product")).to_be_visible()
