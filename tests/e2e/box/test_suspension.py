"""`--sleep suspend`, with real processes."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.waiting import descendants, is_running, until

ROOT = Path(__file__).parents[3]
WHEELS = ROOT / ".tools/wheels"


def is_frozen(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


def until_suspended(box):
    until(lambda: box.instance()["suspended"], "the suspension")
    assert box.instance()["state"] == "asleep"


@pytest.fixture
def box(start_box):
    box = start_box("1s")
    box.deploy()
    box.cli("apps", "set", "--sleep", "suspend")
    return box


def pid_of(box):
    assert box.get().status == 200
    return box.events("listening")[-1]["pid"]


def test_the_same_process_wakes_for_a_visitor_and_a_tick_and_its_data_is_saved(box, tmp_path):
    pid = pid_of(box)
    box.sql("CREATE TABLE notes AS SELECT 'A' AS value")
    until_suspended(box)
    assert is_frozen(pid)
    until(
        lambda: (
            box.json("db", "snapshots", "--host", "app.localhost")
            and not box.instance()["upload_lag_seconds"]
        )
    )
    assert (is_frozen(pid), "is suspended" in box.why()["words"]) == (True, True)
    assert box.json("capacity")["suspended_memory_bytes"] > 0
    assert (pid_of(box), box.sql("SELECT * FROM notes")) == (pid, [["A"]])
    until_suspended(box)
    box.schedule(every="1d")
    box.cli("schedule", "run", "--name", "job")
    assert box.until_events("tick")[0]["pid"] == pid
    assert box.log.count("s, resumed") == 2
    assert box.cli("logs").count("asleep (idle), suspended") >= 2


@pytest.mark.parametrize("change", ["variable", "setting", "restore", "shutdown"])
def test_a_change_ends_a_suspended_process_with_sigterm(box, change):
    pid = pid_of(box)
    box.sql("CREATE TABLE notes AS SELECT 'A' AS value")
    backup = box.call("POST", "/hosts/app.localhost/snapshots")["id"]
    box.sql("DELETE FROM notes")
    until_suspended(box)
    match change:
        case "variable":
            box.cli("env", "set", "A=1")
        case "setting":
            box.cli("apps", "set", "--sleep", "stop")
        case "restore":
            box.call("POST", "/hosts/app.localhost/restore", json={"snapshot": backup})
            assert box.sql("SELECT * FROM notes") == [["A"]]
        case "shutdown":
            assert box.stop() == 0
    box.until_events("web stopped", pid=pid)
    until(lambda: not is_running(pid))


def test_a_killed_process_or_box_costs_the_visitor_only_a_start(box, start_box):
    pid = pid_of(box)
    until_suspended(box)
    os.kill(pid, signal.SIGKILL)
    assert box.request("POST", "/", "body").status == 200
    pid = pid_of(box)
    until_suspended(box)
    os.kill(pid, signal.SIGKILL)
    until(lambda: "its suspended process was killed by signal 9" in box.cli("logs"))
    pid = pid_of(box)
    until_suspended(box)
    box.stop(signal.SIGKILL)
    assert pid_of(start_box()) != pid
    assert (is_running(pid), len(box.events("web stopped", pid=pid))) == (False, 1)


@pytest.mark.skipif(not WHEELS.is_dir(), reason="needs the wheels from `make tools`")
def test_gunicorns_watchdog_does_not_fire(start_box):
    box = start_box("1s", env={"UV_OFFLINE": "1", "UV_FIND_LINKS": str(WHEELS)})
    app = "def app(environ, start):\n    start('200 OK', [])\n    return [b'hello']"
    files = {"hello.py": app, "requirements.txt": "gunicorn", "carlos.toml": 'sleep = "suspend"'}
    web = "gunicorn hello:app --workers 3 --timeout 4 --bind 127.0.0.1:$PORT"
    box.cli("deploy", box.project(web=web, files=files), "--app", "app")
    until(lambda: box.get() and box.cli("logs").count("Booting worker") == 3)
    until_suspended(box)
    frozen = {pid for pid in descendants(box.process.pid) if is_running(pid) and is_frozen(pid)}
    longer_than_its_timeout = time.monotonic() + 5
    until(lambda: time.monotonic() > longer_than_its_timeout)
    assert [box.request("POST", "/", "body").body for _ in range(6)] == [b"hello"] * 6
    until_suspended(box)
    assert (len(frozen), all(map(is_running, frozen))) == (4, True)
    assert "WORKER TIMEOUT" not in box.cli("logs")
