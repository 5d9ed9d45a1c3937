"""Replacing the box's process while visitors come."""

import os
import pty
import shutil
import signal
import socket
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.box import CARLOS, refusal, run_cli
from tests.support.reloading import Visitors, as_systemd, installed, open_websocket, reload
from tests.support.targets import needs_cgroups, needs_networks
from tests.support.waiting import until


def test_a_reload_runs_the_new_version_and_fails_no_request(start_box, tmp_path):
    box = start_box(command=installed(tmp_path))
    box.deploy()
    box.deploy("chat", stop_gate="never")
    box.sql("CREATE TABLE visits (name)")
    with (
        Visitors(box.connect) as visitors,
        open_websocket(box, "chat.localhost") as stream,
        socket.create_connection(("127.0.0.1", box.port), 60) as halfway,
    ):
        halfway.sendall(b"GET / HTTP/1.1\r\nHost: app.loc")
        installed(tmp_path, "import carlos; carlos.__version__ = '99.0'")
        assert box.cli("reload") == "Reloaded. The box runs carlos 99.0.\n"
        assert stream.recv(1) == b""
        halfway.sendall(b"alhost\r\n\r\n")
        assert b" 200 " in halfway.recv(4096)

        box.process.send_signal(signal.SIGHUP)
        until(lambda: box.log.count("serving apps on") == 3, "the second reload", timeout=90)
        visitors.until_more()
    assert (visitors.failures, visitors.lost(box)) == ([], set())
    assert (len(box.events("web stopping", host="chat.localhost")), box.process.poll()) == (1, None)
    children = Path(f"/proc/{box.process.pid}/task/{box.process.pid}/children").read_text().split()
    assert not any(") Z " in Path(f"/proc/{pid}/stat").read_text() for pid in children)
    assert box.stop() == 0


def test_a_slow_request_finishes_and_holds_up_no_other(start_box, tmp_path):
    box = start_box(command=installed(tmp_path))
    box.deploy()
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(box.get, "/?gate=slow")
        box.until_events("request", target="/?gate=slow")
        box.call("POST", f"{box.console}/v1/reload")
        pids = {box.get().json()["pid"] for _ in range(50)}
        box.open_gate("slow")
        assert pids == {slow.result().json()["pid"]}
    until(lambda: box.get().json()["pid"] not in pids, "the reload", timeout=90)


def test_a_slow_call_of_the_api_holds_a_reload_back(start_box, tmp_path):
    box = start_box(command=installed(tmp_path))
    token = (box.data / "box/operator-token").read_text()
    body = b'{"name": "late"}'
    with closing(HTTPConnection(urlsplit(box.console).netloc, timeout=60)) as slow:
        headers = {"Authorization": f"Bearer {token}", "Content-Length": str(len(body))}
        slow.request(
            "POST", "/v1/accounts", body[:1], headers | {"Content-Type": "application/json"}
        )
        old = box.call("POST", f"{box.console}/v1/reload")
        for _ in range(200):
            assert box.call("GET", f"{box.console}/v1/process") == old
        slow.send(body[1:])
        assert slow.getresponse().status == 200
    until(lambda: box.log.count("serving apps on") == 2, "the reload", timeout=90)


def test_the_old_version_serves_on_if_the_new_one_cannot_start(start_box, tmp_path):
    box = start_box(command=installed(tmp_path))
    box.deploy()
    pid = box.get().json()["pid"]
    installed(tmp_path, "import sys; sys.modules['uvicorn'] = None")
    message = refusal(run_cli("reload", env=box.env))
    assert "cannot start: ModuleNotFoundError" in message
    route = "apps.routes.get('/route', response_model=range)(lambda: None)"
    installed(tmp_path, f"from carlos.control.api import apps\n{route}")
    assert "FastAPIError" in refusal(run_cli("reload", env=box.env))

    installed(tmp_path)
    with closing(sqlite3.connect(box.data / "box/meter.db")) as db:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        db.execute("PRAGMA user_version = 999")
        assert "meter.db" in refusal(run_cli("reload", env=box.env))
        db.execute(f"PRAGMA user_version = {version}")
    assert box.get().json()["pid"] == pid
    box.expects_traceback = True


@needs_cgroups
@needs_networks
def test_a_box_serves_on_if_after_a_reload_it_could_not_keep_apps_apart(start_box, tmp_path):
    (programs := tmp_path / "programs").mkdir()
    (programs / "slirp4netns").symlink_to(shutil.which("slirp4netns"))
    box = start_box(command=installed(tmp_path), env={"PATH": str(programs)})
    box.cli("accounts", "create", "alice")
    (programs / "slirp4netns").unlink()
    message = refusal(run_cli("reload", env=box.env))
    assert ("this box has members" in message, "install slirp4netns" in message) == (True, True)
    assert len(box.json("accounts", "list")) == 2

    (programs / "caddy").symlink_to("/bin/false")  # a trial only looks for it
    trial = box.env | {"CARLOS_TRIAL_DATA": str(tmp_path / "trial")}
    with_tls = run_cli("serve", "--tls", "--domain", "box.example", env=trial)
    assert "with --tls the box serves other machines" in refusal(with_tls)


def test_connections_wait_in_systemds_socket_while_the_box_is_down(start_box, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as held, ThreadPoolExecutor() as pool:
        listen = "--listen", f"127.0.0.1:{held.getsockname()[1]}"
        command = installed(tmp_path, as_systemd(held))
        box = start_box("15m", *listen, command=command, passed=[held.fileno()])
        box.deploy()
        reload(box)
        box.kill()
        waiting = pool.submit(box.get)
        start_box("15m", *listen, command=command, passed=[held.fileno()])
        assert waiting.result().status == 200

        serve = ["serve", "--data", tmp_path / "other"]
        result = run_cli(*serve, command=command, pass_fds=[held.fileno()])
        assert "which no option names" in refusal(result)
        serve += ["--listen", f"127.0.0.2:{held.getsockname()[1]}"]
        result = run_cli(*serve, command=command, pass_fds=[held.fileno()])
        assert f"listens on {listen[1]}, which no option names" in refusal(result)


def test_a_box_ends_with_its_terminal(tmp_path):
    ours, theirs = pty.openpty()
    ports = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
    command = ["setsid", "--ctty", *CARLOS, "serve", "--data", str(tmp_path), *ports]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as box:
        try:
            os.close(theirs)
            said = b""
            while b"serving apps" not in said:
                said += os.read(ours, 4096)
            os.close(ours)
            assert box.wait(60) in (0, 120)  # Python's status when it cannot flush stderr
        finally:
            box.kill()
