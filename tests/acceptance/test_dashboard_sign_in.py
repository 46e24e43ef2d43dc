"""Ways into the dashboard: `truetally link`, the form, and what goes wrong with both."""

import time

import jwt
import pytest
from playwright.sync_api import expect

from tests.support.browser import address, button, card, download, figure, visiting
from tests.support.sidecar import SECRET, refusal, token


@pytest.fixture
def link(site, sidecar, monkeypatch):
    monkeypatch.setenv("TRUETALLY_JWT_SECRET", SECRET)
    monkeypatch.setenv("TRUETALLY_SIDECAR_ADDRESS", sidecar.address)
    return lambda *arguments, **options: site.cli_json("link", *arguments, **options)


def holding(signed):
    return {"Authorization": f"Bearer {signed['token']}"}


def sign_in(page, project=None, token=None):
    for label, text in (("Project id", project), ("Token", token)):
        if text is not None:
            page.get_by_label(label).fill(text)
    button(page, "Open").click()


def test_a_link_opens_a_project_that_an_import_created(site, browser, link, tmp_path):
    name = f"Études/{browser.browser_type.name} & co"
    (file := tmp_path / "search.ris").write_text("TY  - JOUR\nTI  - A study\nER  - \n")
    site.cli_json("import", name, file, "--create")
    with visiting(browser, link(name)["dashboard"]) as page:
        expect(figure(page, "Studies")).to_have_text("1")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        assert b"search-population" in download(page, "Download CSV")


def test_a_link_reads_one_project_and_changes_nothing(site, sidecar, link, project):
    other = site.add_project(f"{project}-other", enable=False)["_id"]
    signed = link(project, "--hours", 2)
    claims = jwt.decode(signed["token"], jwt.Key.load(SECRET, "HS256"))
    assert claims["exp"] == pytest.approx(time.time() + 7200, abs=600)
    headers = holding(signed)
    assert sidecar.query(project, headers=headers).status_code == 200
    assert sidecar.query(other, headers=headers).status_code == 404
    for route in ("rebuilds", "fences", "checkpoints"):
        assert refusal(sidecar.post(project, route, headers=headers))[0] == 404


def test_a_link_for_a_person_has_their_permissions(sidecar, link, project):
    scopes = sidecar.get(project, "scopes", headers=holding(link(project, "--as", "u2"))).json()
    assert not scopes["is_admin"]
    assert "membership:m1" not in {it["scope"] for it in scopes["selections"]}


def test_a_link_carries_the_claims_that_the_sidecar_requires(
    start_sidecar, link, project, monkeypatch
):
    settings = {"jwt_issuer": "shop", "jwt_audience": "statistics", "jwt_subject_claim": "uid"}
    for name, value in settings.items():
        monkeypatch.setenv(f"TRUETALLY_{name.upper()}", value)
    headers = holding(link(project, "--as", "u1"))
    assert start_sidecar().query(project, headers=headers).status_code == 200


def test_no_link_is_printed_that_would_be_refused(site, link, project, monkeypatch):
    assert "There is no project" in link("nowhere", exit_code=1)["message"]
    assert "may not read" in link(project, "--as", "stranger", exit_code=1)["message"]
    assert site.cli("link", project, "--address", "example.org").exit_code == 2
    assert site.cli("link", project, "--hours", "nan").exit_code == 2
    monkeypatch.delenv("TRUETALLY_JWT_SECRET")
    assert "TRUETALLY_JWT_SECRET" in link(project, exit_code=1)["message"]


def test_what_is_pasted_is_trimmed_or_explained(sidecar, browser, project):
    good = token()
    with visiting(browser, address(sidecar, project=project, token=token(exp=1))) as page:
        expect(page.get_by_role("alert")).to_contain_text("expired")
        sign_in(page, token=f"{good[:40]}…{good[-40:]}")
        expect(page.get_by_role("alert")).to_contain_text("holds the character “…”")
        sign_in(page, f" {project}\u00a0 ", f"Bearer “{good[:50]}\u200b {good[50:]}” ")
        expect(figure(page, "Studies")).to_have_text("10")


def test_an_id_that_really_ends_in_a_space_opens(site, sidecar, browser, project):
    site.add_project(f"{project} ", studies=3, enable=False)
    with visiting(browser, address(sidecar, project=f"{project} ", token=token())) as page:
        expect(figure(page, "Studies")).to_have_text("3")


def test_a_bad_link_does_not_cost_the_good_token(sidecar, browser, project):
    with visiting(browser, address(sidecar, project=project, token=token("u2"))) as page:
        expect(card(page, "Screening")).to_be_visible()
        for fields, explanation in (
            ({"project": "forbidden"}, "There is no project “forbidden” that this token may read"),
            ({"project": project, "token": token("stranger")}, "There is no project"),
            ({"project": project, "token": token(exp=1)}, "expired"),
            ({"project": project, "token": "eyJ\u2014x"}, "holds the character"),
        ):
            page.evaluate("(link) => void location.assign(link)", address(sidecar, **fields))
            expect(page.get_by_role("alert")).to_contain_text(explanation)
            sign_in(page, project)
            expect(card(page, "Screening")).to_be_visible()

        button(page, "Sign out").click()
        page.reload()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.evaluate("() => sessionStorage.length") == 0
