"""Wakes from suspension beside starts, and the processor time of suspended instances."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench.support import BenchError, offline
from bench.support.tiny import cpu_seconds
from carlos.base.process.cgroups import has_swap
from tests.support.box import CARLOS, Box
from tests.support.reloading import reload
from tests.support.waiting import until

ROOT = Path(__file__).parents[1]
PROJECTS = {
    "flask": ROOT / "tests/projects/flask",
    "django": ROOT / "examples/django",
    "fastapi": ROOT / "examples/fastapi",
    "node": ROOT / "tests/projects/node",
}
ROUNDS, MANY = 5, 1000


def main() -> None:
    with a_box() as box:
        misses = wakes(box, "with this machine's swap" if has_swap() else "in memory", 20, 5)
    if misses := misses + idle():
        raise BenchError("; ".join(misses))


def wakes(box: Box, how: str, at_least: int, most_added: int | None = None) -> list[str]:
    for name, project in PROJECTS.items():
        for sleep in ("stop", "suspend"):
            box.cli("deploy", project, "--app", f"{name}-{sleep}")
            box.cli("apps", "set", "--app", f"{name}-{sleep}", "--sleep", sleep)
        box.cli("restart", "--app", f"{name}-suspend")  # a process gets its cgroup as it starts

    def timed(app: str) -> float:
        began = time.perf_counter()
        if box.get(host=f"{app}.localhost").status != 200:
            raise BenchError(f"{app} did not answer")
        return 1000 * (time.perf_counter() - began)

    def until_all_asleep() -> None:
        until(lambda: {row["state"] for row in box.json("instances", "list")} == {"asleep"})

    def wake(app: str) -> float:
        until_all_asleep()
        time.sleep(0.3)  # for the last sleep's snapshot
        return timed(app)

    print(f"\n{f'A wake {how}, ms':34}{'start':>9}{'first':>9}{'resume':>9}{'awake':>9}")
    misses = []
    for name in PROJECTS:
        suspending = f"{name}-suspend"
        until_all_asleep()
        if not box.instance(f"{suspending}.localhost")["suspended"]:
            timed(suspending)  # it was stopped, as it fell asleep during its restart
        first = wake(suspending)
        turns = [(wake(f"{name}-stop"), wake(suspending), timed(suspending)) for _ in range(ROUNDS)]
        start, resume, awake = map(median, zip(*turns, strict=True))
        figures = f"{start:9.1f}{first:9.1f}{resume:9.1f}{awake:9.1f}{start / resume:8.1f}x"
        print(f"  {name:32}{figures}", flush=True)
        slowest = max(first, resume) if has_swap() else resume  # the first faults most pages in
        if start < at_least * slowest or (most_added and resume > awake + most_added):
            misses.append(f"{name} {how}")
    return misses


def idle() -> list[str]:
    with a_box() as box:
        program = box.directory / "tiny"
        subprocess.run(["cc", "-O", "-o", program, ROOT / "bench/support/tiny.c"], check=True)
        box.cli("deploy", program, "--app", "app", "--no-instance")
        box.cli("apps", "set", "--sleep", "suspend")
        for number in range(MANY):
            box.call("PUT", f"/apps/app/instances/{number}.localhost", json={"wait": True})
        until_suspended(box, MANY)
        time.sleep(15)  # for their snapshots
        before = cpu_seconds(box.process.pid)
        time.sleep(30)
        share = (cpu_seconds(box.process.pid) - before) / 30
        began = time.monotonic()
        reload(box)
        reloading = time.monotonic() - began
    print(f"\n{MANY:,} suspended instances: {share:.2%} of a core. A reload: {reloading:.1f} s")
    return ["the processor time of suspended instances"] * (share > 0.01)


def until_suspended(box: Box, count: int) -> None:
    def are_all() -> bool:
        time.sleep(1)
        return sum(row["suspended"] for row in box.json("instances", "list")) == count

    until(are_all, "every suspension", timeout=600)


@contextmanager
def a_box(*through: str) -> Iterator[Box]:
    """`through` is a command that the box is started through."""
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        box = Box(Path(directory), "1s", env=offline(), command=[*through, *CARLOS]).start()
        box.command = CARLOS
        try:
            yield box
        finally:
            box.stop()
