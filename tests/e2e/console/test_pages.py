"""The console of real boxes, in Chromium."""

import re
import shutil
import time

import pytest
from playwright.sync_api import expect

from carlos.model.times import parse_time
from tests.support.pebble import pebble
from tests.support.waiting import until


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
    expect(page.get_by_role("status")).to_have_text("Requested a run of sync.")
    box.until_events("tick", target="/sync")
    press(page, "Remove sync")
    expect(page.get_by_role("status")).to_have_text("Removed the schedule sync from app.")
    assert box.timers() == []
    press(page, "Roll back to v1")
    expect(page.get_by_role("status")).to_contain_text("it has answered on app.localhost")
    assert box.get().json()["version"] == "v1"

    signed_in = page.url
    press(page, "Sign out")
    assert page.goto(signed_in).status == 401


def click(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def until_refreshed(page):
    page.evaluate("new Promise((done) => addEventListener('refreshed', done))")


def test_the_verdict_is_live_and_looking_wakes_nothing(start_box, sign_in):
    box = start_box("1s")
    box.deploy()
    box.until_state("asleep")
    page = sign_in(box)
    for link in ("Capacity", "Overview", "app.localhost", "Log", "Requests", "Variables", "app"):
        click(page, link)
    click(page, "app.localhost")
    until_refreshed(page)
    expect(page.locator("#verdict")).to_contain_text("It has no process")
    assert len(box.events("start")) == 1

    held = box.connect()
    held.request("GET", "/?gate=held", headers={"Host": "app.localhost"})
    expect(page.locator("#verdict")).to_contain_text("1 in flight")
    box.open_gate("held")
    held.close()


def test_the_log_the_requests_and_the_variables_with_text_that_stays_text(start_box, sign_in, look):
    box, markup = start_box(), "<img/src=x/onerror=alert(1)>"
    box.deploy()
    box.schedule(path=f"/{markup}", every="1h")
    box.request("POST", "/say", "\n".join(f"line {number}." for number in range(300)))
    box.request("POST", "/say", f"{markup}\x1b[2J", {"User-Agent": markup})
    until(lambda: markup in box.cli("logs"))
    page = sign_in(box)
    page.goto(f"{page.url}?q=%22%3E{markup}")
    expect(page.get_by_role("searchbox")).to_have_value(f'">{markup}')
    click(page, "Overview")
    click(page, "app.localhost")
    until_refreshed(page)
    for part in ("#lines", "#timers", "#verdict"):
        expect(page.locator(part)).to_contain_text(markup)
    assert page.locator("img").count() == 0

    click(page, "Log")
    lines = page.locator("#lines")
    expect(lines).to_contain_text(re.compile(r"line 298\..*line 299\..*\\x1b\[2J", re.DOTALL))
    expect(lines).not_to_contain_text("line 0.")
    look(page, "log")
    click(page, "Show older lines")
    expect(lines).to_contain_text("line 0.")
    page.get_by_role("searchbox").fill("LINE 7.")
    click(page, "Find", "button")
    box.request("POST", "/say", "another\nline 7. again")
    expect(lines).to_have_text(re.compile(r"^.* line 7\.\n.* line 7\. again\s*$"))

    click(page, "Requests")
    box.get("/late?status=503")
    expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile(r"GET /late\s+503"))
    expect(page.locator("#requests")).to_contain_text(markup)
    look(page, "requests")

    def save(name, value):
        page.get_by_label("Name").fill(name)
        page.get_by_label("Value").fill(value)
        click(page, "Save", "button")
        expect(page.get_by_role("status")).to_contain_text(f"Set {name} for")
        assert box.get("/env").json()["env"][name] == value

    click(page, "Variables")
    save("GREETING", f"\n{markup}\n")
    page.get_by_label("For").select_option("")
    page.get_by_label("A secret").check()
    save("KEY", "hunter2")
    save("OTHER", "")
    page.get_by_label("For").select_option("")
    save("KEY", "hunter3")
    assert "hunter" not in page.content() + box.cli("audit")
    assert [(row["name"], row["host"]) for row in box.json("secrets", "list")] == [("KEY", None)]
    click(page, "Change GREETING")
    expect(page.get_by_label("Value")).to_have_value(f"\n{markup}\n")
    look(page, "variables")
    click(page, "Remove GREETING", "button")
    expect(page.get_by_role("status")).to_contain_text("Removed GREETING for app.localhost")
    assert "GREETING" not in box.get("/env").json()["env"]

    box.try_cli("deploy", box.project(web="echo first; echo second; exit 1"), "--app", "broken")
    click(page, "Overview")
    click(page, "broken.localhost")
    expect(page.get_by_role("region", name="last output")).to_have_text("first\nsecond")


def test_restoring_through_another_box_and_a_store_that_is_down(fleet, sign_in, look):
    owner = fleet.start("a")
    owner.deploy()
    other = fleet.start("b")
    owner.sql("CREATE TABLE notes AS SELECT 'kept'")
    page = sign_in(other)
    click(page, "app.localhost")
    click(page, "1h")
    expect(page.locator("#verdict")).to_contain_text("on box a")

    # A pixel is nearly four seconds, so the pointer must wait for the timeline to pass the write.
    written, timeline = time.time(), page.locator("#timeline")
    until(lambda: float(timeline.get_attribute("data-end")) > written + 9, "the timeline")
    timeline.click(position={"x": timeline.bounding_box()["width"] - 1, "y": 30})
    assert written < parse_time(page.get_by_label("Moment").input_value()) < time.time()
    expect(page.locator("#marker")).not_to_have_attribute("hidden", "")
    owner.sql("DELETE FROM notes")
    look(page, "moment")
    click(page, "Restore this moment", "button")
    done = page.locator(".done")
    expect(done).to_contain_text("Restored the data of")
    assert owner.sql("SELECT * FROM notes") == [["kept"]]
    undo = re.search(r"restore snapshot (\d+)", done.inner_text())[1]
    click(page, f"Restore snapshot {undo}", "button")
    expect(done).to_contain_text(f"Restored snapshot {undo}")
    assert owner.sql("SELECT * FROM notes") == []

    fleet.minio.stop()
    owner.sql("INSERT INTO notes VALUES ('unconfirmed')")
    expect(page.locator("#verdict")).to_contain_text("The store is down")
    page.reload()
    expect(page.locator("#data")).to_contain_text("cannot be listed while the store is down")
    click(page, "app")
    click(page, "The instances that are behind")
    expect(page.get_by_role("row", name="app.localhost")).to_contain_text("behind")
    look(page, "app")
    click(page, "Overview")
    expect(page.locator("#summary")).to_contain_text("1 instance is in trouble")
    fleet.minio.start()


@pytest.mark.skipif(
    not all(map(shutil.which, ["caddy", "pebble", "pebble-challtestsrv", "openssl"])),
    reason="needs caddy, pebble and openssl",
)
def test_a_form_over_tls(start_box, launch_browser, tmp_path):
    with pebble(tmp_path) as authority:
        box = start_box("15m", "--tls", "--domain", "apps.example", *authority.options)
        box.deploy()
        box.schedule(cron="@yearly")
        browser = launch_browser("--host-resolver-rules=MAP console.apps.example 127.0.0.1")
        page = browser.new_page(ignore_https_errors=True)
        origin = f"https://console.apps.example:{authority.https}"
        page.goto(origin + box.call("POST", "/console-link")["path"])
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
        click(page, "app.apps.example")
        click(page, "Pause job", "button")
        expect(page.get_by_role("status")).to_contain_text("Paused the schedule job")
        assert page.url.startswith(origin)
        assert "paused" in box.cli("schedule", "ls")
        box.cli("schedule", "resume", "--name", "job")
        expect(page.get_by_role("button", name="Run job now")).to_be_visible()
