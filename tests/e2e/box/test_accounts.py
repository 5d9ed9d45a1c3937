"""Accounts and tokens, on a real box."""

import json
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.box import CARLOS, refusal, run_cli
from tests.support.waiting import until


class Member:
    """Somebody on another machine, with a token."""

    def __init__(self, box, *token_options):
        self.token = box.cli("tokens", "create", *token_options).removesuffix("\n")
        self.env = {"CARLOS_CONSOLE": box.console, "CARLOS_TOKEN": self.token}
        self.http = client(box, self.token)

    def try_cli(self, *arguments, **options):
        return run_cli(*arguments, env=self.env, **options)

    def cli(self, *arguments, **options):
        result = self.try_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))


def client(box, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        base_url=box.console, headers=headers, trust_env=False, verify=False, timeout=60
    )


@pytest.fixture
def box(start_box):
    box = start_box("15m", "--trusted-proxy", "127.0.0.1")
    for name in ("alice", "bob"):
        box.api.post(f"{box.console}/v1/accounts", json={"name": name}).raise_for_status()
    return box


@pytest.fixture
def alice(box):
    alice = Member(box, "--account", "alice")
    alice.cli("deploy", box.release(), "--app", "shop", "--version", "v1")
    return alice


def test_every_route_is_guarded(box, alice):
    alice.cli("env", "set", "--app", "blog", "A=1")
    alice.cli("schedule", "set", "-a", "shop", "--name", "job", "--path", "/", "--cron", "@yearly")
    alice.cli("domains", "attach", "shop.example.com")
    for method in ("PUT", "DELETE"):  # which leaves kept data
        assert alice.http.request(method, "/v1/accounts/-/apps/shop/instances/old.test").is_success
    bob, blogs = Member(box, "--account", "bob"), Member(box, "--account", "alice", "--app", "blog")
    scraper = Member(box, "--metrics")
    values = {"app": "shop", "host": "shop.localhost", "name": "job", "version": "v1"}
    values |= {"domain": "shop.example.com", "id": alice.json("tokens", "list")[0]["id"]}
    bodies = {"/run": {"args": ["true"]}, "/{name}": {"path": "/", "every": "1h"}}
    bodies |= {"/schedules": {"schedules": {}}, "/query": {"sql": "SELECT 1"}}
    values |= {"key": "0"}
    until(lambda: all(row["upload_lag_seconds"] is None for row in alice.json("instances", "list")))
    before = alice.json("instances", "list"), alice.json("schedule", "ls")

    paths = alice.http.get("/v1/openapi.json").json()["paths"]
    routes = [(method.upper(), path) for path, methods in paths.items() for method in methods]
    assert len(routes) > 45
    for number, (method, path) in enumerate(routes):

        def ask(http, account="alice", method=method, path=path, number=number):
            body = next((body for end, body in bodies.items() if path.endswith(end)), {})
            own_address = {"X-Forwarded-For": f"192.0.2.{number}"}  # or the failures are slowed
            url = path.format(account=account, **values)
            return http.request(method, url, json=body, headers=own_address)

        route, is_open_to_all = f"{method} {path}", path == "/v1/whoami"
        for token in (None, "carlos_wrong"):
            assert ask(client(box, token)).status_code == 401, route
        if is_open_to_all:
            continue
        assert ask(scraper.http).status_code == (200 if path == "/metrics" else 403), route
        if "{account}" not in path:
            assert {ask(who.http).status_code for who in (bob, blogs, alice)} == {403}, route
            continue
        assert ask(bob.http).text == ask(bob.http, "nobody").text.replace("nobody", "alice"), route
        assert ask(bob.http).status_code == 404, route
        if re.search("{(app|host|id)}", path):
            # In his own account, where a release may create the app, they are still not his.
            is_upload = method == "POST" and path.endswith(("/deploy", "/releases"))
            assert ask(bob.http, "bob").status_code == (400 if is_upload else 404), route
        answer = ask(blogs.http)
        if path.endswith(("{account}/apps", "{account}/usage", "{account}/kept")):
            assert (answer.status_code, "shop" in answer.text) == (200, False), route
        else:
            assert answer.status_code in (403, 404), route
    assert (alice.json("instances", "list"), alice.json("schedule", "ls")) == before


def test_accounts_have_their_own_apps_usage_and_bills(box, alice):
    bob = Member(box, "--account", "bob")
    assert "belongs to another app" in refusal(bob.try_cli("deploy", box.release(), "-a", "shop"))
    bob.cli("deploy", box.release(version="bobs"), "-a", "shop", "--host", "bobs.localhost")
    assert box.get(host="bobs.localhost").json()["version"] == "bobs"
    assert [row["host"] for row in bob.json("usage")] == ["bobs.localhost"]
    assert (bob.json("bill")["account"], box.json("apps", "list")) == ("bob", [])
    assert [row["host"] for row in box.json("usage", "--account", "alice")] == ["shop.localhost"]
    assert "--account alice" in refusal(box.try_cli("why", "shop.localhost"))
    assert "is awake" in box.cli("--account", "alice", "why", "shop.localhost")
    assert "only the box's operator" in refusal(bob.try_cli("tokens", "create", "--operator"))

    alice.cli("instances", "delete", "--host", "shop.localhost")
    assert bob.http.delete("/v1/accounts/bob/kept/shop.localhost").status_code == 404
    alice.cli("apps", "delete", "shop")
    assert bob.http.delete("/v1/accounts/bob/kept/shop.localhost").status_code == 404
    alice.cli("instances", "delete", "--host", "shop.localhost", "--purge")


def test_an_apps_token_runs_its_app_and_no_more(box, alice):
    ci = Member(box, "--account", "alice", "--app", "shop")
    ci.cli("deploy", box.release(version="v2"))
    ci.cli("instances", "create", "--host", "acme.shop.localhost")
    ci.cli("instances", "delete", "--host", "acme.shop.localhost", "--purge")
    assert "no app named" in refusal(ci.try_cli("deploy", box.release(), "--app", "other"))
    assert "app's token cannot" in refusal(ci.try_cli("apps", "delete", "shop"))
    alice.cli("env", "set", "--app", "another", "A=1")
    assert "another" not in ci.http.get("/v1/accounts/-/apps?limit=1").text


def test_a_deploy_ends_with_its_token(box, alice):
    command = [*CARLOS, "deploy", box.release(start_gate="late"), "-a", "shop", "--version", "late"]
    with subprocess.Popen(command, env=alice.env, stderr=subprocess.DEVNULL) as deploying:
        box.until_events("start", 2)
        box.cli("tokens", "revoke", box.json("tokens", "list")[0]["id"])
        assert deploying.wait(60) == 1
    until(
        lambda: (
            ("deploy", "unauthorized") in {(a["action"], a["outcome"]) for a in box.json("audit")}
        )
    )
    box.open_gate("late")
    assert box.get(host="shop.localhost").headers["X-Carlos-Version"] == "v1"


def test_the_box_follows_no_link_to_anothers_socket(box, alice):
    theirs = box.get("/env", host="shop.localhost").json()["env"]["CARLOS_SOCKET"]
    web = f"ln -s {theirs} $CARLOS_SOCKET; exec ./app"
    box.cli("deploy", box.project(web=web, version="own", interface="127.0.0.1"), "-a", "app")
    assert box.get().json()["version"] == "own"


def test_of_two_accounts_that_race_for_a_zone_one_wins(box, alice):
    bob = Member(box, "--account", "bob")
    bob.cli("deploy", box.release(), "--app", "blog")

    def create(member, app, host):
        return member.http.put(f"/v1/accounts/-/apps/{app}/instances/{host}").status_code

    with ThreadPoolExecutor(2) as pool:
        for zone in (f"z{number}.localhost" for number in range(8)):
            statuses = pool.map(create, (alice, bob), ("shop", "blog"), (zone, f"b.{zone}"))
            assert sorted(statuses) == [200, 409]


def test_a_token_for_the_operators_account_is_not_the_operators(box):
    Member(box, "--operator")
    member = Member(box, "--account", "operator")
    assert [token["scope"] for token in member.json("tokens", "list")] == ["account"]
    assert "only the box's operator" in refusal(member.try_cli("accounts", "list"))


def test_a_token_is_stored_hashed_and_revoked_at_once(box, alice):
    secret = alice.token.encode()
    assert not any(secret in path.read_bytes() for path in box.data.glob("box/*.db*"))
    browser = httpx.Client(trust_env=False, follow_redirects=True)
    overview = browser.get(alice.cli("console", "--no-open").strip())
    assert ("shop.localhost" in overview.text, "Capacity" in overview.text) == (True, False)
    assert browser.get(f"{overview.url}capacity").status_code == 403

    with alice.http.stream("GET", "/v1/accounts/-/apps/shop/logs?follow=true") as following:
        next(lines := following.iter_lines())
        box.cli("tokens", "revoke", box.json("tokens", "list")[0]["id"])
        assert any("the token was revoked" in line for line in lines)
    assert "revoked" in refusal(alice.try_cli("apps", "list"))
    assert browser.get(overview.url).status_code == 401
    act = box.json("audit", "--account", "alice")[-1]
    assert (act["action"], act["account"], act["outcome"]) == ("revoke_token", "alice", "ok")


def test_changes_are_audited_without_their_secrets(box, alice):
    alice.cli("secrets", "set", "KEY=hunter2")
    alice.try_cli("deploy", box.release(broken=True), "--app", "shop", "--version", "v2")
    alice.cli("instances", "list")
    acts = [(act["action"], act["detail"], act["outcome"]) for act in alice.json("audit")]
    assert acts[2:] == [
        ("change_secrets", "app=shop +KEY", "ok"),
        ("deploy", "version=v2 instance=true app=shop to v2", "start_failed"),
    ]
    assert alice.json("audit")[-1]["token"] == alice.json("tokens", "list")[0]["id"]
    assert {act["account"] for act in alice.json("audit")} == {"alice"}
    assert {act["account"] for act in box.json("audit")} == {"operator", "alice"}
    assert "hunter2" not in box.log

    path = f"/v1/accounts/-/apps/shop/secrets?x={'a' * 5000}"
    assert alice.http.patch(path, content=rb'{"unset": ["\ud800"]}').status_code == 404
    assert alice.json("audit")[-1]["detail"] == r"app=shop -\ud800"


def test_a_saved_login(box, alice, tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path / "config")}
    assert "wrong" in refusal(run_cli("auth", "login", box.console, input="nope\n", env=env))
    result = run_cli("auth", "login", box.console, input=f"{alice.token}\r\n", env=env)
    assert "the account alice" in result.stdout
    assert (tmp_path / "config/carlos/login.json").stat().st_mode & 0o077 == 0
    assert "shop" in run_cli("apps", "list", env=env).stdout
    assert "the whole box" in run_cli("auth", "status", env=env | box.env).stdout
    run_cli("auth", "logout", env=env)
    assert "no box" in refusal(run_cli("apps", "list", env=env | {"CARLOS_DATA": str(tmp_path)}))


def test_no_account_can_take_anothers_name(box, alice):
    bob = Member(box, "--account", "bob")
    bob.cli("deploy", box.release(version="bobs"), "--app", "blog")
    alice.cli("domains", "attach", "Shop.Example.com.")
    alice.cli("instances", "create", "--host", "acme.crm.localhost")
    for name in ("shop.example.com", "shop.localhost", "x.shop.localhost", "crm.localhost"):
        assert "belongs to another" in refusal(bob.try_cli("domains", "attach", name))
        assert "belongs to another" in refusal(bob.try_cli("instances", "create", "--host", name))
    assert "kept for the box" in refusal(bob.try_cli("domains", "attach", "console.localhost"))
    assert "no instance" in refusal(bob.try_cli("domains", "detach", "shop.example.com"))
    assert "--account alice" in refusal(box.try_cli("domains", "detach", "shop.example.com"))

    alice.cli("restart")
    env = box.get("/env", host="shop.example.com").json()["env"]
    assert env["CARLOS_HOSTS"] == "shop.localhost,shop.example.com"
    assert [row["domain"] for row in alice.json("domains", "list")] == ["shop.example.com"]
    alice.cli("domains", "detach", "shop.example.com")
    assert box.get(host="shop.example.com").status == 404
    box.cli("domains", "free", "shop.example.com")
    bob.cli("domains", "attach", "shop.example.com")
    assert box.get(host="shop.example.com").json()["version"] == "bobs"
    bob.cli("apps", "delete", "blog")
    assert "is held for" in refusal(
        alice.try_cli("instances", "create", "--host", "shop.example.com")
    )


def test_an_upload_past_its_limit_is_refused_before_it_is_sent(box):
    address = urlsplit(box.console)
    with socket.create_connection((address.hostname, address.port), 30) as sock:
        sock.sendall(
            f"POST /v1/accounts/-/apps/app/releases HTTP/1.1\r\nHost: box\r\n"
            f"Authorization: Bearer {box.token}\r\nContent-Length: {2**31}\r\n\r\n".encode()
        )
        assert sock.recv(100).startswith(b"HTTP/1.1 413")


def test_a_name_that_was_given_up_stays_with_its_account_until_it_is_freed(box, alice):
    bob = Member(box, "--account", "bob")
    bob.cli("deploy", box.release(), "--app", "blog")
    alice.cli("domains", "attach", "detached.example")
    alice.cli("instances", "create", "--host", "deleted.example")
    alice.cli("domains", "detach", "detached.example")
    alice.cli("instances", "delete", "--host", "deleted.example")
    held = [(row["domain"], row["account"]) for row in box.json("domains", "held")]
    assert held == [("deleted.example", "alice"), ("detached.example", "alice")]
    assert "is held for" in refusal(bob.try_cli("domains", "attach", "deleted.example"))
    assert "is held for" in refusal(
        bob.try_cli("instances", "create", "--host", "detached.example")
    )
    assert "operator" in refusal(bob.try_cli("domains", "free", "deleted.example"))
    alice.cli("domains", "attach", "detached.example")
    box.cli("domains", "free", "deleted.example")
    bob.cli("domains", "attach", "deleted.example")
    assert box.json("domains", "held") == []


def test_a_token_expires_with_its_streams_and_those_that_it_made(box, alice):
    assert "bad duration" in refusal(alice.try_cli("tokens", "create", "--expires", "soon"))
    tokens = "/v1/accounts/-/tokens"
    made = alice.http.post(tokens, json={"expires": "4s"}).json()
    brief = client(box, made["token"])
    assert brief.post(tokens, json={"expires": "90d"}).json()["expires_at"] == made["expires_at"]
    command = {"args": ["sleep", "100"]}
    with brief.stream("POST", "/v1/accounts/-/hosts/shop.localhost/run", json=command) as stream:
        assert stream.status_code == 200
        with suppress(httpx.RemoteProtocolError):
            stream.read()
    assert brief.get(tokens).status_code == 401
    alice.cli("tokens", "create", "--expires", "90d")  # which clears the expired ones away
    assert [bool(row["expires_at"]) for row in alice.json("tokens", "list")] == [False, True]


def test_the_operator_bounds_an_accounts_apps_and_instances(box, alice):
    assert "operator" in refusal(alice.try_cli("accounts", "set", "alice", "--max-apps", "9"))
    assert "bad limit" in refusal(box.try_cli("accounts", "set", "alice", "--max-apps", "many"))
    box.cli("accounts", "set", "alice", "--max-apps", "1", "--max-instances", "3")
    assert "limit on apps" in refusal(alice.try_cli("ship", box.release(), "--app", "blog"))
    routes = [f"/v1/accounts/-/apps/shop/instances/{n}.shop.localhost" for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        statuses = sorted(response.status_code for response in pool.map(alice.http.put, routes))
    assert (statuses[1] < 300, statuses[2:]) == (True, [409] * 6)
    alice.cli("domains", "attach", "www.example", "--host", "shop.localhost")
    box.cli("accounts", "set", "alice", "--max-apps", "none")
    alice.cli("ship", box.release(), "--app", "blog")
    row = box.json("accounts", "list")[0]
    assert (row["instances"], row["max_apps"], row["max_instances"]) == (3, None, 3)
