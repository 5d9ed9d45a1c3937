"""The console, in Chromium. With SCREENSHOTS set to a directory, each page is saved there."""

import os
import re
import time
from itertools import product
from pathlib import Path

import pytest
from playwright.sync_api import expect

from carlos.model.times import DAY, HOUR
from tests.support.day import APPS, live_a_day
from tests.support.waiting import until
from tests.support.world import World

SCREENS = {"desk": {"width": 1120, "height": 800}, "phone": {"width": 360, "height": 740}}


@pytest.fixture
def box_with_a_day_behind_it(start_box, tmp_path):
    world = World(tmp_path / "data", midnight=time.time() - DAY - 300)
    live_a_day(world)
    while any(server.open_work for server in world.runtime.servers):
        world.advance(1)  # the day ends at any hour, and a shutdown would cut a long tick
    # Still every two hours, but the next is an hour off: a live tick would add to the marks.
    due = time.gmtime(time.time() + HOUR)
    world.schedule("sync", "/jobs/sync", "shop", cron=f"{due.tm_min} {due.tm_hour % 2}-23/2 * * *")
    world.close()
    box = start_box()
    for app in APPS:
        box.deploy(app, "v3")
    box.request("POST", "/sql", "CREATE TABLE orders (id)", host="shop.example.com")
    box.cli("db", "backup", "--host", "shop.example.com")
    return box


def test_a_day_of_history_on_each_screen(box_with_a_day_behind_it, sign_in):
    box, backgrounds = box_with_a_day_behind_it, set()
    for screen, scheme in product(SCREENS, ("light", "dark")):
        page = sign_in(box, viewport=SCREENS[screen], color_scheme=scheme)

        def look(name, page=page, suffix=f"{screen}-{scheme}"):
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), name
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            if directory := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(directory, f"{name}-{suffix}.png"), full_page=True)

        expect(page.get_by_role("row", name="feeds")).to_contain_text("Held awake by sync")
        look("overview")

        page.get_by_role("link", name="shop.example.com").click()
        for cause in ("visitor", "window-after-a-visit", "tick", "window-after-a-tick-s-wake"):
            expect(page.locator(f".timeline .{cause}")).to_be_visible()
        assert page.locator(".ticks .failed").get_attribute("d").count("M") == 5
        expect(page.get_by_role("region", name="Snapshots")).to_contain_text("backup")
        look("instance")

        page.get_by_role("link", name="Capacity").click()
        page.get_by_label("Window to try").fill("90s")
        page.keyboard.press("Enter")
        expect(page.locator(".chart .proposed")).to_be_visible()
        expect(page.get_by_role("row", name="mailer")).to_contain_text("answers ticks with 202")
        look("capacity")
    assert len(backgrounds) == 2


def tab_to(page, name):
    """Fails unless Tab reaches the control that has this label or text."""
    label = "e => (e.ariaLabel ?? e.labels?.[0]?.textContent ?? e.textContent).trim()"
    page.wait_for_load_state()
    for _ in range(60):
        if page.evaluate(f"({label})(document.activeElement)") == name:
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {name!r}")


def press(page, name):
    tab_to(page, name)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def fill(page, **fields):
    for label, text in fields.items():
        tab_to(page, label.replace("_", " "))
        page.keyboard.press("Control+A")
        page.keyboard.type(text)


def test_every_form_by_keyboard(start_box, sign_in):
    box = start_box()
    box.deploy(version="v1")
    box.deploy(version="v2")
    page = sign_in(box)
    press(page, "app.localhost")
    fill(page, Name="sync", Path="/sync", Interval_or_cron_line="5 minutes")
    press(page, "Show the forecast")
    expect(page.get_by_role("alert")).to_contain_text("5 minutes")
    fill(page, Interval_or_cron_line="10m")
    press(page, "Show the forecast")
    expect(page.get_by_role("row", name="Once saved")).to_contain_text("$7.30")
    assert box.timers() == []

    press(page, "Save this schedule")
    expect(page.get_by_text("accrues instance-hours")).to_be_visible()
    press(page, "Run sync now")
    box.until_events("tick", target="/sync")
    press(page, "Remove sync")
    assert box.timers() == []
    press(page, "Roll back to v1")
    assert box.get().json()["version"] == "v1"

    signed_in = page.url
    press(page, "Sign out")
    assert page.goto(signed_in).status == 401


def test_the_verdict_is_live_and_looking_wakes_nothing(start_box, sign_in):
    box = start_box("1s")
    box.deploy()
    box.until_state("asleep")
    page = sign_in(box)
    page.get_by_role("link", name="Capacity").click()
    page.go_back()
    page.get_by_role("link", name="app.localhost").click()
    with page.expect_response(re.compile("/verdict$")):
        expect(page.locator("#verdict")).to_contain_text("It has no process")
    assert len(box.events("start")) == 1

    held = box.connect()
    held.request("GET", "/?gate=held", headers={"Host": "app.localhost"})
    expect(page.locator("#verdict")).to_contain_text("1 in flight", timeout=20_000)
    box.open_gate("held")
    held.close()


def test_an_apps_and_a_visitors_text_stays_text(start_box, sign_in):
    box, markup = start_box(), "<img/src=x/onerror=alert(1)>"
    box.deploy()
    box.schedule(path=f"/{markup}", every="1h")
    box.request("POST", "/say", f"{markup}\x1b[2J", {"User-Agent": markup})
    until(lambda: markup in box.cli("logs"))
    page = sign_in(box)
    page.goto(f"{page.url}?q=%22%3E{markup}")
    expect(page.get_by_role("searchbox")).to_have_value(f'">{markup}')
    page.get_by_role("link", name="Overview").click()
    page.get_by_role("link", name="app.localhost").click()
    with page.expect_response(re.compile("/verdict$")):
        expect(page.get_by_role("region", name="Log")).to_contain_text(f"{markup}\\x1b[2J")
    expect(page.get_by_role("region", name="Schedules")).to_contain_text(markup)
    expect(page.locator("#verdict")).to_contain_text(markup)
    assert page.locator("img").count() == 0
