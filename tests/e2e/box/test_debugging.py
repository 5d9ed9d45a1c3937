"""`run` on a terminal and without the app, the request log, and the advice of `why`."""

import json
import shlex
import termios
from base64 import b64encode

import pytest

from tests.support.terminal import on_a_terminal
from tests.support.waiting import is_running, until


def test_bash_has_a_terminal_that_resizes_and_takes_ctrl_c(start_box):
    box = start_box()
    box.deploy()
    with on_a_terminal(box, "run", "bash", "--norc") as terminal:
        terminal.converse("stty size; echo $((6*7)) > /dev/tty\n", "24 80\r\n42")
        terminal.converse("echo $((7*8)) > /dev/stderr\n", "56\r\n")
        terminal.resize(50, 132)
        terminal.converse("until stty size | grep -q ^50; do :; done; stty size\n", "50 132")
        terminal.converse("(echo begun$((1+1)); exec sleep 999)\n", "begun2")
        terminal.converse("\x03", "^C")
        terminal.converse("echo status=$?; exit 7\n", "status=130")
        assert terminal.process.wait(60) == 7
        assert termios.tcgetattr(terminal.own_end)[3] & termios.ECHO
    assert [row["action"] for row in box.json("audit")].count("run") == 1
    assert "terminal" not in box.cli("audit")


def test_run_with_piped_input_or_a_line_of_shell(start_box):
    box = start_box()
    box.deploy()
    assert "use `run -i`" in box.try_cli("run", "cat", input="lost").stderr
    assert box.try_cli("run", "cat", input="").stderr == ""
    assert "bash -c 'echo a'" in box.try_cli("run", "echo a").stderr
    assert "42" in box.cli("run", "-t", "python3", input="print(6*7)\n")
    assert "UNENDED" in box.cli("run", "-t", "tr", "a-z", "A-Z", input="unended")


def test_a_terminal_ends_with_its_client_and_takes_no_other_tokens_keys(start_box):
    box = start_box()
    box.deploy()
    command = {"args": ["bash", "--norc"], "terminal": {}}
    other = box.cli("tokens", "create", "--name", "other", "--app", "app").split()[0]
    with box.api.stream("POST", "/hosts/app.localhost/run", json=command) as stream:
        lines = map(json.loads, stream.iter_lines())
        key = next(line["terminal"] for line in lines if "terminal" in line)
        route = f"/hosts/app.localhost/terminals/{key}"
        assert (
            box.api.post(route, json={}, headers={"Authorization": f"Bearer {other}"}).status_code
            == 404
        )
        box.call(
            "POST",
            route,
            json={"keys": b64encode(f"echo $$ > {box.shared}/pid\n".encode()).decode()},
        )
        noted = box.shared / "pid"
        pid = box.pid_of(until(lambda: noted.exists() and noted.read_text()))
        assert pid
    until(lambda: not is_running(pid), timeout=15)
    until(lambda: box.api.post(route, json={}).status_code == 404)


@pytest.mark.parametrize("line", ["release", "web"])
def test_run_works_when_the_app_cannot_start_and_what_it_writes_is_kept(start_box, line):
    box = start_box()
    needs = 'test -e "$CARLOS_DATA_DIR/mended"'
    project = (
        box.project(f"release: {needs}")
        if line == "release"
        else box.project(web=f"{needs} && ./app")
    )
    assert box.try_cli("deploy", project, "--app", "app").returncode == 1
    with on_a_terminal(box, "run", "bash", "--norc") as terminal:
        terminal.converse('touch "$CARLOS_DATA_DIR/mended"; echo $((6*7))\n', "42")
        assert "running without the app" in terminal.seen
        assert box.get().status == 503
        terminal.converse("exit\n", "exit")
        assert terminal.process.wait(60) == 0
    box.until_state("failed")
    box.cli("restart")
    assert box.get().status == 200


def test_run_warns_if_a_failed_migration_has_left_it_on_the_old_version(start_box):
    box = start_box()
    box.cli("deploy", box.project(), "--app=app", "--version=v1")
    box.cli("ship", box.project("release: false"), "--app=app", "--version=v2")
    box.cli("promote", "v2")
    until(lambda: box.instance()["reason"])
    result = box.try_cli("run", "--all", "--", "true")
    assert result.returncode == 0
    assert "running on version v1, as version v2 could not migrate" in result.stderr


def test_the_request_log(start_box):
    box = start_box("1s")
    box.deploy()
    box.cli("apps", "set", "--block", "*.php")
    box.until_state("asleep")
    box.get("/a?token=secret", headers={"User-Agent": "a \x9b2J browser".encode()})
    box.request("POST", "/b?status=418", "body")
    box.get("/c.php")
    rows = box.json("logs", "--requests")
    facts = [(row["method"], row["path"], row["status"], row["woke"]) for row in rows]
    assert facts == [
        ("GET", "/a", 200, True),
        ("POST", "/b", 418, False),
        ("GET", "/c.php", 404, False),
    ]
    assert (rows[0]["user_agent"], rows[0]["seconds"] > 0) == ("a \x9b2J browser", True)
    assert "\x9b" not in box.cli("logs", "--requests")
    with box.start_cli("logs", "--requests", "-f", "--grep", "/c", stdout=-1) as following:
        assert "/c.php" in following.stdout.readline()
        box.get("/c2")
        assert "GET /c2 200" in following.stdout.readline()
        following.terminate()
    box.stop()
    assert len(start_box().json("logs", "--requests")) == 4


def test_why_names_a_monitor_and_its_advice_lets_the_instance_sleep(start_box):
    box = start_box("2s")
    box.cli("deploy", box.project(files={"carlos.toml": 'passive = ["/ping"]'}), "--app", "app")

    def poll():
        return box.get("/health", headers={"User-Agent": "Uptime-Kuma/1.23"})

    advice = until(lambda: poll() and box.why()["advice"])
    assert "a monitor (Uptime-Kuma/1.23) polling /health" in box.cli("why", "app.localhost")
    assert "Change passive in carlos.toml too" in box.cli("why")
    assert advice["commands"] == ["carlos apps set --app app --passive /ping --passive /health"]
    box.cli(*shlex.split(advice["commands"][0])[1:])
    until(lambda: poll().body == b"asleep\n")
    assert box.why()["advice"] is None
