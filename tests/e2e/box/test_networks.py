"""Each instance's own network. All of it happens inside namespaces that the test has made."""

import json
import os
import shutil
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from carlos.base.process.cgroups import Cgroups
from carlos.base.sandbox import kernel, netlink
from tests.support import small_internet as internet
from tests.support.box import Box
from tests.support.targets import NEIGHBOUR, PROBE, needs_cgroups, needs_networks, targets_on
from tests.support.waiting import descendants, is_running, until
from tests.support.wheels import make_wheel

pytestmark = [
    needs_networks,
    needs_cgroups,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run a box as another user"),
]

LINK_LOCAL, PRIVATE = ["169.254.169.254"], ["10.0.0.1", "172.16.0.1", "192.168.0.1", "100.64.0.1"]
NOT_PRELOADED = [sys.executable, "-Pm", "carlos"]  # that interpreter is in another namespace
MAIN = """
import library, os, runpy, sys
app = runpy.run_path("app")
def on_probe(self):
    sys.argv[1:] = [self.query["report"]]
    runpy.run_path("probe.py", run_name="__main__")
    self.reply(library.pid != os.getpid())
app["Handler"].on_probe = on_probe
app["web"]()
"""
CALL = """
import socket
try:
    with socket.create_connection(%r, %r) as sock:
        sock.shutdown(socket.SHUT_WR)
        print(sock.recv(99).decode() if %r else "connected", end="")
except OSError:
    print("refused", end="")
"""


def listener(stack, host="127.0.0.1"):
    return stack.enter_context(socket.create_server((host, 0))).getsockname()


@pytest.fixture
def box():
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="user-"))
        stack.callback(shutil.rmtree, directory)
        outside = internet.NAME, stack.enter_context(internet.small_internet())
        allowed = listener(stack)
        make_wheel(
            directory / "wheels", "library", {"library": "import posix; pid = posix.getpid()"}
        )
        env = {"UV_OFFLINE": "1", "UV_FIND_LINKS": f"{directory}/wheels", "HOME": str(directory)}
        box = Box(directory, "15m", "--allow-connect", "{}:{}".format(*allowed), env=env)
        box.command = stack.enter_context(
            internet.as_a_user(directory, Cgroups.claim().homes.values())
        )
        box.start()
        box.command, box.outside, box.allowed, box.stack = NOT_PRELOADED, outside, allowed, stack
        try:
            yield box
        finally:
            left = descendants(box.process.pid)
            box.stop()
            print(box.log)
        assert ("Traceback" in box.log, "not enforced" in box.log) == (False, False)
        until(lambda: not any(map(is_running, left)), "all that the box started to end")


def as_member(box):
    box.cli("accounts", "create", "alice")
    box.env["CARLOS_ACCOUNT"] = "alice"
    box.api.base_url = f"{box.console}/v1/accounts/alice"


def call(box, address, host="app.localhost", *, reads=False, timeout=10):
    return box.request("POST", "/python", CALL % (address, timeout, reads), host=host).json()


def test_each_door_is_closed_to_a_member_in_every_role(box):
    assert Path(f"/proc/{box.process.pid}").stat().st_uid == internet.USER
    box.cli("deploy", box.project(interface="0.0.0.0"), "--app", "neighbour")
    targets = targets_on(box, "neighbour.localhost", is_deployed=True)
    port = int(box.get("/env", host=NEIGHBOUR).json()["env"]["PORT"])
    its_routes = Path(f"/proc/{targets['pid']}/net/fib_trie").read_text()
    its_address = next(word for word in its_routes.split() if word.startswith("198.19.1."))
    targets["unrouted"] = [*LINK_LOCAL, *PRIVATE]
    targets["listeners"] = {
        "its $PORT": ("127.0.0.1", port),
        "its $PORT at its own address": (its_address, port),
        "the box's loopback": (service := listener(box.stack)),
        "the box's loopback through slirp4netns": ("198.19.0.2", service[1]),
        "the box's own address": listener(box.stack, internet.BOX),
        "the API": ("127.0.0.1", int(box.console.rpartition(":")[2])),
    }
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    as_member(box)

    def probe(role):
        return f"{sys.executable} -S probe.py {box.shared / role}"

    lines = [f"{role}: {probe(role)}" for role in ("build", "release")]
    lines.append(f"sidecar: {probe('sidecar')}; exec sleep 300")
    files = {"probe.py": PROBE.read_text(), "main.py": MAIN, "requirements.txt": "library"}
    box.cli("env", "set", "--app", "app", f"TARGETS={json.dumps(targets)}")
    box.cli("apps", "set", "app", "--warm")
    project = box.project(*lines, web="python main.py", files=files, interface="0.0.0.0")
    box.cli("deploy", project, "--app", "app")
    box.cli("run", "--host", "app.localhost", "--", "sh", "-c", probe("run"))
    assert box.get(f"/probe?report={box.shared}/web").json() is False
    until(lambda: box.json("apps", "list")[0]["template"]["state"] == "ready", "the template")
    box.cli("instances", "create", "--app", "app", "--host", "warm.localhost", "--wait")
    assert box.get(f"/probe?report={box.shared}/warm", host="warm.localhost").json() is True
    for role in ("build", "release", "web", "sidecar", "run", "warm"):
        report = json.loads(until((box.shared / role).exists) and (box.shared / role).read_text())
        assert len(report) > 35
        assert [name for name, succeeded in report.items() if succeeded] == [], role

    for host in ("app.localhost", "warm.localhost"):
        assert call(box, box.outside, host, reads=True) == "hello from outside"
        assert (
            call(box, box.allowed, host) == call(box, ("127.0.0.1", box.port), host) == "connected"
        )
    own_port = 'import os, socket; socket.create_connection(("127.0.0.1", int(os.environ["PORT"])))'
    box.cli("run", "--host", "warm.localhost", "--", "python", "-c", own_port)

    # A template's libraries could have changed the routes of the namespace that its child made.
    warm = box.get(host="warm.localhost").json()["pid"]
    with (
        Path("/proc/thread-self/ns/net").open() as ours,
        Path(f"/proc/{warm}/ns/net").open() as its,
    ):
        kernel.call("setns", its.fileno(), kernel.NEW_NETWORK)
        netlink.send(netlink.rule(0, 100, ports=(service[1], service[1])))
        kernel.call("setns", ours.fileno(), kernel.NEW_NETWORK)
    assert call(box, service, "warm.localhost", timeout=1) == "refused"


def test_a_port_that_answers_before_the_apps_own_gets_no_visitor(box):
    web = f"{sys.executable} -Sm http.server 8001 --bind 127.0.0.1 & exec ./app"
    box.cli("deploy", box.project(web=web, interface="127.0.0.1", start_takes=5), "--app", "app")
    assert b'"pid"' in box.get().body


def test_the_operators_app_has_the_boxs_loopback_and_its_own_ports(box):
    fixed = box.stack.enter_context(socket.create_server(("127.0.0.1", 8000))).getsockname()[1]
    for version in ("v1", "v2"):  # the second starts while the first has the same port
        project = box.project(interface="0.0.0.0", port=fixed, version=version)
        assert "warning" not in box.cli("deploy", project, "--app", "app")
        assert box.get().json()["version"] == version
    assert call(box, listener(box.stack)) == "connected"
    assert call(box, listener(box.stack, internet.BOX)) == "connected"
    assert call(box, box.outside, reads=True) == "hello from outside"
    assert call(box, ("localhost", listener(box.stack)[1])) == "connected"
    within = f"""
import socket, urllib.request
own = socket.create_server(("127.0.0.1", 0))
socket.create_connection(own.getsockname())
assert b"v2" in urllib.request.urlopen("http://127.0.0.1:{fixed}/", timeout=10).read()
from probe import has_a_route, succeeds
print([at for at in {[*LINK_LOCAL, *PRIVATE]} if succeeds(lambda: has_a_route(at))], end="")
"""
    shutil.copy(PROBE, box.shared)
    variable = f"PYTHONPATH={box.shared}"
    assert box.cli("run", "--", "env", variable, sys.executable, "-c", within) == str(PRIVATE)

    for pid in descendants(box.process.pid):
        with suppress(OSError):
            line = Path(f"/proc/{pid}/cmdline").read_bytes()
            if b"slirp4netns" in line or b"network_helper" in line:
                os.kill(pid, signal.SIGKILL)
                until(lambda pid=pid: not is_running(pid))
    assert [box.get().status for _ in range(20)] == [200] * 20
    assert call(box, box.outside, reads=True) == "hello from outside"
    assert "slirp4netns has ended" in box.log


def spare_of(box):
    """The process that holds a namespace for the next wake, and that namespace, once they exist."""

    def find():
        for pid in descendants(box.process.pid):
            with suppress(OSError):
                own, made = (
                    Path(f"/proc/{pid}/ns/pid{of}").readlink() for of in ("", "_for_children")
                )
                if own != made:
                    return pid, made
        return None

    return until(find, "a spare")


def test_what_is_made_ahead_of_a_wake_has_the_limits_and_rules_of_whoever_gets_it(box):
    service = listener(box.stack)
    box.deploy("operators")
    _, spare = spare_of(box)
    as_member(box)
    box.cli("deploy", box.release(), "--app", "app", "--no-instance")
    box.cli("apps", "set", "app", "--memory", "200MB")

    def start(host):
        box.call("PUT", f"/apps/app/instances/{host}", json={"wait": True})
        assert call(box, service, host) == "refused"
        assert call(box, box.outside, host, reads=True) == "hello from outside"
        return Path(f"/proc/{box.get(host=host).json()['pid']}/ns/pid").readlink()

    assert start("first.localhost") == spare
    _, spare = spare_of(box)
    assert start("second.localhost") == spare
    box.request("POST", "/python", "bytearray(b'x') * 400_000_000", host="second.localhost")
    until(lambda: "went past its memory limit" in box.log, "the limit to stop it")

    os.kill(spare := spare_of(box)[0], signal.SIGKILL)
    until(lambda: not is_running(spare))
    start("third.localhost")
    assert "third.localhost: version" not in box.log  # no start of it has failed


@pytest.mark.parametrize("is_warm", [False, True])
def test_an_address_that_the_box_gains_is_closed_to_the_next_wake(box, is_warm):
    box.deploy("operators")
    as_member(box)
    files = {
        "main.py": MAIN,
        "requirements.txt": "library",
        "carlos.toml": f"warm = {is_warm}".lower(),
    }
    box.cli("deploy", box.project(web="python main.py", files=files), "--app", "app")
    if is_warm:
        until(lambda: box.json("apps", "list")[0]["template"]["state"] == "ready", "the template")
    # The operator's app, the member's and a spare for each; and a template with its own spare.
    until(lambda: count_networks(box) == 4 + 2 * is_warm, "the spare networks")
    netlink.send(netlink.address(socket.if_nametoindex("link"), gained := "198.51.100.3"))
    service = listener(box.stack, gained)
    box.call("PUT", "/apps/app/instances/later.localhost", json={"wait": True})
    assert ("s, warm" in box.log) == is_warm
    assert call(box, service, "later.localhost") == "refused"
    assert call(box, service, "operators.localhost") == "connected"


def count_networks(box):
    """The box holds each network's namespace open, and each of its two gateways'."""
    found = 0
    for descriptor in Path(f"/proc/{box.process.pid}/fd").iterdir():
        with suppress(OSError):
            found += str(descriptor.readlink()).startswith("net:")
    return found - 2
