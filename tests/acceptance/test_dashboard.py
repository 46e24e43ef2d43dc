"""A review's dashboard, in a browser."""

import codecs

from playwright.sync_api import expect

from tests.support.browser import (
    DESKTOP,
    address,
    badge,
    button,
    card,
    charted,
    column,
    download,
    figure,
    is_in_view,
    visiting,
)
from tests.support.sidecar import bearer, token
from tests.support.world import vote

HOSTILE = '<img src=x onerror="document.title=1"></h1><script>alert(1)</script>'
SESSION = {"id": "a", "member_id": "m2", "stage_id": "s1", "status": "completed"}


def change(site, project, **fields):
    site.projects.update_one({"_id": project}, {"$set": fields})


def test_a_vote_appears_without_a_reload_and_names_stay_text(site, sidecar, browser, project):
    names = ("name", "members.0.name", "stages.0.name", "searches.0.name")
    change(site, project, **dict.fromkeys(names, HOSTILE))
    with visiting(browser, address(sidecar, project=project, token=token())) as page:
        expect(figure(page, "Votes cast")).to_have_text("0")
        expect(badge(page)).to_contain_text("Stored · as of")
        page.evaluate("() => (window.isSameDocument = true)")
        site.raw_vote(f"{project}-0")
        expect(figure(page, "Votes cast")).to_have_text("1")
        assert page.evaluate("() => window.isSameDocument")
        assert "token" not in page.evaluate("() => location.href")
        assert page.get_by_text(HOSTILE, exact=True).count() == 6
        assert page.locator("main img, main script, h1 *").count() == 0
        assert page.evaluate("() => document.documentElement.scrollWidth") <= 390

        site.admin.disable(project)
        expect(badge(page)).to_contain_text("Counted live (not stored yet) · as of")


def test_a_reviewer_sees_only_their_row_and_is_shut_out(site, sidecar, browser, project):
    with visiting(browser, address(sidecar, project=project, token=token("u2"))) as page:
        expect(card(page, "Screening by member").locator("tbody tr")).to_have_count(1)
        expect(page.get_by_text("Download CSV")).to_be_hidden()
        change(site, project, **{"visibility.screening": "admins"})
        expect(card(page, "Screening")).to_have_count(0)
        site.projects.update_one({"_id": project}, {"$pull": {"members": {"id": "m2"}}})
        expect(page.get_by_label("Token")).to_be_visible()
        expect(page.locator("main")).to_be_empty()


def test_two_hundred_members_are_counted_ranked_and_filtered(site, sidecar, browser, project):
    members = [{"id": f"m{number}", "name": f"Zoë {number}"} for number in range(5, 201)]
    site.projects.update_one({"_id": project}, {"$push": {"members": {"$each": members}}})
    site.studies.update_many(
        {"project_id": project}, {"$push": {"screenings": vote("m200", "include")}}
    )
    with visiting(browser, address(sidecar, project=project, token=token()), DESKTOP) as page:
        board = card(page, "Screening by member")
        expect(board).to_contain_text("200 members")
        expect(board.locator("tbody tr").first.locator("td")).to_have_text(
            ["Zoë 200", "", "10", "0"]
        )
        table, whole = board.locator("table").bounding_box(), board.bounding_box()
        assert whole["y"] + whole["height"] - table["y"] - table["height"] < 80

        board.get_by_label("Filter members").press_sequentially("zoe 17")
        expect(board).to_contain_text("11 of 200 members")
        site.raw_vote(f"{project}-0", "m171", "exclude")
        expect(board.locator("tbody tr").first.locator("td")).to_have_text(
            ["Zoë 171", "", "0", "1"]
        )
        page.keyboard.type("1")
        expect(column(board, 1)).to_have_text(["Zoë 171"])


def test_long_names_leave_their_numbers_in_view_on_a_phone(site, sidecar, browser, project):
    long = {
        "members.0.name": "maximiliana.featherstonehaugh.cholmondeley@neuroscience.example.ac.uk",
        "searches.0.name": "pubmed_stroke_preclinical_search_2026_03_01_deduplicated_final_v2.ris",
    }
    change(site, project, **long)
    with visiting(browser, address(sidecar, project=project, token=token())) as page:
        for title in ("Screening by member", "Annotation by member", "Searches"):
            cells = card(page, title).locator("tbody tr").first.locator("td:visible")
            expect(cells.first).to_have_text(
                long["searches.0.name" if title == "Searches" else "members.0.name"]
            )
            assert all(map(is_in_view, cells.all()))


def test_a_screening_only_stage_has_no_annotation_figures(site, sidecar, browser, project):
    stages = [{"id": "s0", "name": "Abstracts", "mode": "screening"}, {"id": "s1", "name": "Data"}]
    change(site, project, stages=stages)
    site.studies.update_one({"_id": f"{project}-0"}, {"$push": {"sessions": SESSION}})
    with visiting(browser, address(sidecar, project=project, token=token())) as page:
        screening, data = (card(page, "Stages").locator(".stack").nth(it) for it in (0, 1))
        expect(data).to_contain_text("0% annotated")
        expect(screening).to_contain_text("Abstracts")
        expect(screening).not_to_contain_text("%")
        expect(card(page, "Annotation by member")).to_contain_text("Data")
        expect(card(page, "Annotation by member")).not_to_contain_text("Abstracts")


def test_a_member_without_stage_totals_sees_stage_names(site, sidecar, browser, project):
    stages = [{"id": "s1", "name": "Design"}, {"id": "s2", "name": "Outcomes"}]
    change(site, project, stages=stages, visibility={"annotation": "admins", "export": "members"})
    with visiting(browser, address(sidecar, project=project, token=token("u2"))) as page:
        board = card(page, "Annotation by member")
        expect(board.locator(".tabs button")).to_have_text(["Design", "Outcomes"])
        expect(card(page, "Stages")).to_have_count(0)
        assert b"m2 / Outcomes" in download(page, "Download CSV")


def test_the_owner_is_told_which_setting_is_wrong(site, sidecar, browser, project):
    change(site, project, screening={"min_votes": "2"})
    with visiting(browser, address(sidecar, project=project, token=token())) as page:
        expect(page.get_by_role("alert")).to_contain_text("screening.min_votes must be")
        change(site, project, screening={"min_votes": 2})
        expect(figure(page, "Studies")).to_have_text("10")

        change(site, project, **{"stages.0.mode": "al"})
        expect(page.get_by_role("alert")).to_contain_text("stages['s1'].mode")
        change(site, project, **{"stages.0.mode": "both", "screening.min_votes": 0})
        expect(page.get_by_role("alert")).to_contain_text("screening.min_votes")
        change(site, project, screening=None)
        expect(badge(page)).to_contain_text("Stored")


def test_faulty_settings_are_explained_to_admins_and_hidden_from_strangers(site, sidecar, project):
    def told(subject):
        answer = sidecar.query(project, headers=bearer(subject))
        return answer.status_code, "min_votes" in answer.text

    change(site, project, screening={"min_votes": "2"}, searches="none")
    assert [told(it) for it in ("u1", "u2", "u9")] == [(500, True), (500, False), (404, False)]
    change(site, project, deleted_at=1)
    assert told("u1") == (404, False)


def test_a_failed_download_is_explained_until_one_succeeds(site, start_sidecar, browser, project):
    # Too small for an export of this many members.
    sidecar = start_sidecar(max_checkpoint_bytes=20_000)
    members = [{"id": f"m{number}"} for number in range(5, 150)]
    site.projects.update_one({"_id": project}, {"$push": {"members": {"$each": members}}})
    with visiting(browser, address(sidecar, project=project, token=token())) as page:
        button(page, "Download CSV").click()
        expect(page.get_by_role("alert")).to_contain_text("The download failed.")
        change(
            site,
            project,
            members=[{"id": "m1", "investigator_id": "u1", "role": "owner", "name": "Zoë"}],
        )
        expect(column(card(page, "Screening by member"), 1)).to_have_text(["Zoë"])
        expect(page.get_by_role("alert")).to_be_visible()

        content = download(page, "Download CSV")
        expect(page.get_by_role("alert")).to_have_count(0)
        assert content.startswith(codecs.BOM_UTF8 + b"project,")
        assert ",Zoë," in content.decode()


def test_no_line_crosses_a_gap(sidecar, browser):
    with visiting(browser, address(sidecar)) as page:
        page.evaluate("""async () => {
            const ui = await import(new URL("static/ui.js", location.href));
            const point = (day) => ({ time: day * 86400000, values: day === 6 ? null : { day } });
            const series = { label: "day", tone: "blue", value: (it) => it.day };
            document.body.append(ui.timeline([0, 1, 5, 6, 7, 8].map(point), [series])[0]);
        }""")
        assert charted(page) == ["line", {"day": [0, 1, None, 5, None, 7, 8]}]
