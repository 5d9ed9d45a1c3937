"""Variables, secrets, logs, run and screened paths, on a real box."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from carlos.db.journal.app_log import FILE_BYTES
from tests.support.box import refusal
from tests.support.waiting import is_running, until

SECRET = "correct horse"


def deployed(start_box, *options):
    box = start_box(*options)
    box.deploy()
    return box


def test_an_instances_variables_override_the_apps_and_reach_its_process(start_box, tmp_path):
    box = deployed(start_box)
    (tmp_path / ".env").write_bytes(b"\xef\xbb\xbfexport A='app'\r\n# note\r\nB=app\r\nC=app\r\n")
    box.cli("env", "import", ".env")
    box.cli("env", "set", "--host", "app.localhost", "B=instance")
    box.cli("env", "unset", "C")
    env = box.get("/env").json()["env"]
    assert [env.get(name) for name in "ABC"] == ["app", "instance", None]
    assert box.json("env", "list", "--host", "app.localhost") == [
        {"name": "A", "value": "app", "host": None},
        {"name": "B", "value": "instance", "host": "app.localhost"},
    ]
    assert "'C' is not set" in refusal(box.try_cli("env", "unset", "C"))
    assert "are the box's" in refusal(box.try_cli("env", "set", "CARLOS_DB=x"))


def test_an_import_keeps_secrets_secret_and_says_when_to_build_again(start_box, tmp_path):
    box = start_box()
    (tmp_path / ".env").write_text(f'NAME=Notes\nFROM="${{NAME}}"\nSTRIPE_SECRET_KEY={SECRET}')
    said = box.cli("env", "import", "--app", "app", ".env")
    assert "set NAME, FROM for app\nset STRIPE_SECRET_KEY for app as secrets" in said
    assert "deploy" not in said
    box.cli("deploy", box.project("build: true"), "--app", "app")
    assert "`carlos deploy`" in box.cli("secrets", "set", "WORD=first")
    assert "`carlos deploy`" in box.cli("env", "import", "-", input="WORD=second")
    assert [row["name"] for row in box.json("env", "list")] == ["FROM", "NAME"]
    env = box.get("/env").json()["env"]
    assert (env["FROM"], env["STRIPE_SECRET_KEY"], env["WORD"]) == ("Notes", SECRET, "second")


def test_an_import_warns_of_a_no_break_space(start_box):
    done = start_box().try_cli("env", "import", "--app", "app", "-", input="A=b\xa0c\nD=e f")
    assert (done.returncode, "no-break space in A, and" in done.stderr) == (0, True)


def test_a_secret_reaches_the_app_and_shows_nowhere(start_box):
    box = deployed(start_box)
    shown = [box.cli("secrets", "set", "WORD", input=f"{SECRET}\n")]
    seen = box.get("/env").json()
    assert seen["env"]["WORD"] == SECRET
    box.request("POST", "/say", f"it is {SECRET}")
    project = box.project('build: echo "$WORD"', web='echo "$WORD"')
    failed = box.try_cli("deploy", project, "--app", "app")
    assert failed.stderr.count("| [secret]") == 2
    shown += [failed.stderr, refusal(box.try_cli("secrets", "set", SECRET, input="x"))]
    for listing in (["secrets", "list"], ["env", "list"], ["instances", "list"], ["logs"]):
        shown += [box.cli(*listing), box.cli(*listing, "--json")]
    assert "it is [secret]" in shown[-1]
    box.stop()
    assert SECRET not in str([shown, seen["argv"], box.log])
    on_disk = (path for path in box.data.rglob("*") if path.is_file())
    assert [path for path in on_disk if SECRET.encode() in path.read_bytes()] == []
    assert list(box.data.glob("store/**/*.key")) == []


def test_logs_are_one_timeline_that_can_be_read_asleep(start_box):
    box = deployed(start_box, "2s")
    box.cli("instances", "create", "--host", "two.localhost", "--wait")
    box.schedule(every="1d")
    box.call("POST", "/apps/app/schedules/job/run", params={"host": "app.localhost"})
    until(lambda: box.json("schedule", "history"))
    box.request("POST", "/say", "Hello\n\x1b[2Jthere")
    box.request("POST", "/crash")
    box.until_state("asleep")
    rest = box.cli("logs", "--host", "app.localhost")
    for line in ("waking (command)", "tick job: ok", "web     Hello", "\\x1b[2Jthere", "crashed"):
        _, found, rest = rest.partition(line)
        assert found, line
    assert ("two.localhost" in box.cli("logs"), "two.localhost" in rest) == (True, False)
    (hello,) = box.json("logs", "--grep", "hello")
    assert "tick job" not in box.cli("logs", "--since", hello["at"])
    assert len(box.json("logs", "--since", "1h", "-n", "3")) == 3
    assert "bad time" in refusal(box.try_cli("logs", "--since", "yesterday"))
    assert box.instance()["state"] == "asleep"
    (tick,) = box.json("schedule", "history", "--name", "job")
    assert (tick["status"], tick["code"], tick["seconds"] > 0) == ("ok", 200, True)


def test_logs_follow(start_box):
    box = deployed(start_box)
    box.request("POST", "/say", "line 1")
    follower = box.start_cli("logs", "-f", "--json", "--grep", "line", stdout=subprocess.PIPE)
    try:
        assert json.loads(follower.stdout.readline())["text"] == "line 1"
        box.request("POST", "/say", "other\nline 2")
        assert json.loads(follower.stdout.readline())["text"] == "line 2"
    finally:
        follower.kill()
        follower.communicate()


def test_a_flood_is_bounded_on_disk(start_box):
    box = deployed(start_box)
    box.request("POST", f"/say?times={5 * FILE_BYTES // 1000}", "x" * 1000)
    box.request("POST", "/say", "the end")
    until(lambda: box.json("logs", "--grep", "the end"))
    size = sum(path.stat().st_size for path in box.data.glob("apps/*/instances/*/output*"))
    assert FILE_BYTES < size < 2.2 * FILE_BYTES


def test_run_passes_arguments_streams_and_status(start_box):
    box = deployed(start_box)
    script = 'cat; echo "$1 $CARLOS_HOST" >&2; head -c 3000000 /dev/zero; exit 7'
    result = box.try_cli("run", "-i", "--", "sh", "-c", script, "-", "$(a) --b", input="in")
    assert (result.returncode, result.stderr) == (7, "$(a) --b app.localhost\n")
    assert result.stdout == "in" + "\0" * 3_000_000
    assert box.try_cli("run", "--", "no-such-program").returncode == 127
    assert box.try_cli("run", "--", "sh", "-c", "kill -9 $$").returncode == 137


def test_run_holds_the_instance_as_a_tick_does_and_ends_with_its_client(start_box):
    box = deployed(start_box, "1s")
    box.until_state("asleep")
    command = box.start_cli("run", "sh", "-c", "echo $$; exec sleep 99", stdout=subprocess.PIPE)
    assert (pid := box.pid_of(command.stdout.readline()))
    box.cli("instances", "create", "--host", "clock.localhost", "--wait")
    box.until_state("asleep", "clock.localhost")
    assert (box.why()["verdict"], box.why()["last_visit"]) == ("in flight", None)
    command.kill()
    command.communicate()
    box.until_state("asleep")
    assert not is_running(pid)


def test_the_app_module_sets_and_cancels_timers_with_nothing_installed(start_box):
    box = start_box()
    box.cli("deploy", box.project(), "--app", "app")
    script = """if True:
        from datetime import timedelta
        from carlos.app import cancel_timer, set_timer
        for name in ("one", "two"):
            set_timer(name, timedelta(days=1), "/remind")
        cancel_timer("one")
        set_timer("Bad Name", timedelta(), "/")
    """
    result = box.try_cli("run", "--", sys.executable, "-S", "-c", script)
    assert "TimerError: bad schedule name" in result.stderr
    assert [timer["name"] for timer in box.timers()] == ["two"]


def test_the_edge_answers_for_a_sleeper_on_screened_paths(start_box):
    box = deployed(start_box, "1s")
    box.cli("apps", "set", "--passive", "/healthz", "--block", "/wp-*", "--block", "*.php")
    assert box.get().json()

    def monitor_finds_it_asleep():
        response = box.get("/healthz")
        assert response.status == 200
        return response.body == b"asleep\n"

    until(monitor_finds_it_asleep)
    box.until_state("asleep")
    assert (box.get("/x.php").status, box.instance()["state"]) == (404, "asleep")
    assert "bad path pattern" in refusal(box.try_cli("apps", "set", "--block", "wp-*"))
    box.cli("apps", "set", "--block", "")
    assert box.get("/x.php").status == 200


def test_the_guides_sign_up_call_works_as_curl_sends_it(start_box):
    box = deployed(start_box)
    guide = (Path(__file__).parents[3] / "docs" / "per-customer.md").read_text()
    body, form = re.search("-d '(.*)'", guide)[1], "application/x-www-form-urlencoded"
    route = "/apps/app/instances/acme.localhost"
    assert box.call("PUT", route, content=body, headers={"Content-Type": form})["state"] == "awake"
    assert box.get("/env", host="acme.localhost").json()["env"]["FIRST_PASSWORD"] == "…"


def test_usage_is_how_long_the_processes_lived(start_box):
    box = deployed(start_box, "12s")  # long beside the set-up of a wake, which is metered too
    box.until_state("asleep")
    sent = sum(len(box.get(f"/{'x' * 5000}").body) for _ in range(3))
    box.until_state("asleep")
    ends = zip(box.events("start"), box.events("web stopped"), strict=True)
    lived = sum(stop["uptime"] - start["born"] for start, stop in ends)
    (row,) = box.json("usage")
    assert row["awake_seconds"] == pytest.approx(lived, rel=0.02)
    assert row["awake_seconds"] == pytest.approx(sum(row["by_cause"].values()))
    assert (row["wakes"], row["requests"], 0 < row["egress_bytes"] - sent < 1000) == (2, 3, True)
    (line,) = csv.DictReader(box.cli("usage", "--csv", "--since", "1h").splitlines())
    assert float(line["seconds: window after a visit"]) == row["by_cause"]["window after a visit"]
    assert "% deploy or command" in box.cli("usage")
    assert row["memory_gb_hours"] / (row["awake_seconds"] / 3600) == pytest.approx(0.012, abs=0.01)

    (instance,) = (replay := box.json("capacity", "--idle", "1h"))["instances"]
    assert instance["present"]["wakes_per_day"] == instance["recorded"]["wakes_per_day"]
    hours = instance["recorded"]["hours_per_day"]
    assert instance["present"]["hours_per_day"] == pytest.approx(hours, rel=0.05)
    assert instance["proposed"]["wakes_per_day"] * 2 == pytest.approx(
        instance["recorded"]["wakes_per_day"], abs=0.02
    )
    assert replay["proposed"]["peak_memory_bytes"] > 2**20
    assert "12s -> 1h" in box.cli("capacity", "--idle", "1h")
