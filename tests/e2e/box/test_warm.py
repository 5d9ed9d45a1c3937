"""Warm starts: what instances share, what they must not, and falling back."""

import json
import os
from contextlib import suppress
from pathlib import Path

import pytest

from carlos.base.process.tree import all_processes
from tests.support.targets import PROBE, needs_cgroups, targets_on
from tests.support.waiting import is_running, until
from tests.support.wheels import make_wheel

# Each notes, as `pid`, which process imported it, and has a `value`.
LIBRARIES = {
    "sound": "value = 1",
    "reader": "import os; value = os.environ.get('CUSTOMER')",
    "readers_friend": "import reader; value = reader.value",
    "late_reader": "import os; value = os.environ.get('LATER')",
    "settings_reader": "import os; value = os.environ.get('SET_BY_APP')",
    "copier": "import os; value = dict(os.environ).get('CUSTOMER')",
    "threaded": "import threading as t; (one := t.Timer(999, int)).daemon = True; one.start()\n"
    "value = one.is_alive",
    "drawer": "import secrets; value = secrets.token_hex()",
    "keyed": "import multiprocessing as m; value = lambda: m.current_process().authkey.hex()",
    "seeded": "import random; value = random.Random().random",
    "opener": "value = open('/dev/null').fileno(); held = open('/dev/zero')",
    "mapper": "import mmap; value = len(held := mmap.mmap(-1, 64))",
    "arguer": "import sys; value = sys.argv[0]",
    "configured": "try:\n import conf\n value = True\nexcept ImportError:\n value = False",
    "optional": "try:\n import own\n value = True\nexcept ImportError:\n value = False",
}
ENVIRON = "import json, os; print(json.dumps(dict(os.environ)))"
NOTE_PID = "pid = int(__import__('os').readlink('/proc/self'))\n"
MAIN = f"""
import os, random, runpy, sys
os.environ["SET_BY_APP"] = "yes"
sys.path.append("srv")
import own, installed_own
modules = [__import__(name) for name in {[*LIBRARIES]}] + [own, installed_own]
app = runpy.run_path("app")
def on_imports(self):
    values = {{m.__name__: m.value() if callable(m.value) else m.value for m in modules}}
    shared = [m.__name__ for m in modules if m.pid != os.getpid()]
    self.reply(values | {{"shared": shared, "random": random.random(), "argv": sys.argv}})
def on_probe(self):
    sys.argv[1:] = [self.query["report"]]
    runpy.run_path("probe.py", run_name="__main__")
    self.reply(None)
app["Handler"].on_imports, app["Handler"].on_probe = on_imports, on_probe
assert "BREAK_WARM" not in os.environ or modules[0].pid == os.getpid(), "not in a fork, please"
app["web"]()
"""


@pytest.fixture
def start(start_box, tmp_path):
    def start(*options, web='python main.py "$CUSTOMER" $PORT'):
        (real := tmp_path / "real").mkdir()
        (tmp_path / "data").symlink_to(real)  # as a data directory on another disk often is
        wheels = tmp_path / "wheels"
        make_wheel(wheels, "libs", {name: NOTE_PID + code for name, code in LIBRARIES.items()})
        box = start_box("15m", *options, env={"UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheels)})
        own = f"{NOTE_PID}value = 1"
        files = {"main.py": MAIN, "own.py": own, "srv/conf.py": "", "probe.py": PROBE.read_text()}
        project = box.project(web=web, files=files)
        wheel = make_wheel(project, "mine", {"installed_own": own})
        (project / "requirements.txt").write_text(f"libs\n./{wheel.name}")
        box.cli("env", "set", "--app", "app", "CUSTOMER=first")
        box.cli("apps", "set", "--warm")
        box.cli("deploy", project, "--app", "app")
        return box

    return start


def template(box):
    return box.call("GET", "/apps")["items"][0]["template"]


def until_template(box):
    until(lambda: template(box)["state"] == "ready", "the template", timeout=120)


def customer(box, name, **env):
    settings = {"env": {"CUSTOMER": name, **env}, "wait": True}
    box.call("PUT", f"/apps/app/instances/{name}.localhost", json=settings)
    return box.get("/imports", host=f"{name}.localhost").json()


def parent_of(box, host):
    return int(Path(f"/proc/{box.get(host=host).json()['pid']}/stat").read_text().split()[3])


def mount_helper_of(template):
    def view(pid):
        with suppress(OSError):
            return Path(f"/proc/{pid}/ns/mnt").readlink()

    def others():
        return {one.pid for one in all_processes() if view(one.pid) == view(template)} - {template}

    [mount_helper] = until(others, "the mount helper")
    return mount_helper


def test_instances_share_sound_libraries_and_nothing_of_each_others(start):
    box = start()
    until_template(box)
    a, b = customer(box, "a", SECRET_OF_A="x"), customer(box, "b")
    assert a["shared"] == b["shared"] == ["sound", "late_reader", "keyed"]
    for name, seen in (("a", a), ("b", b)):
        assert seen["reader"] == seen["readers_friend"] == seen["copier"] == name
        assert (seen["settings_reader"], seen["threaded"], seen["optional"]) == ("yes", True, True)
        assert (seen["arguer"], seen["configured"]) == ("main.py", True)
        assert seen["argv"][:2] == ["main.py", name]
    assert [name for name in ("random", "drawer", "seeded", "keyed") if a[name] == b[name]] == []

    box.sql("CREATE TABLE only_a (x)", "a.localhost")
    assert box.sql("SELECT * FROM sqlite_master", "b.localhost") == []
    env = box.get("/env", host="b.localhost").json()["env"]
    plain = json.loads(box.cli("run", "--host", "b.localhost", "--", "python", "-c", ENVIRON))
    assert {name for name in {*env, *plain} if env.get(name) != plain.get(name)} <= {
        *("CARLOS_LAUNCH", "SET_BY_APP", "PWD", "OLDPWD", "SHLVL", "_")
    }
    assert b"CUSTOMER" not in Path(f"/proc/{parent_of(box, 'b.localhost')}/environ").read_bytes()

    box.request("POST", "/say", "from b", host="b.localhost")
    until(lambda: "from b" in box.cli("logs", "--host", "b.localhost"))
    assert "from b" not in box.cli("logs", "--host", "a.localhost")
    assert {"reader reads $CUSTOMER", "threaded starts a thread"} < {*template(box)["left_out"]}
    assert (template(box)["memory_bytes"] > 2**20, template(box)["warm_starts"]) == (True, 2)
    assert "2 warm starts" in box.cli("apps", "list")


def test_a_variable_that_a_shared_library_has_read_makes_the_template_stale(start):
    box = start()
    until_template(box)
    seen = customer(box, "a", LATER="set")
    assert (seen["late_reader"], seen["shared"]) == ("set", [])
    until_template(box)
    seen = customer(box, "b", LATER="too")
    assert (seen["late_reader"], seen["shared"]) == ("too", ["sound", "keyed"])
    assert customer(box, "c", TZ="Asia/Tokyo")["shared"] == []
    assert "a plain start, as TZ is" in box.cli("logs", "--host", "c.localhost")


@pytest.mark.parametrize("signal", [9, 19])
def test_a_dead_or_frozen_template_means_a_plain_start(start, signal):
    box = start()
    until_template(box)
    customer(box, "a")
    os.kill(old := parent_of(box, "a.localhost"), signal)
    assert [customer(box, name)["shared"] for name in ("spare", "b")].count([]) >= 1
    until_template(box)
    assert (customer(box, "c")["shared"] != [], box.get(host="a.localhost").status) == (True, 200)
    pids = [old, parent_of(box, "c.localhost"), *(event["pid"] for event in box.events("start"))]
    box.stop()
    assert not any(map(is_running, pids))


def test_an_app_that_breaks_when_warm_is_started_plain_and_told_why(start):
    box = start()
    until_template(box)
    assert customer(box, "a", BREAK_WARM="1")["shared"] == []
    assert "not in a fork, please" in box.cli("apps", "list")
    assert customer(box, "b")["shared"] == []


def test_a_line_that_needs_a_shell_is_started_plain(start):
    box = start(web="echo hello && python main.py")
    assert "web: must be one command" in template(box)["reason"]


def test_the_probe_is_refused_in_a_warm_instance(start):
    box = start()
    until_template(box)
    customer(box, "a", TARGETS=json.dumps(targets_on(box)))
    customer(box, "b", TARGETS=json.dumps(targets_on(box, "a.localhost")))
    reports = {}
    for name in "ab":
        assert box.get("/imports", host=f"{name}.localhost").json()["shared"]
        box.get(f"/probe?report={box.shared / name}", host=f"{name}.localhost")
        report = json.loads((box.shared / name).read_text())
        reports[name] = [attempt for attempt, succeeded in report.items() if succeeded]
    assert reports == {"a": [], "b": []}


def test_the_template_is_confined_to_its_app(start_box, tmp_path):
    report, wheels = tmp_path / "shared/template", tmp_path / "wheels"
    box = start_box(env={"UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheels)})
    probing = f"""
import json, os, sys
if b"CARLOS_HOST" not in open("/proc/self/environ", "rb").read():
    code = {PROBE.read_text()!r}
    env = {{"TARGETS": {json.dumps(targets_on(box))!r}}}
    env["TMPDIR"] = env["CARLOS_DATA_DIR"] = {str(box.shared)!r}
    command = [sys.executable, "-c", code, {str(report)!r}]
    os.waitpid(os.posix_spawn(sys.executable, command, env), 0)
"""
    make_wheel(wheels, "nosy", {"nosy": probing})
    files = {
        "requirements.txt": "nosy",
        "main.py": "import nosy, runpy; runpy.run_path('app')['web']()",
    }
    box.cli("env", "set", "--app", "app", "A=1")
    box.cli("apps", "set", "app", "--warm")
    box.cli("deploy", box.project(web="python main.py", files=files), "--app", "app")
    until_template(box)
    allowed = [name for name, succeeded in json.loads(report.read_text()).items() if succeeded]
    assert allowed == []


def test_a_warm_instance_has_a_view_of_its_own_and_its_template_writes_nothing(start):
    box = start()
    until_template(box)
    assert all(customer(box, name)["shared"] for name in "ab")
    a, b = (box.get(host=f"{name}.localhost").json()["pid"] for name in "ab")
    template, env = parent_of(box, "a.localhost"), box.get("/env", host="a.localhost").json()["env"]
    data, sockets = Path(env["CARLOS_DATA_DIR"]), Path(env["CARLOS_SOCKET"]).parent

    def seen_by(pid, path):
        return Path(f"/proc/{pid}/root{path.resolve()}")

    for own in (data, sockets):
        seen_by(a, own / "allowed").touch()
    frozen = [(a, data.parent), (a, sockets.parent), (a, sockets.parents[1])]
    for pid, path in [*frozen, (template, data), (template, sockets)]:
        with pytest.raises(OSError, match="Read-only"):
            seen_by(pid, path / "link").symlink_to("/")
    for hidden in (sockets, data):  # which is all that guards their sockets on an older kernel
        assert not seen_by(b, hidden).exists()
    assert len({Path(f"/proc/{pid}/ns/ipc").readlink() for pid in (a, b, template)}) == 3
    assert "\nCapPrm:\t0000000000000000\n" in Path(f"/proc/{a}/status").read_text()


@pytest.mark.parametrize("signal", [9, 19])
def test_a_dead_or_frozen_mount_helper_means_a_plain_start(start, signal):
    box = start()
    until_template(box)
    assert customer(box, "a")["shared"]
    os.kill(old := mount_helper_of(parent_of(box, "a.localhost")), signal)
    assert customer(box, "b")["shared"] == []
    until_template(box)
    assert customer(box, "c")["shared"]
    new = mount_helper_of(parent_of(box, "c.localhost"))
    box.stop()
    assert not any(map(is_running, (old, new)))


def test_warm_starts_work_without_isolation(start):
    box = start("--no-isolation")
    until_template(box)
    assert customer(box, "a")["shared"]
    box.sql("CREATE TABLE mine (x)", "a.localhost")


@needs_cgroups
def test_a_warm_instance_has_its_own_memory_limit(start):
    box = start()
    box.cli("apps", "set", "--memory", "64MB")
    until_template(box)
    assert customer(box, "a")["shared"]
    box.request("POST", "/greed?for=memory", host="a.localhost")
    until(lambda: "memory limit" in (box.instance("a.localhost")["reason"] or ""))
    assert customer(box, "b")["shared"]
