"""Boxes of the released version and of today's, in one fleet."""

import re
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from tests.e2e.upgrade.contents import (
    APP,
    SECOND,
    assert_all_can_be_used,
    assert_all_is_there,
    assert_home_is_there,
    assert_usage_and_audit_are_there,
    fill,
    rows,
    write_at_home,
)
from tests.support.box import refusal
from tests.support.etcd import require
from tests.support.fleet import Writer
from tests.support.released import released_command
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def litestream():
    """A box of the released version joins no fleet without it."""
    require("litestream")


def assert_commands_reach_the_owner(box, host):
    """Each of these makes a call from `box` to the box of the other version."""
    assert box.instance(host)["box"] != box.name
    box.call("PATCH", f"/apps/site/env?host={host}", json={"set": {"THROUGH": box.name}})
    until(lambda: box.get("/env", host=host).json()["env"].get("THROUGH") == box.name)
    assert box.why(host)["state"] == "awake"
    assert box.cli("run", "--host", host, "--", "sh", "-c", "echo $THROUGH") == f"{box.name}\n"
    backup = box.call("POST", f"/hosts/{host}/snapshots")["id"]
    assert backup in [row["id"] for row in rows(box, f"/hosts/{host}/snapshots")]
    box.call("POST", f"/hosts/{host}/restore", json={"snapshot": backup})
    assert box.call("POST", f"/hosts/{host}/verify")["ok"]
    assert box.api.get(f"/hosts/{host}/data").content.startswith(b"SQLite format 3")
    assert rows(box, f"/apps/site/logs?host={host}")
    assert box.call("GET", "/apps/app/forecast")["instances"] == 2
    assert box.call("GET", "/bill")["lines"]
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as browser:
        overview = browser.get(box.cli("console", "--no-open").strip())
        assert host in overview.raise_for_status().text
        assert "awake" in browser.get(f"{overview.url}hosts/{host}").raise_for_status().text

    box.deploy(app := f"through-{box.name}")
    box.deploy(app, "v2")
    assert box.get(host=f"{app}.localhost").json()["version"] == "v2"
    box.call("DELETE", f"/apps/{app}?purge=true")


def assert_what_an_older_box_cannot_run_is_refused(box):
    command = "--app", "site", "--name", "new", "--every", "1h", "--command", "true"
    assert "an older box" in refusal(box.try_cli("schedule", "set", *command))
    assert "an older box" in refusal(box.try_cli("logs", "--app", "site", "--requests"))
    box.schedule("idle", app="site", cron="@yearly")
    assert "an older box" in refusal(box.try_cli("schedule", "pause", *command[:3], "idle"))
    box.call("DELETE", "/apps/site/schedules/idle")
    assert "pass -T" in refusal(box.try_cli("run", "-t", "--host", "site.localhost", "--", "true"))
    assert "too old" in refusal(box.try_cli("run", "--app", "site", "--all", "--", "true"))
    assert "too old" in refusal(box.try_cli("db", "query", "--app", "site", "--all", "SELECT 1"))
    assert "an older box" in refusal(box.try_cli("rollback", "--only", "site.localhost"))
    assert {row["instances"] for row in box.json("releases")} == {None}
    project = box.project(files={"carlos.toml": 'keep = ["uploads/"]'})
    assert "an older box" in box.try_cli("deploy", project, "--app", "site").stderr


def test_a_rolling_upgrade(fleet):
    a = fleet.start("a", command=released_command())
    contents = fill(a)
    b = fleet.start("b")
    for box in (a, b):
        assert_all_is_there(box, contents)
        assert_usage_and_audit_are_there(box, contents)
    b.cli("apps", "set", "--app", "site", "--sleep", "suspend")  # an older box just stops it
    assert_commands_reach_the_owner(b, "site.localhost")
    assert_what_an_older_box_cannot_run_is_refused(b)

    with Writer([a, b], SECOND) as writer:
        b.cli("fleet", "drain", "a")
        writer.until_more()
        for box in (a, b):
            assert_all_is_there(box, contents)
        assert_commands_reach_the_owner(a, "site.localhost")

        writer.go_through([b])
        fleet.stop("a")
        a = fleet.start("a")
        writer.go_through([a, b])
        a.cli("fleet", "drain", "b")
        writer.until_more()
    assert (writer.failures, writer.lost(a)) == ([], [])
    assert (a.instance()["box"], a.instance()["notices"]) == ("a", [])
    assert "DATABASE_URL" not in a.get("/env").json()["env"]  # it could switch an app's database
    assert_all_is_there(b, contents)
    assert_usage_and_audit_are_there(b, contents)
    audit = rows(b, "/audit")
    fleet.stop("a")
    until(lambda: fleet.rows(b)["a"]["state"] == "stopped", "b to hear that a has stopped")
    assert rows(b, "/audit") == audit
    a = fleet.start("a")
    assert_all_can_be_used(b, contents, fleet.minio.directory / "bucket/fleet")


def test_the_changelogs_step_takes_a_home_along_from_a_released_box(fleet):
    old = fleet.start("old", command=released_command())
    old.deploy()
    write_at_home(old, APP)
    changelog = (Path(__file__).parents[3] / "CHANGELOG.md").read_text()
    step = re.search(r"`carlos run --host H (.*?)`", changelog)[1]
    old.cli("run", "--host", APP, *shlex.split(step))
    new = fleet.start("new")
    new.cli("fleet", "drain", "old")
    assert_home_is_there(new, APP)


def test_the_released_version_takes_back_what_todays_has_written(fleet):
    """A drain in the middle of an upgrade may move an instance to a box that is still old."""
    new = fleet.start("new")
    contents = fill(new)
    old = fleet.start("old", command=released_command())
    old.cli("fleet", "drain", "new")
    assert_all_is_there(old, contents, is_older=True)
    fleet.stop("new")
    assert {row["id"] for row in rows(old, "/usage?since=1d")} == contents.usage.keys()


def test_the_replica_of_a_released_box_that_died_awake(fleet):
    old = fleet.start("old", command=released_command())
    old.deploy()
    new = fleet.start("new")
    # One write and then quiet, because that box's Litestream can corrupt a replica that is busy.
    old.sql("CREATE TABLE notes AS SELECT 'only in the replica'")
    in_store = fleet.minio.directory / "bucket/fleet/instances" / old.instance()["id"]
    until(lambda: any(in_store.glob("replicas/*/replica.json")), "the replica")
    old.until_uploaded()
    assert rows(old, f"/hosts/{APP}/snapshots") == []
    fleet.kill("old")
    shutil.rmtree(old.data)

    until(lambda: fleet.rows(new)["old"]["state"] == "lost", "the old box's lease to run out")
    assert new.sql("SELECT * FROM notes") == [["only in the replica"]]
    assert "box old was lost" in new.instance()["notices"][0]["text"]


def test_a_released_box_that_takes_over_has_all_that_was_confirmed(fleet):
    new = fleet.start("new")
    new.deploy()
    old = fleet.start("old", command=released_command())
    new.sql("CREATE TABLE notes AS SELECT 'first'")
    until(lambda: new.instance()["durability"] == "confirmed")
    new.sql("INSERT INTO notes VALUES ('second')")
    until(lambda: new.instance()["durability"] == "confirmed")  # on a busy machine it falls behind
    fleet.kill("new")
    shutil.rmtree(new.data)

    until(lambda: fleet.rows(old)["new"]["state"] == "lost", "the new box's lease to run out")
    assert old.sql("SELECT * FROM notes") == [["first"], ["second"]]


def test_a_packed_snapshot_is_not_handed_to_an_older_box(fleet):
    new = fleet.start("new")
    new.deploy()
    new.cli(
        "run", "--", "sh", "-c", 'cd "$CARLOS_DATA_DIR"; for n in $(seq 40); do echo $n >$n; done'
    )
    new.cli("db", "backup")
    fleet.start("old", command=released_command())
    with suppress(httpx.TimeoutException):  # a drain returns only when it has ended
        new.api.post(f"{new.console}/v1/fleet/boxes/new/drain", timeout=1)
    until(lambda: "too old to read its snapshot" in new.cli("logs"), "the refusal")
    assert (new.instance()["box"], new.get().status) == ("new", 200)
