import os
from itertools import product
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.console import Site
from tests.support.world import directory_in_memory

SCREENS = {"desk": {"width": 1120, "height": 800}, "phone": {"width": 360, "height": 740}}
OFF_THE_SCREEN = """() => [...document.querySelectorAll("main, main :is(a, button, input, table)")]
    .filter((one) => one.getBoundingClientRect().right > innerWidth).map((one) => one.outerHTML)"""

expect.set_options(timeout=40_000)  # a slow refresh is followed by a long rest


@pytest.fixture
def make_site():
    sites = []
    with directory_in_memory() as directory:

        def make(**settings):
            sites.append(Site(Path(directory), **settings))
            return sites[0]

        yield make
        for site in sites:
            site.close()


@pytest.fixture
def site(make_site):
    """An app with two versions, and one instance that has never started."""
    site = make_site()
    site.world.copy_the_box_hourly()
    site.world.release("v1")
    site.world.release("v2")
    site.world.add()
    return site


@pytest.fixture
def sign_in(browser):
    """Opens the console, and checks afterwards that no page broke or reached elsewhere."""
    faults, context = [], browser.new_context(viewport=SCREENS["desk"])

    def open_console(box):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda r: r.url.startswith(box.console) or faults.append(r.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(box.link() if isinstance(box, Site) else box.cli("console", "--no-open").strip())
        return page

    yield open_console
    assert faults == []


@pytest.fixture
def look():
    """Checks a page at both widths and in both themes. SCREENSHOTS names a directory for it."""

    def look_at(page, name):
        page.wait_for_load_state()
        backgrounds = set()
        for screen, scheme in product(("phone", "desk"), ("dark", "light")):
            page.set_viewport_size(SCREENS[screen])
            page.emulate_media(color_scheme=scheme)
            assert page.evaluate(OFF_THE_SCREEN) == [], (name, screen)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if directory := os.environ.get("SCREENSHOTS"):
                path = Path(directory, f"{name}-{screen}-{scheme}.png")
                page.screenshot(path=path, full_page=True)
        assert len(backgrounds) == 2

    return look_at
