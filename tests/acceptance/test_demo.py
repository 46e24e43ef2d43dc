import json
import re
import signal
import subprocess
from datetime import UTC, datetime

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import badge, card, figure, visiting
from tests.support.sidecar import SCREENING, route
from tests.support.world import eventually
from truetally.cli import demo
from truetally.core.errors import UnreadableFile
from truetally.review import sample

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_the_demo_works_on_its_own_project_and_carries_on_later(world):
    world.add_project("truetally-demo", studies=3, enable=False)
    own = {"project_id": "truetally-demo"}
    before, began = world.studies.find(own).sort("_id").to_list(), datetime.now(UTC)
    process = world.spawn("demo", "--json", "--orders", 0, **PIPES)
    shown = json.loads(process.stdout.readline())
    assert shown["project"] == "truetally-demo-2"
    assert shown["dashboard"].startswith("http://127.0.0.1:")

    headers = {"Authorization": f"Bearer {shown['token']}"}
    with httpx.Client(
        base_url=shown["address"], headers=headers, trust_env=False, timeout=60
    ) as http:

        def ask(rest, project=shown["project"]):
            return http.post(route(project, rest), json=SCREENING).json()

        first = ask("current/query")
        assert first["read_source"] == "Materialized"
        eventually(lambda: ask("current/query")["blocks"] != first["blocks"])
        checkpoints = eventually(lambda: ask("history/query")["items"])
        assert all(datetime.fromisoformat(it["observed_at"]) > began for it in checkpoints)
        assert ask("current/query", "truetally-demo")["error"] == "StatisticsUnavailable"
        with http.stream("GET", route(shown["project"], "events")):
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
    assert "Traceback" not in process.stderr.read()
    assert "screening-submitted" in {
        it["reason"] for it in world.admin.ledger(shown["project"], 999)
    }

    again = world.spawn("demo", "--seconds", 0.2, "--orders", 0, **PIPES)
    assert "#project=truetally-demo-2&token=" in again.communicate(timeout=120)[0]
    assert again.returncode == 0
    assert world.studies.find(own).sort("_id").to_list() == before
    assert world.studies.count_documents({}) == 3 + demo.STUDIES


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_the_demo_shows_a_shop_beside_its_live_times_and_spares_what_is_not_its_own(world, browser):
    theirs = {"_id": 1, "total": 5}
    world.database.demo_orders.insert_one(theirs)
    world.admin.create_rollup("sales", "demo_orders", [{"$count": "n"}])
    process = world.spawn("demo", "--json", "--orders", 600, **PIPES)
    shown = json.loads(process.stdout.readline())
    assert [it["rollup"] for it in shown["rollups"]] == ["sales-2", "top-products", "orders"]

    with visiting(browser, shown["shop"]) as page:
        expect(page.locator(".timing")).to_have_text(
            re.compile(r"Answered in [\d.,]+ ms · the live pipeline takes [\d.,]+ ms")
        )
        expect(badge(page)).to_contain_text("Stored")
        expect(figure(page, "Orders")).not_to_have_text(figure(page, "Orders").text_content())
        for link, title in (
            ("Top products", "Revenue by product"),
            ("Orders", "By country"),
            ("Generated review", "Screening"),
        ):
            page.get_by_role("link", name=link).click()
            expect(card(page, title)).to_be_visible()
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0
    assert world.database.demo_orders.find().to_list() == [theirs]
    assert world.reader.aggregate("demo_orders", [{"$count": "n"}]).rollup == "sales"


def test_an_exports_own_verdicts_stand(world, shared_data):
    process = world.spawn(
        "demo", shared_data / "syrf-screening-2021.csv", "--json", "--seconds", 1, **PIPES
    )
    project = json.loads(process.communicate(timeout=120)[0])["project"]
    assert process.returncode == 0
    values = world.check(project, SCREENING["selections"]).blocks[0].values
    assert (values["included"], values["excluded"]) == (54, 46)
    assert world.studies.count_documents({"sessions.member_id": {"$in": list(sample.REVIEWERS)}})


def test_a_file_that_is_no_export_leaves_no_project(world, tmp_path):
    (file := tmp_path / "notes.txt").write_text("Remember the milk.\n")
    with pytest.raises(UnreadableFile):
        demo.DemoProject(world.hook, file).prepare()
    assert world.projects.count_documents({}) == 0


def test_simulated_reviewers_get_new_studies_when_they_run_out(world, monkeypatch):
    monkeypatch.setattr(demo, "STUDIES", 2)
    monkeypatch.setattr(demo, "_PAUSE_SECONDS", 0)
    project = demo.DemoProject(world.hook, None)
    project.prepare()
    eventually(lambda: project.simulate(0.1) and world.studies.count_documents({}) > 2)
    world.check(project.id)
