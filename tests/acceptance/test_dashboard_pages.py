"""A catalogue's own page."""

import copy
import re
from datetime import datetime

import pytest
from bson import ObjectId
from playwright.sync_api import expect

from examples.orders import ORDERS
from tests.support.browser import address, button, card, figure, in_every_browser, visiting
from tests.support.sidecar import ROOT, serving, token
from truetally.projector import Admin

SHOP = ObjectId()
SALES = 'const [sales] = await query([{ metric: "sales", scope: "shop" }]);'

# The source, and the line and the words of its message.
FAULTS = [
    ("// A page.\nexport default function draw() {\n  return [1 2];\n}", 3, "SyntaxError"),
    ('\nimport { x } from "./helpers.js";\nexport default () => [];', 2, '"./helpers.js" cannot'),
    ('import {\n  x,\n} from "d3";\nexport default () => [];', 3, '"d3" cannot be imported'),
    ('\nimport { nothing } from "./ui.js";\nexport default () => [];', 2, "nothing"),
    ("\n\nexport default function draw({ ui }) {\n  ui.note('x');\n}", 3, "returned nothing"),
    ("export function draw() {\n  return [];\n}", 1, "as its default"),
    ("const a = 1;\nmissing();\nexport default () => [];", 2, "missing is not defined"),
    ("export default ({ ui }) => {\n\n\n  return ui.figures(null);\n};", 4, "TypeError"),
    ("\nexport default () => [Promise.resolve()];", 2, "Await it"),
]

CONTROLS = f"""
export default async function draw({{ query, ui, state, redraw }}) {{
  {SALES}
  const orders = sales.values.paid.orders;
  const canvas = ui.element("canvas", {{ width: 10, height: 10 }});
  canvas.getContext("2d").fillRect(0, 0, orders, 1);
  const choose = () => ((state.unit = list.value), redraw());
  const options = ["orders", "revenue_cents"].map((it) => ui.element("option", {{}}, it));
  const list = ui.element("select", {{ value: state.unit, onchange: choose }}, options);
  const own = Object.assign(document.createElement("button"), {{ textContent: "Tell" }});
  own.addEventListener("click", () => (own.textContent = `Told ${{orders}}`));
  const broken = ui.element("button", {{ onclick: () => state.no.such }}, "Break");
  const shown = ui.figures([["Shown", sales.values.paid[state.unit ?? "orders"]]]);
  return ui.card("Own", canvas, list, own, broken, ui.element("input"), shown);
}}
"""


@pytest.fixture
def shop(database, uri, tmp_path):
    """A sidecar whose page is the file `shop.page`."""
    catalogue = copy.copy(ORDERS)
    catalogue.page = tmp_path / "my shop.js"
    catalogue.page.touch()
    Admin(database, catalogue).init()
    paid = {"state": "paid", "placed": datetime(2026, 3, 1), "total": {"cents": 7}}
    with serving(uri, catalogue) as shop:
        shop.page = catalogue.page
        shop.link = address(shop, project=SHOP, token=token(tenant=str(SHOP)))
        shop.sell = lambda: database.orders.insert_one({"shop": {"ref": SHOP}, **paid})
        shop.sell()
        yield shop


def test_the_documented_page_is_drawn(shop, browser):
    manual = "".join(it.read_text() for it in sorted((ROOT / "docs").rglob("*.md")))
    shop.page.write_text(re.search(r"```js\n(export default.*?)```", manual, re.DOTALL)[1])
    with visiting(browser, shop.link) as page:
        expect(figure(page, "Paid orders")).to_have_text("1")
        expect(card(page, "Over time")).to_contain_text("No checkpoint has been taken yet.")


@in_every_browser
def test_a_fault_is_told_with_its_file_and_line(shop, browser):
    with visiting(browser, shop.link, allow_errors=True) as page:
        for source, line, words in FAULTS:
            shop.page.write_text(source)
            page.reload()
            expect(page.get_by_role("alert")).to_contain_text(words)
            expect(page.get_by_role("alert")).to_contain_text(f"my shop.js, line {line}: ")


@in_every_browser
def test_canvases_and_handlers_follow_each_drawing(shop, browser):
    shop.page.write_text(CONTROLS)
    painted = """(canvas) =>
        canvas.getContext("2d").getImageData(0, 0, 10, 1).data.filter(Boolean).length"""
    with visiting(browser, shop.link, allow_errors=True) as page:
        page.locator("main input").press_sequentially("half a wo")
        shop.sell()
        expect(figure(page, "Shown")).to_have_text("2")
        assert page.locator("canvas").evaluate(painted) == 2
        page.keyboard.type("rd")
        expect(page.locator("main input")).to_have_value("half a word")

        button(page, "Tell").click()
        expect(button(page, "Told 2")).to_be_visible()
        for unit, shown in (("revenue_cents", "14"), ("orders", "2")):
            page.locator("select").select_option(unit)
            expect(figure(page, "Shown")).to_have_text(shown)
        expect(page.get_by_role("alert")).to_have_count(0)
        button(page, "Break").click()
        expect(page.get_by_role("alert")).to_contain_text("my shop.js, line 12: TypeError")
