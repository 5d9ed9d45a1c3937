"""From a request to a sleeper until its first byte, beside `systemd-socket-activate`."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from bench.support import BenchError, find_tools, free_port, poll
from bench.support.tiny import build_tiny, first_byte
from carlos.base.process.tree import all_processes, proportional_size
from tests.support.box import Box

ROOT = Path(__file__).parents[1]
ROUNDS = 15
AWAKE = 20
# Each project, and how its server takes an inherited socket.
PROJECTS = {
    "flask": (ROOT / "tests/projects/flask", "gunicorn app:app"),
    "django": (ROOT / "examples/django", "gunicorn project.wsgi"),
    "fastapi": (ROOT / "examples/fastapi", "uvicorn main:app --fd 3"),
}
_SURROUNDINGS = "import json, os; print(json.dumps([os.getcwd(), dict(os.environ)]))"


@dataclass
class Peer:
    """The same program, files and environment, with no isolation."""

    activate: str
    command: list[str]
    directory: str
    variables: dict[str, str]

    def wake(self) -> float:
        port, settings = (
            free_port(),
            [f"-E{name}={value}" for name, value in self.variables.items()],
        )
        command = [self.activate, "-l", f"127.0.0.1:{port}", *settings, *self.command]
        with subprocess.Popen(
            command, cwd=self.directory, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL
        ) as peer:
            try:
                peer.stderr.readline()  # it is listening
                time.sleep(0.05)
                return first_byte(port, self.variables.get("CARLOS_HOST", "localhost"))
            finally:
                peer.terminate()
                peer.communicate()


def main() -> None:
    tools, misses = find_tools("systemd-socket-activate"), []
    activate = tools["systemd-socket-activate"]
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        box, tiny = Box(Path(root), "1s").start(), str(build_tiny(Path(root)))
        try:
            box.cli("deploy", tiny, "--app", "c")
            wakes = {"c": take_turns(box, Peer(activate, [tiny], root, {}), ["c"])}
            for name, (project, line) in PROJECTS.items():
                deploy_both_ways(box, name, project)
                peer = peer_of(box, name, activate, line)
                wakes[name] = take_turns(box, peer, [name, f"warm-{name}"])
            memory = {name: [pss(box, name), pss(box, f"warm-{name}")] for name in PROJECTS}
        finally:
            box.stop()

    print(f"\nWake to first byte: milliseconds, the median of {ROUNDS}")
    print(f"  {'':9}{'peer':>8}{'plain':>8}{'allowed':>9}{'warm':>8}{'faster':>9}")
    for name, (peer, plain, *warm) in wakes.items():
        allowed = 1.1 * peer + 10
        warmly = f"{warm[0]:8.1f}{peer / warm[0]:8.2f}x" if warm else ""
        print(f"  {name:9}{peer:8.1f}{plain:8.1f}{allowed:9.1f}{warmly}")
        if name in ("c", "flask") and plain > allowed:
            misses.append(f"a plain wake of {name} is over 1.1x + 10 ms")
        if warm and peer / warm[0] < 5:
            misses.append(f"a warm wake of {name} is under 5x faster")
    print(
        f"\nMemory of each of {AWAKE} awake instances: PSS in MB, with their share of any template"
    )
    for name, (plain, warm) in memory.items():
        print(f"  {name:9}plain {plain:5.1f}   warm {warm:5.1f}   {warm / plain:.2f}x")
        if warm > 0.6 * plain:
            misses.append(f"warm {name} takes over 0.6x the memory")
    if misses:
        raise BenchError("; ".join(misses))


def deploy_both_ways(box: Box, name: str, project: Path) -> None:
    box.cli("deploy", project, "--app", name)
    box.cli("ship", project, "--app", f"warm-{name}")
    box.cli("apps", "set", f"warm-{name}", "--warm")
    box.cli("deploy", project, "--app", f"warm-{name}")
    poll(lambda: template_of(box, f"warm-{name}")["state"] == "ready", "a template")


def peer_of(box: Box, name: str, activate: str, line: str) -> Peer:
    run = ["run", "--host", f"{name}.localhost", "--", "python", "-c", _SURROUNDINGS]
    directory, variables = json.loads(box.cli(*run))
    program, *arguments = line.split()
    return Peer(activate, [f"{directory}/../venv/bin/{program}", *arguments], directory, variables)


def template_of(box: Box, app: str) -> dict:
    return next(row for row in box.call("GET", "/apps")["items"] if row["name"] == app)["template"]


def wake_and_rest(box: Box, host: str) -> float:
    took = first_byte(box.port, host)
    until_at_rest(box, host)
    return took


def until_at_rest(box: Box, host: str) -> None:
    awake = Path(box.instance(host)["data_dir"]).with_name("awake")
    poll(lambda: not awake.exists(), "a sleep")
    time.sleep(0.1)


def take_turns(box: Box, peer: Peer, apps: list[str]) -> list[float]:
    hosts = [f"{app}.localhost" for app in apps]
    for host in hosts:
        until_at_rest(box, host)
    ways: list[Callable[[], float]] = [
        peer.wake,
        *(partial(wake_and_rest, box, host) for host in hosts),
    ]
    rounds = [[way() for way in ways] for _ in range(ROUNDS)]
    return [median(column) for column in zip(*rounds, strict=True)]


def pss(box: Box, app: str) -> float:
    """Of every process that shares a view with one in the app's directory, like a mount helper."""
    routes = [f"/apps/{app}/instances/{number}.{app}.localhost" for number in range(AWAKE)]
    for route in routes:
        row = box.call("PUT", route, json={"hibernate": False, "wait": True})
        first_byte(box.port, row["host"])
    inside = Path(row["data_dir"]).parents[2]
    views, used = {}, set()
    for stat in all_processes():
        with suppress(OSError):
            views[stat.pid] = Path(f"/proc/{stat.pid}/ns/mnt").readlink()
            if Path(f"/proc/{stat.pid}/cwd").readlink().is_relative_to(inside):
                used.add(views[stat.pid])
    total = sum(proportional_size(pid) for pid, view in views.items() if view in used)
    for route in routes:
        box.call("DELETE", route, params={"purge": True})
    return total / AWAKE / 10**6
