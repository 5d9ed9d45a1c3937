"""The console in Chromium, over an engine whose processes are fake and whose time is virtual."""

import re

import pytest
from playwright.sync_api import expect

from carlos.control.operations import accounts, deleting, domains
from carlos.model.errors import WakeFailed
from carlos.model.times import DAY, HOUR, MINUTE, parse_time
from tests.support.day import live_a_day
from tests.support.fake_runtime import answering
from tests.support.world import HOST


def click(page, name, role="link"):
    with page.expect_navigation():
        page.get_by_role(role, name=name, exact=True).click()


def press(page, name):
    click(page, name, "button")


def search(page, text):
    page.get_by_role("searchbox").fill(text)
    press(page, "Find")


@pytest.mark.timeout(400)
def test_days_of_history_across_a_months_end(make_site, sign_in, look):
    site = make_site(midnight=parse_time("2030-01-31T00:00:00Z"))
    site.call(live_a_day)
    site.world.advance_to(DAY + 1)
    page = sign_in(site)
    expect(page.get_by_role("heading", name="This month's bill")).to_contain_text("2030-02")
    expect(page.get_by_role("row", name="feeds.example")).to_contain_text(re.compile(r"0\.0\s+\$0"))

    click(page, "shop.example.com")
    for cause in ("visitor", "window-after-a-visit", "tick", "window-after-a-tick-s-wake"):
        expect(page.locator(f".timeline .{cause}")).to_be_visible()
    assert page.locator(".ticks .failed").get_attribute("d").count("M") == 5
    look(page, "instance")

    page.close()
    site.world.advance_to(DAY + 30 * HOUR)
    page = sign_in(site)
    click(page, "shop.example.com")
    click(page, "7d")
    assert page.locator(".axis span").all_inner_texts()[::4] == ["26 Jan", "2 Feb"]
    assert page.locator(".ticks path").first.get_attribute("d").count("M") >= 26
    click(page, "Overview")
    feeds = page.get_by_role("row", name="feeds.example")
    expect(feeds).to_contain_text(re.compile(r"Held awake by sync.*30\.0\s+\$0\.30", re.DOTALL))
    look(page, "overview")

    click(page, "Capacity")
    page.get_by_label("Window to try").fill("90s")
    press(page, "Replay")
    expect(page.locator(".chart .proposed")).to_be_visible()
    expect(page.get_by_role("row", name="mailer")).to_contain_text("answers ticks with 202")
    expect(page.locator("main")).not_to_contain_text("rough")
    rows = page.get_by_role("region", name="Instances").locator("td:nth-child(3)").all_inner_texts()
    hours = [float(row.split()[0]) for row in rows]
    assert hours == sorted(hours, reverse=True) != sorted(hours)
    look(page, "capacity")


def test_trouble_among_many_comes_first_and_stays_until_it_is_mended(site, sign_in, look):
    world, failed = site.world, "c112.example.com"
    for number in range(149):
        world.add(f"c{number:03}.example.com")
    world.release("v1", "jobs")
    world.add("z.example.com", "jobs")
    world.release("v1", "empty")
    world.do(domains.attach, "c140.example.com", "shop.acme.example")
    world.runtime.handler = answering(404)
    world.schedule(app="jobs", cron="1 0 * * *")
    world.visit()
    world.runtime.broken.add("v2")
    with pytest.raises(WakeFailed):
        world.visit(failed)
    world.advance(2 * MINUTE)

    page = sign_in(site)
    rows = page.get_by_role("region", name="Instances").get_by_role("row")
    expect(rows.nth(1)).to_contain_text("The last tick of job: app refused (404)")
    expect(rows.nth(2)).to_contain_text(failed)
    click(page, "2 instances are in trouble")
    expect(rows).to_have_count(3)
    look(page, "trouble")
    for text in ("Shop.Acme.Example", "https://shop.acme.example:8443/cart?x=1"):
        search(page, text)
        expect(rows).to_have_text([re.compile("Host"), re.compile("c140")])
    search(page, "empty")
    click(page, "empty")
    expect(page.locator("#instances")).to_contain_text("It has no instance")
    click(page, "Overview")
    page.goto(f"{page.url}?start=200")
    expect(page.locator("#instances")).to_contain_text("there are only 151 rows")
    click(page, "Back to the first page")

    click(page, failed)
    expect(page.get_by_role("region", name="last output")).to_have_text("the last line")
    press(page, "Roll back to v1")
    expect(page.get_by_role("status")).to_contain_text(f"answered on {HOST}; {failed} has not")
    site.restart()
    page = sign_in(site)
    click(page, failed)
    expect(page.locator("#verdict")).to_contain_text("Its last start failed: version v2")
    look(page, "failed")
    click(page, "app")
    expect(page.get_by_role("row", name="v1").first).to_contain_text("149 yet to start on it")
    click(page, "The instances on v1")
    expect(page.locator("#instances")).to_contain_text("1 to 100 of 150")
    click(page, failed)
    press(page, "Try to start it")
    expect(page.locator("#verdict")).not_to_contain_text("failed")
    click(page, "Overview")
    expect(page.locator("#summary")).to_contain_text("1 instance is in trouble")


def test_an_address_outlasts_a_restart_and_a_session(site, sign_in):
    page = sign_in(site)
    click(page, HOST)
    click(page, "7d")
    bookmark, the_page = page.url, re.compile(rf"/hosts/{HOST}\?last=7d$")
    page.goto("about:blank")
    site.restart()
    page = sign_in(site)
    page.goto(bookmark)
    expect(page.locator("#verdict")).to_be_visible()
    expect(page).to_have_url(the_page)

    unused = site.link()
    site.world.advance(12 * HOUR + 1)
    expect(page.get_by_role("alert")).to_contain_text("Your session has ended")
    press(page, "Roll back to v1")
    expect(page.get_by_role("heading")).to_have_text(
        "You are not signed in, so nothing was changed."
    )
    page.goto(unused)
    expect(page.get_by_role("heading")).to_contain_text("This link has been used, or has expired")
    page.goto(bookmark)
    expect(page.locator("#hint")).to_contain_text("carlos console")
    for tab in (sign_in(site), page):
        expect(tab.locator("#verdict")).to_contain_text("Version v2")
        expect(tab).to_have_url(the_page)

    # Any site can link to this, so it must not lead to a form that is ready to be saved.
    page.goto(f"{site.console}/console/-/hosts/{HOST}/schedule?name=a&command=b&when=1h")
    expect(page).to_have_url(re.compile(f"/hosts/{HOST}$"))


def test_schedules_are_saved_as_typed_and_their_results_appear(site, sign_in, look):
    world, name = site.world, "a-very-long-name-for-a-schedule1"
    page = sign_in(site)
    click(page, HOST)
    click(page, "6h")
    for label, text in (("Name", name), ("Path", "/sync"), ("Interval or cron line", "10s")):
        page.get_by_label(label, exact=True).fill(text)
    press(page, "Show the forecast")
    look(page, "schedule")
    page.get_by_label("Interval or cron line").fill("1h")
    expect(page.locator("#forecast")).to_be_hidden()
    press(page, "Save this schedule")
    assert world.timers()[name].when == "every 1h"
    expect(page.get_by_role("status")).to_have_text(f"Saved the schedule {name}: every 1h.")
    expect(page.get_by_role("status")).to_be_in_viewport()
    assert page.url.endswith("?last=6h#schedules")
    look(page, "long-name")
    click(page, "Overview")
    for again in (page.go_back, page.reload):
        again()
        expect(page.get_by_role("link", name="6h")).to_have_attribute("aria-current", "true")
        expect(page.get_by_role("status")).to_have_count(0)

    world.runtime.handler = answering(201, after=60)
    press(page, f"Run {name} now")
    world.advance(61)
    expect(page.locator("#timers")).to_contain_text("ok (201)")
    expect(page.locator("#lines")).to_contain_text(f"tick {name}: ok")
    expect(page.locator("#totals")).to_contain_text("tick 1m")
    press(page, f"Pause {name}")
    assert world.timers()[name].paused
    press(page, f"Resume {name}")
    assert world.timers()[name].next_at

    click(page, "Capacity")
    expect(page.locator("main")).to_contain_text("These figures are rough")
    expect(page.get_by_role("region", name="Totals")).to_contain_text("about $")
    expect(page.locator(".words")).to_contain_text("schedule beyond the window")

    for number in range(19):
        world.schedule(f"job-{number}", cron="@yearly")
    page.goto(page.url.replace("capacity", f"hosts/{HOST}/schedule?name=more&path=/&when=1h"))
    expect(page.get_by_role("alert")).to_contain_text("already has 20 schedules")
    expect(page.get_by_role("button", name="Save this schedule")).to_have_count(0)
    click(page, "Cancel")


def test_a_rollback_runs_once_and_a_page_says_what_became_of_it(site, sign_in, look):
    world = site.world
    world.visit()
    world.runtime.start_takes = 20
    page = sign_in(site)
    click(page, HOST)
    page.evaluate(
        """async (form) => void await fetch(form.action,
            {method: "POST", body: new URLSearchParams(new FormData(form)), redirect: "manual"})""",
        page.locator("#releases form").element_handle(),
    )
    press(page, "Roll back to v1")
    expect(page.get_by_role("status")).to_have_text(f"Starting version v1 on {HOST}.")
    expect(page.get_by_role("progressbar")).to_be_visible()
    world.advance(20)
    expect(page.get_by_role("status")).to_contain_text("Rolled app back to version v1")
    acts = world.do(accounts.list_audit, None, 10).items
    assert sorted("ignored" in act.detail for act in acts) == [False, True]

    world.runtime.start_takes, world.runtime.broken = 0, {"v2"}
    press(page, "Roll back to v2")
    expect(page.get_by_role("heading")).to_contain_text("exited with status 7")
    look(page, "error")
    click(page, "Back to the page")

    site.is_up = False
    expect(page.get_by_role("alert")).to_contain_text("The box is not answering")
    site.is_up = True
    world.do(deleting.delete_instance, "app", HOST, purge=False)
    expect(page.get_by_role("alert")).to_contain_text(f"{HOST} has been deleted")
    assert page.reload().status == 404
    expect(page.locator("#hint")).to_contain_text("carlos instances undelete")
    click(page, "Back to the overview")
