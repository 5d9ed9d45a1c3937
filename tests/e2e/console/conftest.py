import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def sign_in(browser):
    """Opens the console, and checks afterwards that no page broke or reached elsewhere."""
    faults = []

    def open_console(box, **settings):
        page = browser.new_page(**settings)
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.startswith(box.console) or faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(box.cli("console", "--no-open").strip())
        return page

    yield open_console
    assert faults == []
