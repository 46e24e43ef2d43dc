import copy
import re
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from bson import ObjectId
from playwright.sync_api import expect

from examples.orders import ORDERS
from tests.support.browser import chromium
from tests.support.sidecar import ROOT, SECRET, bearer, token
from tests.support.world import vote
from truetally.projector import Admin
from truetally.reader.sidecar import Sidecar, SidecarSettings, server

HOSTILE = '<img src=x onerror="document.title=1"></h1><script>alert(1)</script>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def visiting(browser, sidecar, **fragment):
    """Fails on a script error, a breach of the content policy or a request to another site."""
    with browser.new_context(locale="en-US", viewport={"width": 390, "height": 800}) as context:
        page, faults = context.new_page(), []
        page.requests = []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Failed to load" in it.text or faults.append(it.text))
        response = page.goto(f"{sidecar.address}/#{urlencode(fragment)}")
        assert "default-src 'none'" in response.headers["content-security-policy"]
        yield page
        assert not faults
        for request in page.requests:
            assert request.url.startswith(sidecar.address)
            assert "eyJ" not in request.url


def figure(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def test_a_vote_appears_without_a_reload_and_names_stay_text(site, sidecar, browser, project):
    names = ("name", "members.0.name", "stages.0.name", "searches.0.name")
    site.projects.update_one({"_id": project}, {"$set": dict.fromkeys(names, HOSTILE)})
    with visiting(browser, sidecar, project=project, token=token()) as page:
        expect(figure(page, "Votes cast")).to_have_text("0")
        expect(page.locator("#badge")).to_contain_text("Stored · as of")
        site.raw_vote(f"{project}-0")
        expect(figure(page, "Votes cast")).to_have_text("1")
        assert [it.resource_type for it in page.requests].count("document") == 1
        assert "token" not in page.url
        assert page.get_by_text(HOSTILE, exact=True).count() == 5
        assert page.locator("main img, main script, h1 *").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390

        with page.expect_download() as download:
            page.get_by_text("Download CSV").click()
        assert "project-screening" in Path(download.value.path()).read_text()
        site.admin.disable(project)
        expect(page.locator("#badge")).to_contain_text("Live (NotEnabled)")


def test_a_reviewer_signs_in_sees_only_their_row_and_is_shut_out(site, sidecar, browser, project):
    with visiting(browser, sidecar, project=project, token=token(exp=1)) as page:
        expect(page.get_by_role("alert")).to_contain_text("expired")
        page.get_by_label("Token").fill(token("u2"))
        page.get_by_role("button", name="Open").click()
        expect(card(page, "Screening by member").locator("tbody tr")).to_have_count(1)
        expect(page.get_by_text("Download CSV")).to_be_hidden()
        site.projects.update_one({"_id": project}, {"$set": {"visibility.screening": "admins"}})
        expect(card(page, "Screening")).to_have_count(0)
        site.projects.update_one({"_id": project}, {"$pull": {"members": {"id": "m2"}}})
        expect(page.get_by_label("Token")).to_be_visible()
        expect(page.locator("main")).to_be_empty()


def test_two_hundred_members_are_ranked(site, sidecar, browser, project):
    members = [{"id": f"m{number}"} for number in range(5, 201)]
    site.projects.update_one({"_id": project}, {"$push": {"members": {"$each": members}}})
    site.studies.update_many(
        {"project_id": project}, {"$push": {"screenings": vote("m200", "include")}}
    )
    with visiting(browser, sidecar, project=project, token=token()) as page:
        rows = card(page, "Screening by member").locator("tbody tr")
        expect(rows).to_have_count(200)
        expect(rows.first.locator("td")).to_have_text(["m200", "", "10", "0"])


def test_no_line_crosses_a_gap(sidecar, browser):
    with visiting(browser, sidecar) as page:
        drawn = page.evaluate("""async () => {
            const ui = await import("./static/ui.js");
            const point = (day) => ({ time: day * 86400000, values: day === 6 ? null : { day } });
            const series = { label: "day", tone: "blue", value: (it) => it.day };
            const [chart] = ui.timeline([0, 1, 5, 6, 7, 8].map(point), [series]);
            const starts = (kind, name) =>
                [...chart.querySelectorAll(kind)].map((it) => it.getAttribute(name));
            return [starts(".trend", "x1"), starts(".gap", "x")];
        }""")
    assert drawn == [["0%", "87.5%"], ["12.5%", "62.5%", "75%"]]


def test_another_catalogue_gets_plain_tables_across_a_restart(
    database, uri, start_sidecar, browser
):
    shop = ObjectId()

    def order(cents):
        placed = {"state": HOSTILE, "placed": datetime(2026, 3, 1), "total": {"cents": cents}}
        database.orders.insert_one({"shop": {"ref": shop}, **placed})

    admin = Admin(database, ORDERS)
    admin.init()
    order(2**60)
    admin.enable(shop)
    sidecar = start_sidecar("--catalogue", "examples.orders:ORDERS", uri=uri)
    assert sidecar.get(str(shop), "scopes", headers=bearer(tenant="another")).status_code == 404
    with visiting(browser, sidecar, project=shop, token=token(tenant=str(shop))) as page:
        cells = card(page, "sales · shop").locator("td")
        expect(cells).to_contain_text([HOSTILE, "1", f"{2**60:,}"])
        expect(card(page, "sales · day")).to_contain_text("2026-03-01")
        assert sidecar.stop() == 0
        expect(page.locator("#badge")).to_contain_text("reconnecting")
        order(1)
        sidecar.start()
        expect(cells).to_contain_text([HOSTILE, "2", f"{2**60 + 1:,}"])
        streams = [it for it in page.requests if it.url.endswith("/events")]
        assert streams[-1].headers["last-event-id"]


def test_the_documented_page_of_ones_own_is_drawn(database, uri, browser, tmp_path):
    catalogue, shop = copy.copy(ORDERS), ObjectId()
    catalogue.page = tmp_path / "page.js"
    manual = (ROOT / "docs" / "dashboard.md").read_text()
    catalogue.page.write_text(re.search(r"```js\n(.*?)```", manual, re.DOTALL)[1])
    Admin(database, catalogue).init()
    paid = {"state": "paid", "placed": datetime(2026, 3, 1), "total": {"cents": 1}}
    database.orders.insert_one({"shop": {"ref": shop}, **paid})
    application = Sidecar(uri, catalogue, settings=SidecarSettings(jwt_secret=SECRET))
    with server.listen("127.0.0.1", 0) as listener, server.running(application, listener):
        sidecar = SimpleNamespace(address=server.address_of(listener).rstrip("/"))
        with visiting(browser, sidecar, project=shop, token=token(tenant=str(shop))) as page:
            expect(figure(page, "Paid orders")).to_have_text("1")
            expect(card(page, "Over time")).to_contain_text("No checkpoint has been taken yet.")
