"""The manual's nginx configuration, with the event stream and the dashboard behind it."""

import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import address, badge, figure, visiting
from tests.support.nginx import nginx
from tests.support.sidecar import ROOT, bearer, frames_of, route, token


@pytest.fixture
def proxied(start_sidecar, tmp_path):
    sidecar = start_sidecar()
    manual = "".join(it.read_text() for it in (ROOT / "docs").rglob("*.md"))
    location = re.search(r"```nginx\n(.*?)```", manual, re.DOTALL)[1]
    with nginx(tmp_path, location.replace("http://127.0.0.1:8080", sidecar.address)) as front:
        yield SimpleNamespace(address=f"{front.address}/statistics", sidecar=sidecar)


def test_events_are_not_held_back_and_an_id_keeps_its_slash(site, proxied):
    project = site.add_project("team/é 1", studies=1)["_id"]
    with (
        httpx.Client(headers=bearer(), timeout=60, trust_env=False) as http,
        http.stream("GET", proxied.address + route(project, "events")) as response,
    ):
        frames = frames_of(response)
        first = next(frames)["id"]
        site.raw_vote(f"{project}-0")
        heard = next(it for it in frames if it["data"]["family"] == "project-screening")
    assert heard["id"] > first


def test_the_dashboard_follows_a_sidecar_that_restarts_behind_it(site, proxied, browser, project):
    with visiting(browser, address(proxied, project=project, token=token())) as page:
        expect(badge(page)).to_contain_text("Stored")
        site.raw_vote(f"{project}-0")
        expect(figure(page, "Votes cast")).to_have_text("1")
        proxied.sidecar.stop()
        expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached.")
        site.raw_vote(f"{project}-1")
        proxied.sidecar.start()
        expect(figure(page, "Votes cast")).to_have_text("2")
        expect(badge(page)).to_contain_text("Stored")
