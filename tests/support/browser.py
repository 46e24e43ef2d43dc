"""Headless Chromium and Firefox, from PATH, and the parts of a dashboard page."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.world import eventually

PHONE = {"width": 390, "height": 800}
DESKTOP = {"width": 1200, "height": 900}

_PROGRAMS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
_QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def launched(name):
    program = next(filter(None, map(shutil.which, _PROGRAMS[name])), None)
    if program is None:
        pytest.skip(f"{name} is not on PATH")
    expect.set_options(timeout=40_000)
    with sync_playwright() as playwright, TemporaryDirectory() as downloads:
        options = {"executable_path": program, "downloads_path": downloads}
        if name == "chromium":
            browser = playwright.chromium.launch(args=_QUIET, **options)
        else:
            # This channel drives an ordinary Firefox, over WebDriver BiDi.
            browser = playwright.firefox.launch(channel="moz-firefox", **options)
        browser.downloads = Path(downloads)
        with browser:
            yield browser


# Every test runs in Firefox with the slow ones, and a test with this mark always does.
in_every_browser = pytest.mark.parametrize("browser", list(_PROGRAMS), indirect=True)


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def browser(request):
    with launched(request.param) as browser:
        yield browser


def address(sidecar, **fragment):
    return f"{sidecar.address}/#{urlencode(fragment)}"


@contextmanager
def visiting(browser, link, viewport=PHONE, allow_errors=False):
    """Fails on a script error, a breach of the content policy or a request to another site."""
    with browser.new_context(locale="en-US", timezone_id="UTC", viewport=viewport) as context:
        page, faults = context.new_page(), []
        page.requests = []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda it: "Failed to load" in it.text or faults.append(it.text))
        response = page.goto(link)
        assert "default-src 'none'" in response.headers["content-security-policy"]
        yield page
        assert allow_errors or not faults
        for request in page.requests:
            url = request.url.partition("#")[0].removeprefix("blob:")
            assert url.startswith((link.partition("#")[0].rstrip("/"), "data:"))
            assert "eyJ" not in url


def figure(page, label):
    return page.locator(f"dt:text-is('{label}') + dd")


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True, level=2))


def badge(page):
    return page.locator("#badge")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def column(within, number):
    return within.locator(f"tbody td:nth-child({number})")


def charted(within):
    """The type of the first chart, and the values of each of its series."""
    return within.locator("tally-chart canvas").first.evaluate("""(canvas) => {
        const { config, data } = Chart.getChart(canvas);
        const along = config.type === "bar" ? "x" : "y";
        const series = data.datasets.map((it) => [it.label, it.data.map((point) => point[along])]);
        return [config.type, Object.fromEntries(series)];
    }""")


def download(page, label):
    """Watches the folder, since Firefox tells its driver nothing of a download from memory."""
    folder = page.context.browser.downloads
    before = set(folder.iterdir())
    button(page, label).click()

    def finished():
        page.wait_for_timeout(10)
        new = set(folder.iterdir()) - before
        is_partial = any(it.suffix in (".part", ".crdownload") for it in new)
        return not is_partial and b"".join(it.read_bytes() for it in new)

    return eventually(finished)


def is_in_view(locator):
    """Whole, and without scrolling sideways."""
    box = locator.bounding_box()
    return box["x"] >= 0 and box["x"] + box["width"] <= PHONE["width"]
