"""Who gets into the console, and whose forms it takes."""

import httpx
import pytest

from carlos.base.clock import Clock
from carlos.control.console import forms, instance_pages, pages
from carlos.control.sign_in import Passes


@pytest.fixture
def box(start_box):
    box = start_box()
    box.deploy()
    box.schedule(cron="@yearly")
    return box


def test_a_link_works_once_and_a_session_needs_its_cookie(box):
    link = box.cli("console", "--no-open").strip()
    with httpx.Client(trust_env=False, follow_redirects=True) as client:
        assert (overview := client.get(link)).status_code == 200
        assert client.get(link).status_code == 401
        assert client.get(f"{box.console}/v1/accounts/operator/apps").status_code == 401
        for path, status in (("nope", 404), ("hosts/a.b", 404), ("?start=x", 400)):
            assert client.get(f"{overview.url}{path}").status_code == status
        client.cookies.clear()
        assert client.get(overview.url).status_code == 401
        assert "carlos console" in client.get(box.console).text


def test_a_form_needs_proof_that_it_came_from_the_console(box):
    with httpx.Client(trust_env=False, follow_redirects=True) as client:
        overview = client.get(box.cli("console", "--no-open").strip()).url
        remove = f"{overview}hosts/app.localhost/schedules/job/remove"
        for headers in ({}, {"Origin": "null"}, {"Origin": f"http://127.0.0.1:{box.port}"}):
            assert client.post(remove, headers=headers).status_code == 403
        assert len(box.timers()) == 1
        too_much = {"content": "x" * 20_000, "headers": {"Origin": box.console}}
        assert client.post(f"{overview}hosts/app.localhost/schedule", **too_much).status_code == 413
        assert client.post(remove, headers={"Origin": box.console}).status_code == 200
        assert box.timers() == []


def test_no_page_or_form_reaches_another_accounts_app(box):
    box.call("POST", f"{box.console}/v1/accounts", json={"name": "bob"})
    values = {"app": "app", "host": "app.localhost", "name": "job", "verb": "pause"}
    form = {"name": "job", "path": "/", "when": "1h", "version": "v1", "at": "1s", "value": "x"}
    routes = [route for part in (pages, instance_pages, forms) for route in part.router.routes]
    routes = [route for route in routes if "{" in route.path]
    assert len(routes) > 12
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as bob:
        base = bob.get(box.cli("console", "--account", "bob", "--no-open").strip()).url
        for route in routes:
            (method,), url = route.methods, f"{base}{route.path[1:].format(**values)}"
            answer = bob.request(method, url, data=form, headers={"Origin": box.console})
            while "Refresh" in answer.headers:
                answer = bob.get(answer.url)
            assert (answer.status_code, "no such page" in answer.text) == (404, False), route.path


def test_a_hosted_app_on_the_consoles_host_gets_no_cookie_and_cannot_post(box, browser):
    box.cli("instances", "create", "--host", "127.0.0.1")
    page = browser.new_page()
    page.goto(box.cli("console", "--no-open").strip())
    remove = f"{page.url}hosts/app.localhost/schedules/job/remove"
    page.goto(f"http://127.0.0.1:{box.port}/console/")
    assert "cookie" not in box.events("request", target="/console/")[0]["headers"]
    with page.expect_navigation() as posted:
        page.evaluate(
            "action => document.body.appendChild(Object.assign("
            "document.createElement('form'), {action, method: 'post'})).submit()",
            remove,
        )
    assert (posted.value.status, len(box.timers())) == (403, 2)


def test_one_holder_cannot_push_out_anothers_pass():
    passes = Passes(Clock(), 60)
    operators = passes.issue("operator's", "operator")
    first, *_, last = (passes.issue("bob's", "bob") for _ in range(2000))
    assert list(map(passes.find, (operators, first, last))) == ["operator's", None, "bob's"]
