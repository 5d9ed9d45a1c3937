import shutil

import pytest
from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture
def launch_browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not installed")
    with sync_playwright() as playwright:
        yield lambda *options: playwright.chromium.launch(
            executable_path=chromium, args=[*OFFLINE, "--no-proxy-server", *options]
        )


@pytest.fixture
def browser(launch_browser):
    return launch_browser()
