"""What a member's code can reach, and its limits."""

import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from carlos.base.process.cgroups import Cgroups
from carlos.model.errors import CarlosError
from carlos.storage.snapshots import databases
from tests.support.box import CARLOS, refusal, run_cli
from tests.support.targets import NEIGHBOUR, PROBE, needs_cgroups, needs_networks, targets_on
from tests.support.waiting import is_running, until

ROLES = ("build", "release", "web", "sidecar", "run")


@pytest.mark.parametrize("is_isolated", [True, False])
def test_the_probe_in_every_role(start_box, is_isolated):
    box = start_box("15m", *([] if is_isolated else ["--no-isolation"]))
    box.cli("env", "set", "--app", "app", f"TARGETS={json.dumps(targets_on(box))}")

    def probe(role):
        return f"{sys.executable} -S probe.py {box.shared / role}"

    lines = [f"{role}: {probe(role)}" for role in ("build", "release")]
    lines.append(f"sidecar: {probe('sidecar')}; exec sleep 300")
    files = {"probe.py": PROBE.read_text()}
    box.cli("deploy", box.project(*lines, web=f"{probe('web')}; ./app", files=files), "-a", "app")
    box.cli("run", "--host", "app.localhost", "--", "sh", "-c", probe("run"))
    for role in ROLES:
        report = json.loads(until((box.shared / role).exists) and (box.shared / role).read_text())
        assert len(report) > 20
        assert [name for name, succeeded in report.items() if succeeded == is_isolated] == [], role
    assert ("not enforced on apps here: isolation" in box.log) is not is_isolated


def test_ordinary_things_work_and_a_sibling_is_as_closed_as_a_stranger(start_box):
    box = start_box()
    box.deploy()
    sibling = box.call("PUT", "/apps/app/instances/two.localhost", json={"wait": True})["data_dir"]
    script = f"""
import asyncio, concurrent.futures, ctypes, errno, multiprocessing, os, socket, ssl, tempfile
multiprocessing.Lock(); ssl.create_default_context(); socket.create_server(("127.0.0.1", 0))
socket.getaddrinfo("localhost", 80); asyncio.run(asyncio.sleep(0)); os.nice(1)
os.replace(tempfile.mkstemp()[1], "moved"); os.chmod("moved", 0o700)
open("/dev/stdout", "w").write("fine")
libc = ctypes.CDLL(None, use_errno=True)
assert (libc.syscall(435, 0, 0), ctypes.get_errno()) == (-1, errno.ENOSYS), "clone3"
assert (libc.socket(socket.AF_VSOCK, 1, 0), ctypes.get_errno()) == (-1, errno.EAFNOSUPPORT)
assert concurrent.futures.ThreadPoolExecutor().submit(os.system, "true").result() == 0
os.listdir({sibling!r})
"""
    result = box.try_cli("run", "--host", "app.localhost", "--", sys.executable, "-c", script)
    assert (result.stdout, "FileNotFoundError" in result.stderr) == ("fine", True)


def test_a_directory_that_the_operator_opens_up_still_hides_the_box(start_box, tmp_path):
    (tmp_path / "fonts.txt").write_text("serif")
    box = start_box("15m", "--allow-read", tmp_path)
    box.deploy()
    assert box.cli("run", "--", "cat", tmp_path / "fonts.txt") == "serif"
    assert "denied" in box.try_cli("run", "--", "cat", box.data / "box/secret.key").stderr


def test_the_box_is_not_led_out_of_a_data_directory_by_a_link(tmp_path):
    for name in ("ours", "theirs", "out"):
        (tmp_path / name).mkdir()
    with closing(sqlite3.connect(tmp_path / "theirs/app.db")) as db:
        db.execute("CREATE TABLE secrets (text)")
    (tmp_path / "ours/swapped").symlink_to(tmp_path / "theirs")
    with pytest.raises(CarlosError, match="no longer a plain file"):
        databases.copy(tmp_path / "ours/swapped/app.db", "swapped/app.db", tmp_path / "out/copy")
    databases.copy(tmp_path / "theirs/app.db", "app.db", tmp_path / "out/copy")


@needs_cgroups
@pytest.mark.parametrize(
    ("greed", "reason"),
    [
        ("memory", "went past its memory limit of 64.0 MB"),
        ("threads", "went past its limit of 40 processes and threads"),
    ],
)
def test_an_app_past_a_limit_is_stopped_alone(start_box, greed, reason):
    box = start_box("15m", "--max-processes", 40)
    box.deploy("neighbour")
    box.deploy()
    assert "warning" not in box.cli("apps", "set", "app", "--memory", "64MB")
    box.cli("restart", "--app", "app")
    greedy, neighbour = box.get().json()["pid"], box.get(host=NEIGHBOUR).json()["pid"]
    box.request("POST", f"/greed?for={greed}")
    until(lambda: reason in (box.instance()["reason"] or ""))
    until(lambda: not is_running(greedy))
    assert reason in box.cli("why", "app.localhost")
    assert box.get(host=NEIGHBOUR).json()["pid"] == neighbour
    assert box.get().status == 200


@needs_cgroups
def test_a_cgroup_finds_what_hid_from_everything_else_and_is_removed(start_box):
    box = start_box()
    box.deploy()
    hidden = box.cli("run", "--", "sh", "-c", "env -i setsid sleep 300 >&- 2>&- & echo $!")
    assert not is_running(box.pid_of(hidden))
    marker = box.get("/env").json()["env"]["CARLOS_LAUNCH"]
    assert (cgroup := Cgroups.claim().homes["pids"] / f"carlos-{marker}").exists()
    box.stop()
    assert not cgroup.exists()


def test_apps_are_started_again_after_their_parent_is_killed(start_box):
    box = start_box()
    box.deploy()
    first = box.get().json()["pid"]
    os.kill(int(Path(f"/proc/{first}/stat").read_text().split()[3]), 9)
    box.cli("restart")
    until(lambda: not is_running(first))
    assert box.get().status == 200


def without(number):
    """The command, on a kernel that lacks this system call."""
    code = (
        "import os, sys, carlos.base.sandbox.seccomp as s;"
        f"s.install(s.program([s.Refusal({number}, None, 38)]));"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-c", code, *CARLOS]


def test_isolation_is_never_dropped_silently(start_box, tmp_path):
    old_kernel = without((444, 444))
    env = {"CARLOS_DATA": str(tmp_path / "data")}
    addresses = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
    assert "--no-isolation" in refusal(run_cli("serve", *addresses, env=env, command=old_kernel))
    examined = run_cli("doctor", env=env, command=old_kernel)
    assert (examined.returncode, "no usable Landlock" in examined.stdout) == (1, True)

    box = start_box("15m", "--no-isolation", command=old_kernel)
    box.deploy()
    assert "not enforced: isolation is off" in box.cli("doctor")


def statuses(box):
    return {check["name"]: check["status"] for check in box.json("doctor")}


@needs_networks
def test_the_doctor_tells_what_is_enforced(start_box):
    box = start_box()
    found = statuses(box)
    assert found["files"] == found["environments"] == "ok"
    assert found["signals"] == found["command lines"] == "ok"
    assert (found["local ports"], found["network"], found["store"]) == ("ok", "ok", "warning")
    assert {"disk", "descriptors", "clock", "memory limit"} < found.keys()
    box.stop()
    offline = json.loads(box.try_cli("doctor", "--json").stdout)
    assert {check["name"]: check["status"] for check in offline} == found | {"box": "failed"}

    box = start_box(command=without((272, 97)))  # unshare
    box.deploy()
    assert (statuses(box)["files"], statuses(box)["file modes"]) == ("ok", "warning")
    assert "not enforced on apps here: file modes" in box.log


@needs_cgroups
@needs_networks
def test_a_box_that_cannot_keep_apps_apart_serves_nobody_else_unless_told_to(start_box, tmp_path):
    lacking = {"PATH": str(tmp_path)}  # and so slirp4netns
    box = start_box(env=lacking)
    said = refusal(box.try_cli("accounts", "create", "alice"))
    assert ("install slirp4netns" in said, "--accept-weak-isolation" in said) == (True, True)
    assert [row["name"] for row in box.json("accounts", "list")] == ["operator"]
    box.stop()

    def refused(*options):
        addresses = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
        result = box.try_cli("serve", *addresses, *options)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False)
        return result.stderr.splitlines()[-1]

    assert "with --behind-https the box serves other machines" in refused("--behind-https")
    accepting = start_box("15m", "--behind-https", "--accept-weak-isolation", env=lacking)
    accepting.cli("accounts", "create", "alice")
    accepting.deploy()
    accepting.stop()
    assert "this box has members, but" in refused()
