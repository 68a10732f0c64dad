import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.tools.report.folders import write_data, write_run

_OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on PATH; on Debian, `apt-get install chromium`."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)


@pytest.fixture
def visit(browser):
    """Opens a page. It must then log no error, and ask for nothing but files under its own folder."""
    page, faults = browser.new_page(), []
    page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
    page.on("pageerror", lambda error: faults.append(error))

    def open_page(path, *, alone=False):
        allowed = ("data:", path.as_uri() if alone else path.parent.as_uri())
        page.on("request", lambda request: None if request.url.startswith(allowed) else faults.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert faults == []


@pytest.fixture(scope="session")
def recipe(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def run(tmp_path, recipe):
    return write_run(tmp_path / "walk", recipe)
