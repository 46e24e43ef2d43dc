"""The manual's examples run and print what it shows, and its reference tables are complete."""

import re

import pytest

from tests.support.manual import ROOT, Step, follow, steps_of
from truetally.cli.main import COMMANDS
from truetally.core import errors
from truetally.core.lifecycle import FallbackReason
from truetally.store.config import Config

PAGES = {it.stem: it for it in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
# Their commands run the tests and the benchmarks.
FOR_DEVELOPERS = {"testing", "performance"}
WITH_RANDOM_FIGURES = {
    "README",
    "tutorial",
    "fastapi",
    "django",
    "node",
    "rollups",
    "your-own-catalogue",
}
AFTER_THE_REVIEW_TUTORIAL = {
    "history",
    "switches",
    "operations",
    "notifications",
    "http",
    "dashboard",
}

CONNECTED = """
import os
from pymongo import MongoClient
from truetally.projector import Admin
from truetally.reader import SYSTEM, Reader
from truetally.review import CATALOGUE
uri = os.environ["TRUETALLY_URI"]
client = MongoClient(uri)
database = client.get_default_database()
"""
INITIALISED = CONNECTED + "Admin(database, CATALOGUE).init()\n"
PARCELS = """
from truetally.core import Catalogue, Count, Family, Tenant
weight = Family("weight", classify=lambda it: [Count(())], views={"all": lambda it: {}})
CATALOGUE = Catalogue(
    "parcels", collection="parcels", tenant=Tenant("depot"), partition="load", families=[weight]
)
Admin(database, CATALOGUE).init()
parcels = [{"state": "held"}, {"state": "lost"}]
convert_some, save_new_unit, send_email = (lambda *session: 0,) * 3
"""
# What a reference page's Python takes for granted.
PREAMBLES = {
    "catalogue": INITIALISED,
    "errors": INITIALISED,
    "history": CONNECTED,
    "notifications": CONNECTED,
    "operations": CONNECTED + PARCELS,
}


def page(name):
    return PAGES[name].read_text()


@pytest.mark.parametrize(
    "name", [it for it in PAGES if it not in FOR_DEVELOPERS and steps_of(page(it))]
)
def test_a_page_can_be_followed(name, uri, tmp_path):
    steps = steps_of(page(name), PREAMBLES.get(name, ""))
    if name in AFTER_THE_REVIEW_TUTORIAL:
        steps = steps_of(page("review-tutorial").split("\n## 2.")[0]) + steps
    follow(steps, uri, tmp_path, has_random_figures=name in WITH_RANDOM_FIGURES)


@pytest.mark.parametrize(
    "step", [Step("false | cat"), Step("echo 2", ["3"]), Step("echo a; echo b", ["b", "a"])]
)
def test_a_wrong_example_is_caught(step, uri, tmp_path):
    with pytest.raises(AssertionError):
        follow([step], uri, tmp_path)


@pytest.mark.parametrize(
    ("name", "example"), [("your-own-catalogue", "orders.py"), ("tutorial", "rollups/sales.js")]
)
def test_a_page_quotes_its_example_as_it_is(name, example):
    code = (ROOT / "examples" / example).read_text()
    assert re.sub(r"^//.*\n", "", code) in page(name)


def test_every_error_and_fallback_reason_is_listed():
    reference = page("errors")
    for error in errors.TruetallyError.__subclasses__():
        assert f"| `{error.__name__}` | {error.http_status} |" in reference
    assert [reason for reason in FallbackReason if f"`{reason}`" not in reference] == []


def test_every_setting_and_command_is_listed():
    assert [name for name in Config.model_fields if f"`{name}`" not in page("configuration")] == []
    assert [name for name in COMMANDS if f"`{name}" not in page("cli")] == []


def anchors(path):
    headings = re.findall(r"(?m)^#+ (.+)", path.read_text())
    return {re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page(name)):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    table = page("README").split("## Manual")[1]
    assert [name for name in PAGES if f"(docs/{name}.md)" not in table] == ["README"]
