"""The box's own life, and what it promises an app's process."""

import resource
import signal
import socket
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import pytest

from tests.support.box import run_cli
from tests.support.waiting import is_running, until


def test_a_process_gets_the_contracts_arguments_and_environment(start_box):
    box = start_box("1s", env={"THE_BOXES_SECRET": "1"})
    box.deploy()
    box.cli("instances", "create", "--host", "b.example", "--env", "GREETING=a=b c", "--wait")
    first = box.get("/env", host="b.example").json()
    env = first["env"]
    assert first["argv"] == ["--socket", env["CARLOS_SOCKET"], "--db", env["CARLOS_DB"]]
    assert first["cwd"] == env["CARLOS_DATA_DIR"] == str(Path(env["CARLOS_DB"]).parent)
    assert env["CARLOS_HOST"] == env["CARLOS_HOSTS"] == "b.example"
    assert (env["CARLOS_URL"], env["CARLOS_REGION"]) == (f"http://b.example:{box.port}", "local")
    assert env["GREETING"] == "a=b c"
    assert not {"THE_BOXES_SECRET", "CARLOS_DATA"} & set(env)
    assert all(start["control"] for start in box.events("start"))

    box.until_state("asleep", "b.example")
    assert not Path(env["CARLOS_CONTROL_SOCKET"]).exists()
    again, other = (box.get("/env", host=h).json()["env"] for h in ("b.example", "app.localhost"))
    assert again["CARLOS_SOCKET"] != env["CARLOS_SOCKET"]
    for secret in ("CARLOS_ADMIN_TOKEN", "CARLOS_INSTANCE_KEY"):
        assert again[secret] == env[secret] != other[secret]
        stored = b"".join(path.read_bytes() for path in (box.data / "box").glob("*.db*"))
        assert env[secret].encode() not in stored

    for target in ("/", "/api/next-due"):
        headers = box.events("probe", host="b.example", target=target)[0]["headers"]
        assert headers["host"] == headers["x-forwarded-host"] == f"b.example:{box.port}"
        assert headers["x-forwarded-proto"] == "http"
    assert headers["authorization"] == f"Bearer {env['CARLOS_ADMIN_TOKEN']}"


def test_a_sleep_ends_all_that_the_app_started(start_box):
    box = start_box("2s")
    box.deploy()
    children = list(map(box.pid_of, box.get("/children").json()))
    assert all(map(is_running, children))
    box.until_state("asleep")
    assert not any(map(is_running, [*children, *(e["pid"] for e in box.events("start"))]))


def test_sigterm_lets_a_request_finish_and_stops_every_instance(start_box):
    box = start_box()
    box.deploy()
    box.deploy("other")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(box.get, "/?gate=answer")
        box.until_events("request")
        box.process.send_signal(signal.SIGTERM)
        box.until_events("web stopped", host="other.localhost")
        with pytest.raises(ConnectionRefusedError):
            box.get()
        box.open_gate("answer")
        assert answer.result().status == 200
    assert box.process.wait(60) == 0
    assert not any(is_running(start["pid"]) for start in box.events("start"))


def test_after_sigkill_leftovers_stop_first_and_an_unfinished_tick_comes_again(start_box):
    box = start_box()
    box.deploy()
    children = list(map(box.pid_of, box.get("/children").json()))
    box.schedule(path="/tick?gate=finish", cron="@yearly")
    box.cli("schedule", "run", "--name", "job")
    [first] = box.until_events("tick")
    (leftover := (box.data / "box" / "sockets").resolve() / "leftover").touch()
    box.stop(signal.SIGKILL)
    assert is_running(first["pid"])
    assert "no box is running" in box.try_cli("apps", "list").stderr

    box = start_box()
    assert not any(map(is_running, [first["pid"], *children]))
    assert not leftover.exists()
    second = box.until_events("tick", 2)[1]
    assert second["headers"]["x-carlos-schedule-at"] == first["headers"]["x-carlos-schedule-at"]
    assert box.events("web stopped")[0]["time"] < box.events("start")[1]["time"]
    box.open_gate("finish")
    until(lambda: box.timers()[0]["last_status"] == "ok")

    with closing(sqlite3.connect(box.data / "box" / "journal.db")) as journal:
        ends = journal.execute("SELECT at, data FROM events WHERE kind = 'slept'").fetchall()
    [(at, data)] = ends
    assert "box lost" in data
    assert at < box.events("web stopping")[0]["time"]


def test_a_second_box_on_the_directory_is_refused_and_disturbs_nothing(start_box):
    box = start_box()
    box.deploy()
    pid = box.get().json()["pid"]
    second = box.try_cli("serve", "--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0")
    assert second.returncode == 1
    assert second.stderr.startswith(f"carlos: another box is running on {box.data}")
    assert box.get().json()["pid"] == pid
    assert box.json("apps", "list")[0]["name"] == "app"


@pytest.mark.parametrize("option", ["--listen", "--console-listen"])
def test_a_port_in_use_gets_one_line_and_creates_nothing(tmp_path, option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        free = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
        result = run_cli("serve", "--data", tmp_path / "data", *free, option, address)
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    assert f"{address}: address already in use" in line
    assert option in line
    assert not (tmp_path / "data").exists()


def test_a_directory_of_a_newer_format_or_without_its_key_is_refused(start_box):
    box = start_box()
    box.stop()
    serve = ["serve", "--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
    (box.data / "box" / "secret.key").unlink()
    assert "secret.key is missing" in box.try_cli(*serve).stderr
    (box.data / "format").write_text("99\n")
    assert "has format 99" in box.try_cli(*serve).stderr


def test_only_the_operator_can_read_the_token_and_the_health_check_needs_none(start_box):
    box = start_box()
    for name in ("operator-token", "secret.key"):
        assert stat.S_IMODE((box.data / "box" / name).stat().st_mode) == 0o600
    assert httpx.get(f"{box.console}/healthz", trust_env=False).status_code == 200


def test_a_deploy_cut_short_by_a_shutdown_says_so_and_promotes_nothing(start_box):
    box = start_box()
    box.deploy()
    with ThreadPoolExecutor() as pool:
        deploying = pool.submit(box.try_cli, "deploy", box.release(start_gate="never"), "-a", "app")
        box.until_events("start", 2)
        assert box.stop() == 0
    assert (
        deploying.result().stderr.splitlines()[-1]
        == "carlos: the box shut down before this was finished"
    )
    assert start_box().get().json()["version"] == "v1"


def test_running_out_of_descriptors_is_reported_and_survived(start_box):
    box = start_box("1s")
    box.deploy()
    box.until_state("asleep")
    box.schedule(every="1s")
    box.cli("instances", "create", "--host", "other.localhost")
    resource.prlimit(box.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    with ExitStack() as held:
        for _ in range(150):
            held.enter_context(socket.create_connection(("127.0.0.1", box.port)))

        def is_reported():
            held.enter_context(socket.create_connection(("127.0.0.1", box.port)))
            return "all 100 descriptors are in use" in box.log

        until(is_reported)
        until(
            lambda: (
                held.enter_context(socket.create_connection(("127.0.0.1", box.port)))
                and "retrying" in box.log
            )
        )
    until(lambda: "descriptors are free again" in box.log)
    for host in ("app.localhost", "other.localhost"):
        until(lambda host=host: box.get(host=host).status == 200)


def test_a_box_short_of_memory_puts_the_idle_to_sleep(start_box):
    box = start_box("15m", "--min-free-memory", "1000TB")
    box.deploy()
    box.until_state("asleep")
    assert "short of memory" in box.cli("why", "app.localhost")
    assert "put to sleep early 1x" in box.cli("usage")
    assert box.get().status == 200
