"""Scheduled commands, workers and holds, with real processes."""

from pathlib import Path

from tests.support.box import refusal
from tests.support.waiting import is_running, until

HOLDING = """
import os, pathlib, time, carlos.app
with carlos.app.busy("Export_PDF"):
    while not pathlib.Path(os.environ["GATE"]).exists():
        time.sleep(0.02)
time.sleep(999)
"""


def ran(box, name):
    box.cli("schedule", "run", "--name", name)
    return until(lambda: box.json("schedule", "history", "--name", name))[0]


def test_a_command_has_its_occurrence_and_its_output_is_kept(start_box):
    box = start_box("1s")
    toml = (
        '[schedules.note]\nevery = "1d"\ncommand = "echo $CARLOS_SCHEDULE $CARLOS_SCHEDULE_AT $KEY"'
    )
    box.cli("secrets", "set", "--app", "app", "KEY=hunter2")
    box.cli("deploy", box.project(files={"carlos.toml": toml}), "--app", "app")
    box.until_state("asleep")
    run = ran(box, "note")
    name, at, key = run["output"].split()
    assert (run["status"], run["code"], name, at.isdecimal(), key) == (
        "ok",
        0,
        "note",
        True,
        "[secret]",
    )
    assert f"tick:note note {at}" in box.cli("logs")
    assert box.why()["last_wake"]["cause"] == "tick"
    box.until_state("asleep")


def test_a_command_that_floods_or_leaves_children_is_stopped(start_box):
    box = start_box()
    box.deploy()
    commands = {"flood": "yes", "litter": "setsid sleep 999 & echo $!; exit 3"}
    for name, command in commands.items():
        box.cli("schedule", "set", "--name", name, "--every", "1d", "--command", command)
    box.cli("schedule", "run", "--name", "flood")
    litter = ran(box, "litter")
    assert (litter["status"], litter["code"], is_running(box.pid_of(litter["output"]))) == (
        "retrying",
        3,
        False,
    )
    flood = until(lambda: box.json("schedule", "history", "--name", "flood"), timeout=120)[0]
    assert (flood["status"], "of output" in flood["detail"]) == ("retrying", True)
    logs = Path(box.instance()["data_dir"]).parent.glob("output.log*")  # it may just have rotated
    assert max(log.stat().st_size for log in logs) < 2**21


def test_a_crontab_is_imported_whole_or_not_at_all(start_box, tmp_path):
    box, crontab = start_box(), tmp_path / "crontab"
    box.deploy()
    lines = ["WHO=ada", "0 3 1 1 * cat - && echo $WHO%Dear%", "*/5 * * * * true"]
    crontab.write_bytes("\r\n".join([*lines, "@reboot x"]).encode("utf-8-sig"))
    assert "line 4 of crontab" in refusal(box.try_cli("schedule", "import", crontab))
    assert box.timers() == []
    crontab.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    for _ in range(2):
        assert "awake 100% of the time" in box.cli("schedule", "import", crontab)
    assert [timer["name"] for timer in box.timers()] == ["echo", "true"]
    assert ran(box, "echo")["output"] == "Dear\nada"
    crontab.write_text("\n".join(f"@daily job{number}" for number in range(19)))
    assert "the most is 20" in refusal(box.try_cli("schedule", "import", crontab))
    assert len(box.timers()) == 2


def test_workers_run_while_awake_and_another_line_runs_by_name(start_box):
    box = start_box("3s")
    lines = [
        f"{name}: echo $$ > {box.shared}/{name}; exec sleep 999"
        for name in ("worker", "clock", "mailer")
    ]
    files = {"carlos.toml": "workers = {mailer = true, clock = false}"}
    said = box.cli(
        "deploy", box.project(*lines, "console: echo hello", files=files), "--app", "app"
    )
    assert "the worker: line and the mailer: line run only while the instance is awake" in said
    assert ("--no-hibernate`, for $7.30 a month" in said, "LINE`, for $0.01" in said) == (
        True,
        True,
    )
    noted = [box.shared / name for name in ("worker", "mailer")]
    pids = [box.pid_of(until(lambda at=at: at.exists() and at.read_text())) for at in noted]
    assert all(pids)
    box.until_state("asleep")
    assert (any(map(is_running, pids)), (box.shared / "clock").exists()) == (False, False)
    assert box.cli("run", "console", "big world") == "hello big world\n"
    box.cli("schedule", "set", "--name", "greet", "--every", "1d", "--command", "console ada")
    assert ran(box, "greet")["output"] == "hello ada"


def test_a_piped_crontab_has_all_its_bad_lines_and_its_secrets_named(start_box):
    box = start_box()
    box.deploy()
    refused = box.try_cli("schedule", "import", "-", input="@reboot x\n61 * * * * x\n")
    named = [line.split(": ")[1] for line in refused.stderr.splitlines()]
    assert (refused.returncode, named) == (2, ["line 1 of stdin", "line 2 of stdin"])
    said = box.cli("schedule", "import", "-", input="API_TOKEN=hunter2\nWHO=ada\n@daily true\n")
    assert "with API_TOKEN, WHO" in said
    assert "API_TOKEN looks like a secret" in said
    assert "hunter2" not in said


def test_busy_keeps_the_instance_awake_and_no_longer(start_box):
    box = start_box("1s")
    box.cli("env", "set", "--app", "app", f"GATE={box.shared}/gate-done")
    project = box.project("worker: python3 holding.py", files={"holding.py": HOLDING})
    box.cli("deploy", project, "--app", "app")
    until(lambda: box.get() and box.why()["verdict"] == "hold")
    until(lambda: box.json("usage")[0]["by_cause"].get("hold", 0) > 2)
    ask = "curl -s --unix-socket $CARLOS_CONTROL_SOCKET --oauth2-bearer $CARLOS_ADMIN_TOKEN"
    too_long = f"""{ask} -X PUT http://carlos/hold/x -d '{{"for": "2h"}}'"""
    assert "at most 1h" in box.cli("run", "--", "sh", "-c", too_long)
    assert "bad hold name" in box.cli("run", "--", "sh", "-c", too_long.replace("/x", "/X"))
    box.open_gate("done")
    box.until_state("asleep")
    assert "the hold export-pdf ended\n" in box.cli("logs")
