"""A real Caddy in front of the box, with certificates from pebble."""

import asyncio
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from websockets.asyncio.client import connect

from tests.support.box import refusal, run_cli
from tests.support.pebble import pebble
from tests.support.reloading import Visitors, as_systemd, installed, reload
from tests.support.waiting import is_running, until

HOST, CONSOLE = "app.apps.example", "console.apps.example"
TLS = ["--tls", "--domain", "apps.example"]

needs_programs = pytest.mark.skipif(
    not all(map(shutil.which, ["caddy", "pebble", "pebble-challtestsrv", "curl", "openssl"])),
    reason="needs caddy, pebble, curl and openssl",
)


@pytest.fixture
def authority(tmp_path):
    with pebble(tmp_path) as running:
        yield running


def handshake(authority, host):
    trust = ssl.create_default_context(cafile=authority.root)
    plain = socket.create_connection(("127.0.0.1", authority.https), 60)
    return trust.wrap_socket(plain, server_hostname=host)


def curl(authority, url, *options):
    command = ["curl", "-qsS", "--noproxy", "*", "--connect-to", "::127.0.0.1:", "--max-time", "60"]
    command += ["--cacert", authority.root, *options, url]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def caddy_of(box):
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            if link.readlink() == box.data / "box/caddy":
                return int(link.parent.name)
    return None


@needs_programs
def test_certificates_on_demand_http2_and_a_websocket(authority, start_box):
    box, port = start_box("1s", *TLS, *authority.options), authority.https
    box.deploy()
    box.until_state("asleep", HOST)
    with pytest.raises(ssl.SSLError):
        handshake(authority, "unknown.apps.example")
    assert authority.issued() == 0
    handshake(authority, HOST).close()
    assert (authority.issued(), len(box.events("start"))) == (1, 1)

    forged = ["X-Forwarded-For: 203.0.113.9", "Forwarded: for=x", "X-Forwarded-Port: 1"]
    options = ["--interface", "127.0.0.2", "-w", " %{http_version}", *(f"-H{h}" for h in forged)]
    body, _, version = curl(authority, f"https://{HOST}:{port}/env", *options).rpartition(" ")
    assert (version, json.loads(body)["env"]["CARLOS_URL"]) == ("2", f"https://{HOST}:{port}")
    seen = box.events("request", target="/env")[0]["headers"]
    assert {name: value for name, value in seen.items() if "forwarded" in name} == {
        "x-forwarded-for": "127.0.0.2",
        "x-forwarded-proto": "https",
        "x-forwarded-host": f"{HOST}:{port}",
    }

    # Not the threaded client: its reader races its writer on OpenSSL's state.
    async def echo():
        trust = ssl.create_default_context(cafile=authority.root)
        caddy = {"host": "127.0.0.1", "port": port, "proxy": None, "ssl": trust}
        async with asyncio.timeout(60), connect(f"wss://{HOST}/ws", **caddy) as websocket:
            await websocket.send("hello")
            return await websocket.recv(), box.why(HOST)["in_flight"]

    assert asyncio.run(echo()) == ("hello", 1)
    box.until_state("asleep", HOST)

    moved = curl(authority, f"http://{HOST}:{authority.http}/a?b", "-w", "%{redirect_url}")
    assert moved == f"https://{HOST}:{port}/a?b"
    assert f"{CONSOLE} has a certificate" in box.cli("doctor")
    box.cli("domains", "attach", "custom.example")
    assert "pid" in curl(authority, f"https://custom.example:{port}/")

    token = ["-H", f"Authorization: Bearer {box.token}", "--interface", "127.0.0.3", "-XPOST"]
    link = curl(authority, f"https://{CONSOLE}:{port}/v1/accounts/-/console-link", *token)
    assert box.json("audit")[-1]["client"] == "127.0.0.3"
    assert "Secure" in curl(authority, f"https://{CONSOLE}:{port}{json.loads(link)['path']}", "-i")


@needs_programs
def test_caddy_is_supervised(authority, start_box):
    box = start_box("15m", *TLS, *authority.options)
    box.deploy()
    handshake(authority, HOST).close()
    os.kill(first := caddy_of(box), 9)

    def is_back():
        with suppress(OSError):
            return handshake(authority, HOST)

    until(is_back).close()
    second = caddy_of(box)
    box.stop(9)
    box = start_box("15m", *TLS, *authority.options)
    assert "pid" in curl(authority, f"https://{HOST}:{authority.https}/")
    assert (first != second, is_running(second), authority.issued()) == (True, False, 1)
    box.stop()
    assert caddy_of(box) is None


def connect_to(authority):
    trust = ssl.create_default_context(cafile=authority.root)
    connection = http.client.HTTPSConnection(HOST, authority.https, timeout=60, context=trust)
    connection._create_connection = lambda *_: socket.create_connection(
        ("127.0.0.1", authority.https), 60
    )
    return connection


@needs_programs
def test_caddy_serves_through_a_reload(authority, start_box, tmp_path):
    box = start_box("15m", *TLS, *authority.options, command=installed(tmp_path))
    box.deploy()
    box.sql("CREATE TABLE visits (name)", HOST)
    caddy = caddy_of(box)
    with Visitors(lambda: connect_to(authority), HOST) as visitors:
        reload(box)
        visitors.until_more()
    assert (visitors.failures, visitors.lost(box), caddy_of(box)) == ([], set(), caddy)
    assert "ok" in curl(authority, f"https://{CONSOLE}:{authority.https}/healthz")
    assert (box.stop(), caddy_of(box)) == (0, None)


@needs_programs
def test_caddy_takes_its_ports_from_systemd_or_says_that_it_is_too_old(
    authority, start_box, tmp_path
):
    version = subprocess.check_output(["caddy", "version"], text=True)
    is_too_old = re.match(r"v?2\.[678]\.", version)
    with (
        socket.create_server(("127.0.0.1", authority.https)) as https,
        socket.create_server(("127.0.0.1", authority.http)) as plain,
    ):
        command, passed = (
            installed(tmp_path, as_systemd(https, plain)),
            [https.fileno(), plain.fileno()],
        )
        options = [*TLS, *authority.options]
        if is_too_old:
            ports = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
            serve = ["serve", "--data", tmp_path / "data", *ports, *options]
            result = run_cli(*serve, command=command, pass_fds=passed)
            assert "install 2.9 or newer" in result.stderr.splitlines()[-1]
            return
        box = start_box("15m", *options, command=command, passed=passed)
        box.deploy()
        url = f"https://{HOST}:{authority.https}/"
        assert "pid" in curl(authority, url)
        box.kill()
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(curl, authority, url)
            start_box("15m", *options, command=command, passed=passed)
            assert "pid" in waiting.result()


@needs_programs
def test_a_port_that_is_taken_stops_the_start(authority, tmp_path):
    ports = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
    with socket.create_server(("127.0.0.1", authority.https)):
        result = run_cli("serve", "--data", tmp_path / "data", *ports, *TLS, *authority.options)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "address already in use" in result.stderr.splitlines()[-1]


def test_without_caddy_or_a_domain(tmp_path):
    serve, env = ["serve", "--data", tmp_path / "data"], {"PATH": str(tmp_path)}
    assert "apt install caddy" in refusal(run_cli(*serve, *TLS, env=env))
    assert "--domain" in refusal(run_cli(*serve, "--tls", env=env))


def test_behind_the_operators_own_proxy_with_json_logs(start_box):
    box = start_box("15m", "--behind-https", "--log-format", "json")
    box.deploy()
    assert box.instance()["url"] == "https://app.localhost"
    box.stop()
    lines = [json.loads(line) for line in box.log.splitlines()]
    assert any(line.items() >= {"host": "app.localhost", "event": "woke"}.items() for line in lines)
