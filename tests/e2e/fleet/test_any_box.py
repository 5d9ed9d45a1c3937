"""Whichever box a visitor or a member reaches, it answers for the whole fleet."""

import hashlib
import json
import os
import socket
import ssl
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

import httpx
import pytest
from websockets.sync.client import connect

from tests.support import data
from tests.support.box import refusal
from tests.support.ports import free_port
from tests.support.terminal import on_a_terminal
from tests.support.waiting import is_running, until

HOSTS = ["app.localhost", *(f"{name}.localhost" for name in "vwxyz")]


def deploy_six(box, **config):
    box.deploy(**config)
    for host in HOSTS[1:]:
        box.call("PUT", f"/apps/app/instances/{host}", json={"wait": True})


def test_any_edge_serves_any_host_over_an_encrypted_link(fleet):
    relay = fleet.relay(link := free_port())
    a = fleet.start("a", advertise=f"127.0.0.1:{relay.port}", link_listen=f"127.0.0.1:{link}")
    a.deploy()
    b = fleet.start("b")
    forged = {"X-Forwarded-For": "192.0.2.1", "X-Carlos-Schedule": "job"}
    assert b.get("/a-private-path", headers=forged).headers.get_all("X-Carlos-Version") == ["v1"]
    (seen,) = b.events("request", target="/a-private-path")
    assert seen["headers"]["x-forwarded-for"] == "127.0.0.1"
    assert b.why()["last_visit"]["path"] == "/a-private-path"
    assert (len(relay.seen) > 0, b"a-private-path" in relay.seen) == (True, False)
    assert [b.get(host=host).status for host in ("nobody.localhost", "_box")] == [404, 404]

    upload = os.urandom(5_000_000)
    assert b.request("POST", "/upload", iter([upload[:10], upload[10:]])).status == 200
    assert b.events("request", target="/upload")[0]["sha256"] == hashlib.sha256(upload).hexdigest()
    (connection := b.connect()).request("GET", "/stream?lines=2", headers={"Host": "app.localhost"})
    b.open_gate("line-0")
    assert connection.getresponse().readline() == b"0\n"
    connection.sock.shutdown(socket.SHUT_RDWR)
    until(lambda: a.why()["in_flight"] == 0, "the owner to see its visitor leave")

    def talk(**options):
        sock = socket.create_connection(("127.0.0.1", b.port))
        with connect("ws://app.localhost/ws", sock=sock, **options) as websocket:
            websocket.send("hello")
            return websocket.recv(30), a.why()["in_flight"]

    assert talk() == ("hello", 1)
    until(lambda: a.why()["in_flight"] == 0)
    assert talk(additional_headers={"X-Carlos-Sidecar": "1"}) == ("hello", 0)

    def ask(context, name):
        with httpx.Client(verify=context, trust_env=False) as client:
            return client.get(f"https://127.0.0.1:{link}/", extensions={"sni_hostname": name})

    own_name = f"{(a.data / 'box/disk').read_text()}.box"
    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    with pytest.raises(httpx.TransportError):
        ask(stranger, own_name)
    stranger.load_cert_chain(b.data / "box/link.pem")
    assert ask(stranger, own_name).status_code == 404
    with pytest.raises(httpx.TransportError):
        ask(stranger, "another.box")
    assert httpx.post(f"{a.console}/errands/fleet.report", trust_env=False).status_code == 401


def test_changes_reach_instances_on_every_box(fleet):
    a, b, c = fleet.start_all("abc")
    deploy_six(a)
    assert [row["instances"] for row in fleet.rows().values()] == [2, 2, 2]

    def versions():
        return {box.get(host=host).json()["version"] for host in HOSTS for box in (a, c)}

    project = b.project("build: echo built > made", version="v2")
    assert len(b.call("POST", "/apps/app/restart")["items"]) == 6
    b.cli("deploy", project, "--app", "app", "--version", "v2")
    assert versions() == {"v2"}
    failed = c.try_cli("deploy", c.release(broken=True), "--app", "app", "--version", "v3")
    assert ("stays on version v2" in failed.stderr, "flux capacitor" in failed.stderr) == (
        True,
        True,
    )
    c.cli("secrets", "set", "KEY=hunter2")
    assert {a.get("/env", host=host).json()["env"]["KEY"] for host in HOSTS} == {"hunter2"}
    a.cli("rollback")
    assert versions() == {"v1"}

    assert len(b.schedule(cron="@yearly")["timers"]) == 6
    c.cli("schedule", "run", "--name", "job")
    until(lambda: [timer["last_status"] for timer in a.timers()] == ["ok"] * 6, "the ticks")
    assert len(b.call("GET", "/apps/app/ticks")["items"]) == 6
    b.cli("domains", "attach", "shop.example.com", "--host", "v.localhost")
    assert {box.get(host="shop.example.com").status for box in (a, b, c)} == {200}

    fleet.others("w.localhost")[0].cli("instances", "delete", "--host", "w.localhost")
    c.cli("apps", "delete", "app", "--purge")
    assert {box.get(host="v.localhost").status for box in (a, b, c)} == {404}
    until(lambda: not any(any(box.data.glob("apps/*/*/*")) for box in (a, b, c)), "the files to go")
    a.deploy()


def test_data_logs_usage_and_the_console_from_another_box(fleet, tmp_path):
    a = fleet.start("a")
    a.deploy()
    b = fleet.start("b", "5m")
    assert "a has a 15m window and b has 5m" in b.cli("fleet", "list")
    assert "window" in {check["name"]: check for check in a.json("doctor")}["fleet"]["detail"]

    data.write(local := tmp_path / "local.db", "one")
    data.fill(local, 3)
    b.cli("db", "import", "--file", local)
    b.cli("db", "pull", "--out", pulled := tmp_path / "pulled.db")
    assert data.read(pulled) == ["one"]
    ran = b.try_cli("run", "--", "sh", "-c", "echo $CARLOS_DB; exit 3")
    assert (ran.returncode, ran.stdout.startswith(str(a.data))) == (3, True)
    assert b.json("db", "verify")

    member = httpx.Client(trust_env=False, timeout=60, base_url=b.console)
    token = a.cli("tokens", "create", "--app", "app").strip()
    member.headers["Authorization"] = f"Bearer {token}"
    assert member.post("/v1/accounts/-/hosts/app.localhost/snapshots").is_success
    assert (b.json("audit")[-1]["action"], b.json("audit")[-1]["client"]) == (
        "back_up",
        "127.0.0.1",
    )
    climbing = b"/v1/accounts/-/hosts/app.localhost/../../../../../errands/accounts.acts"
    assert member.post("/", json=[None, 0, 5], extensions={"target": climbing}).status_code == 404
    assert member.get(
        "/v1/accounts/-/hosts/app.localhost/why", headers={"Accept": b"caf\xe9"}
    ).is_success
    with member.stream("GET", "/v1/accounts/-/apps/app/logs?follow=true&grep=ping") as following:
        lines = following.iter_lines()
        b.request("POST", "/say", "ping")
        assert "ping" in next(lines)
        b.request("POST", "/say", "second ping")
        assert any("second ping" in line for line in lines)
    with member.stream("GET", "/v1/accounts/-/apps/app/logs?follow=true") as following:
        a.cli("tokens", "revoke", a.json("tokens", "list")[0]["id"])
        assert any("revoked" in line for line in following.iter_lines())

    browser = httpx.Client(trust_env=False, follow_redirects=True, timeout=60)
    overview = browser.get(b.cli("console", "--no-open").strip())
    page = browser.get(f"{overview.url}hosts/app.localhost")
    assert ("awake" in overview.text, page.status_code, "second ping" in page.text) == (
        True,
        200,
        True,
    )

    b.cli("fleet", "drain", "a")
    b.request("POST", "/say", "on b")
    until(
        lambda: all(line in a.cli("logs") for line in ("second ping", "on b")), "both boxes' logs"
    )
    (before,) = a.json("usage")
    assert (before["requests"], before["wakes"]) == (3, 3)
    assert "is up" in refusal(b.try_cli("fleet", "remove", "a"))
    assert "no other box" in refusal(b.try_cli("fleet", "drain", "b"))
    fleet.stop("a")
    b.cli("fleet", "remove", "a")
    (after,) = b.json("usage")
    assert (after["requests"], after["wakes"]) == (3, 3)
    assert after["awake_seconds"] >= before["awake_seconds"]


@pytest.mark.parametrize("owner_is_up", [True, False])
def test_kept_data_is_listed_pulled_and_brought_back_by_a_box_that_never_owned_it(
    fleet, tmp_path, owner_is_up
):
    a, host = fleet.start("a"), ("--host", "app.localhost")
    a.deploy()
    a.sql("CREATE TABLE notes AS SELECT 'early' AS value")
    backup = a.call("POST", "/hosts/app.localhost/snapshots")["id"]
    a.sql("INSERT INTO notes VALUES ('late')")
    instance_id = a.instance()["id"]
    b = fleet.start("b")
    b.cli("instances", "delete", *host)
    if not owner_is_up:
        fleet.stop("a")

    (row,) = b.json("instances", "list", "--deleted")
    assert (row["host"], row["app"], row["id"]) == ("app.localhost", "app", instance_id)
    b.cli("db", "pull", *host, "--out", last := tmp_path / "last.db")
    b.cli("db", "pull", *host, "--snapshot", backup, "--out", first := tmp_path / "first.db")
    assert (data.read(first), data.read(last)) == (["early"], ["early", "late"])
    assert not any(b.data.glob("apps/*/instances/*"))

    b.cli("instances", "undelete", *host)
    assert b.sql("SELECT value FROM notes") == [["early"], ["late"]]
    assert (b.instance()["id"], b.instance()["notices"]) == (instance_id, [])
    assert b.json("instances", "list", "--deleted") == []
    assert [act["action"] for act in b.json("audit")][-3:] == ["pull_kept", "pull_kept", "undelete"]


def test_a_restart_after_a_crash_keeps_the_local_copy_and_the_watchdog_ends_the_apps(fleet):
    a = fleet.start("a")
    a.deploy()
    a.schedule(every="1s")
    first = a.until_events("tick", 6)
    status = fleet.etcd.call("kv/range", key="L2Nhcmxvcy8=", range_end="L2NhcmxvczA=")["kvs"]
    (timer,) = (kv for kv in status if b"status/timers/" in b64decode(kv["key"]))
    assert int(timer["version"]) <= 2  # its declaration, and one fire in the minute

    a.sql("CREATE TABLE kept AS SELECT 42")
    a.stop(9)
    until(lambda: not is_running(first[0]["pid"]), "the watchdog")
    a = fleet.start("a")
    assert (a.sql("SELECT * FROM kept"), a.instance()["notices"]) == ([[42]], [])
    assert "fetched" not in a.cli("logs")


def test_a_healthy_instance_goes_first_and_a_follower_hears_a_box_that_joins_later(fleet):
    a = fleet.start("a")
    web = "test ! -e ~/broken && exec ./app"
    a.cli("deploy", a.project(web=web), "--app", "app")
    with a.api.stream("GET", "/apps/app/logs?follow=true&grep=ping") as following:
        fleet.start("b")
        a.call("PUT", "/apps/app/instances/two.localhost", json={"wait": True})
        a.request("POST", "/say", "ping", host="two.localhost")
        assert "two.localhost" in next(following.iter_lines())
    lead, other = sorted(a.json("instances", "list"), key=lambda row: row["id"])
    assert lead["box"] != other["box"]
    a.cli("run", "--host", lead["host"], "--", "sh", "-c", "touch ~/broken")
    assert a.try_cli("restart", "--host", lead["host"]).returncode == 1
    a.try_cli("deploy", a.project(web=web, version="v2"), "--app", "app")
    assert a.get(host=other["host"]).json()["version"] == "v2"


def test_a_follower_on_another_box_gets_each_line_once_and_in_order(fleet):
    a = fleet.start("a")
    a.deploy()
    b = fleet.start("b")

    def say_all(lines):
        for line in lines:
            a.request("POST", "/say", line)

    for turn, limit in enumerate([200, 1] * 10):
        said = [f"turn {turn}, line {number}" for number in range(40)]
        query = {"follow": True, "grep": f"turn {turn},", "limit": limit}
        with ThreadPoolExecutor() as pool:
            saying = pool.submit(say_all, said)
            with b.api.stream("GET", "/apps/app/logs", params=query) as following:
                lines = (json.loads(line)["text"] for line in following.iter_lines())
                heard = list(takewhile(said[-1].__ne__, lines))
            saying.result()
        left_out = 0 if limit > len(said) else len(said) - 1 - len(heard)
        assert heard == said[left_out:-1]


def test_a_terminal_the_request_log_and_advice_through_another_box(fleet):
    fleet.start("a").deploy()
    b = fleet.start("b")
    with on_a_terminal(b, "run", "bash", "--norc") as terminal:
        terminal.converse("echo $((6*7))\n", "42")
        terminal.resize(30, 100)
        terminal.converse("until stty size | grep -q ^30; do :; done; exit 7\n", "exit")
        assert terminal.process.wait(60) == 7
    for _ in range(5):
        b.get("/health", headers={"User-Agent": "UptimeRobot/2.0"})
    assert [row["path"] for row in b.json("logs", "--requests")] == ["/health"] * 5
    assert b.why()["advice"]["causes"] == ["monitor"]
