"""The commands, and what they say to bad input."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.box import refusal, run_cli
from tests.support.waiting import is_running, until


def test_ship_stores_and_promote_points(start_box):
    box = start_box()
    out = box.cli("deploy", box.release(version="a"), "--app", "app", "--version", "v1")
    assert f"http://app.localhost:{box.port}" in out
    ship = "ship", box.release(version="b"), "--app", "app", "--version", "v2"
    assert box.cli(*ship) == box.cli(*ship)
    assert box.get().json()["version"] == "a"
    box.cli("promote", "v2")
    until(lambda: box.get().json()["version"] == "b")
    [row] = box.json("instances", "list")
    expected = {"host": "app.localhost", "app": "app", "state": "awake", "version": "v2"}
    assert expected.items() <= row.items()


def test_a_failed_deploy_shows_the_apps_output_and_the_old_version_serves_on(start_box):
    box = start_box()
    box.deploy()
    result = box.try_cli("deploy", box.release(broken=True), "--app", "app", "--version", "v2")
    assert result.returncode == 1
    assert "version v2 exited with status 7" in result.stderr
    assert "| cannot find the flux capacitor \\x1b[2J" in result.stderr
    assert box.get().headers["X-Carlos-Version"] == box.json("apps", "list")[0]["version"] == "v1"


def test_the_health_path_decides_readiness(start_box):
    box = start_box()
    box.deploy()
    box.cli("apps", "set", "app", "--health", "/up")
    box.until_events("probe", target="/up")
    assert "when it sleeps with new data" in box.cli("db", "snapshots")


@pytest.mark.parametrize("purge", [False, True])
@pytest.mark.parametrize(
    "what", [["instances", "delete", "--host", "app.localhost"], ["apps", "delete", "app"]]
)
def test_deleting_keeps_the_data_unless_purged_and_a_new_instance_inherits_nothing(
    start_box, what, purge
):
    box = start_box()
    box.deploy()
    box.schedule(every="1d")
    box.request("POST", "/sql", b"CREATE TABLE notes (text)")
    pid, data = box.get().json()["pid"], Path(box.instance()["data_dir"])

    said = box.cli(*what, *["--purge"] * purge)
    assert not is_running(pid)
    assert box.get().status == 404
    assert box.json("instances", "list") == box.json("schedule", "ls") == []
    assert (data / "app.db").exists() == (str(data) in said) == (not purge)

    box.deploy()
    assert box.request("POST", "/sql", b"SELECT name FROM sqlite_master").json() == []


def test_listings_page_and_the_api_refuses_in_one_shape(start_box):
    box = start_box()
    box.deploy()
    for host in ("b.example", "c.example"):
        box.call("PUT", f"/apps/app/instances/{host}")
    first = box.call("GET", "/apps/app/instances", params={"limit": 2})
    rest = box.call("GET", "/apps/app/instances", params={"after": first["next"]})
    assert len({row["host"] for row in first["items"] + rest["items"]}) == 3
    assert rest["next"] is None

    json_type = {"Content-Type": "application/json"}
    for status, response in [
        (400, box.api.patch("/apps/app", json={"sidecars": True})),
        (400, box.api.patch("/apps/app", content=b"{", headers=json_type)),
        (413, box.api.patch("/apps/app", json={"health": "/" * 2_000_000})),
        (404, box.api.get("/nothing")),
    ]:
        assert (response.status_code, set(response.json())) == (status, {"code", "message", "hint"})


SET = ["schedule", "set", "-a", "app", "--name", "job", "--path", "/tick"]
BAD_COMMANDS = [
    ([*SET, "--every", "5 minutes"], 2, "'5 minutes'"),
    ([*SET, "--cron", "* * * * * *"], 2, "'* * * * * *'"),
    ([*SET, "--cron", "@daily", "--tz", "Mars/Olympus"], 2, "'Mars/Olympus'"),
    ([*SET, "--every", "5m", "--cron", "@daily"], 2, "exactly one"),
    ([*SET, "--every", "5m", "--tz", "UTC"], 2, "--tz"),
    ([*SET, "--every", "5m", "--path", "tick"], 2, "'tick'"),
    ([*SET, "--every", "5m", "--name", "a/b"], 2, "'a/b'"),
    ([*SET, "--every", "5m", "-a", "nothing"], 1, "'nothing'"),
    (["schedule", "rm", "--name", "job"], 2, "app, other"),
    (["schedule", "run", "-a", "app", "--name", "job"], 1, "'job'"),
    (["instances", "create", "-a", "app", "--host", "http://x"], 2, "'http://x'"),
    (["instances", "create", "-a", "app", "--host", "other.localhost"], 1, "another app"),
    (["instances", "create", "-a", "app", "--host", "x", "--env", "A"], 2, "'A'"),
    (["instances", "delete", "-a", "app", "--host", "other.localhost"], 1, "no instance"),
    (["apps", "set", "-a", "app", "--health", "up"], 2, "'up'"),
    (["promote", "v9", "-a", "app"], 1, "'v9'"),
    (["why", "nobody.localhost"], 1, "'nobody.localhost'"),
    (["deploy", "missing", "-a", "new"], 2, "'missing' does not exist"),
    (["deploy", "plain", "-a", "new"], 2, "not executable"),
    (["deploy", "good", "-a", "New App"], 2, "'New App'"),
    (["deploy", "good", "-a", "new", "--host", "app.localhost"], 1, "another app"),
    (["domains", "detach", "nope.example"], 1, "`carlos domains list`"),
    (["ship", "good", "-a", "app", "--version", "v1"], 1, "other content"),
]
BAD_RELEASES = [
    (b"", "no #! line"),
    (b"print('hello')\n", "no #! line"),
    (b"#!\n", "no interpreter"),
    (b"#!/bin/sh\r\n", "carriage return"),
    (b"\xef\xbb\xbf#!/bin/sh\n", "byte-order mark"),
    (b"#!/no/such/python\n", "'/no/such/python'"),
    (b"#!sh\n", "'sh'"),
    (b"#!/usr/bin/env no-such-python\n", "'no-such-python'"),
    (b"#!/usr/bin/env sh -e\n", "'sh -e'"),
]


def test_bad_input_gets_one_line_and_changes_nothing(start_box):
    box = start_box()
    box.deploy()
    box.deploy("other")
    commands = list(BAD_COMMANDS)
    (box.directory / "plain").write_text("#!/bin/sh\n")
    box.release().rename(box.directory / "good")
    for number, (content, named) in enumerate(BAD_RELEASES):
        path = box.directory / f"bad-{number}"
        path.write_bytes(content)
        path.chmod(0o755)
        commands.append((["deploy", path, "-a", "new"], 2, named))

    def everything():
        # The box's own copy has a workspace there for a moment.
        until(lambda: not any(box.data.glob("box/incoming/*")), "no upload to be left")
        releases = [*box.data.glob("apps/*/releases/*")]
        return box.json("apps", "list"), box.json("instances", "list"), releases

    until(
        lambda: all(one["upload_lag_seconds"] is None for one in box.json("instances", "list")),
        "the new instances to be saved",
    )
    before = everything()
    for command, status, named in commands:
        result = box.try_cli(*command)
        assert (result.returncode, result.stdout) == (status, ""), command
        [line] = result.stderr.splitlines()
        assert named in line
    assert everything() == before


def test_a_remote_box_is_found_through_its_address_and_token(start_box):
    box = start_box()
    remote = {"CARLOS_CONSOLE": box.console, "CARLOS_TOKEN": box.token}
    assert run_cli("apps", "list", "--json", env=remote).stdout == "[]\n"
    assert (
        "token is missing, wrong or revoked"
        in run_cli("apps", "list", env=remote | {"CARLOS_TOKEN": "no"}).stderr
    )
    bare = run_cli("auth", "login", box.console.removeprefix("http://"), env=remote)
    assert f"try {box.console}" in refusal(bare)
    box.stop()
    assert "no answer from the box" in run_cli("apps", "list", env=remote).stderr


def test_without_a_box_schedule_next_works_and_other_commands_say_so(tmp_path):
    env = {"CARLOS_DATA": str(tmp_path)}
    when = ["--cron", "30 1 * * *", "--tz", "America/New_York", "--after", "2026-11-01T00:00:00Z"]
    result = run_cli("schedule", "next", *when, "-n", "2", "--json", env=env)
    assert json.loads(result.stdout) == ["2026-11-01T05:30:00Z", "2026-11-02T06:30:00Z"]
    result = run_cli("instances", "list", env=env)
    assert result.returncode == 1
    assert result.stderr.startswith(f"carlos: no box is running on {tmp_path};")
    result = run_cli("serve", env=env | {"CARLOS_HIBERNATE_IDLE": "soon"})
    assert (result.returncode, "'soon'" in result.stderr) == (2, True)


def test_an_option_that_would_do_nothing_is_named(tmp_path):
    (sheet := tmp_path / "rates.toml").write_text("[instance_hours]\nprice = 1")
    env = {"CARLOS_DATA": str(tmp_path), "CARLOS_RATES": str(sheet)}
    assert "--idle" in refusal(run_cli("forecast", "--app", "a", "--rates", sheet, env=env))
    assert "no box is running" in refusal(run_cli("forecast", "--app", "a", env=env))
    daily = ["forecast", "--idle", "1h", "--every", "1d"]
    assert "; 1 wake a day, 30.4 hours and $30.42" in run_cli(*daily, env=env).stdout
    zoned = run_cli(*daily, "--tz", "UTC", env=env)
    assert (zoned.returncode, "--cron" in zoned.stderr) == (0, True)
    for option in (["--acme-email", "me@localhost"], ["--https-listen", "127.0.0.1:8443"]):
        # The bad window keeps a box from starting, should the option be let through.
        assert "--tls" in refusal(run_cli("serve", *option, "--idle", "soon", env=env))


def test_the_command_starts_without_the_servers_imports():
    code = "import sys, carlos.cli.main; print(*sys.modules)"
    loaded = set(run_cli("-c", code, command=[sys.executable]).stdout.split())
    assert "typer" in loaded
    assert not loaded & {"fastapi", "uvicorn", "uvloop", "pydantic"}
