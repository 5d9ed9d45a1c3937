"""Wakes from suspension beside starts, and what suspended instances cost.

With BENCH_ZRAM=1, as root, it adds swap in a zram device of its own, and removes it afterwards.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from bench.deploy import TOOLS
from bench.support import BenchError
from carlos.base.process.cgroups import has_swap
from carlos.base.process.tree import proportional_size
from tests.support.box import Box
from tests.support.waiting import descendants, until

ROOT = Path(__file__).parents[1]
PROJECTS = {
    "flask": ROOT / "tests/projects/flask",
    "django": ROOT / "examples/django",
    "fastapi": ROOT / "examples/fastapi",
    "node": ROOT / "tests/projects/node",
}
OFFLINE = {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(TOOLS / "wheels")}
ROUNDS, CROWD, MANY = 5, 100, 1000
_CONTROL = Path("/sys/class/zram-control")


def main() -> None:
    if not (TOOLS / "wheels").is_dir():
        raise BenchError("it needs the wheels from `make tools`")
    with a_box() as box:
        for name, project in PROJECTS.items():
            for sleep in ("stop", "suspend"):
                box.cli("deploy", project, "--app", f"{name}-{sleep}")
                box.cli("apps", "set", "--app", f"{name}-{sleep}", "--sleep", sleep)
        misses = wakes(box, "with this machine's swap" if has_swap() else "in memory", 20, 5)
        if os.environ.get("BENCH_ZRAM"):
            with zram() as device:
                for name in PROJECTS:  # a process gets its cgroup as it starts
                    box.cli("restart", "--app", f"{name}-suspend")
                misses += wakes(box, "paged out to zram", 15, None)
                box.stop()
                misses += memory(device)
    if misses := misses + idle():
        raise BenchError("; ".join(misses))


def wakes(box: Box, how: str, at_least: int, most_added: int | None) -> list[str]:
    def timed(app: str) -> float:
        began = time.perf_counter()
        if box.get(host=f"{app}.localhost").status != 200:
            raise BenchError(f"{app} did not answer")
        return 1000 * (time.perf_counter() - began)

    def wake(app: str) -> float:
        until(lambda: {row["state"] for row in box.json("instances", "list")} == {"asleep"})
        time.sleep(0.3)  # for the last sleep's snapshot
        return timed(app)

    print(f"\n{f'A wake {how}, ms':34}{'start':>9}{'resume':>9}{'awake':>9}")
    misses = []
    for name in PROJECTS:
        wake(suspending := f"{name}-suspend")
        turns = [(wake(f"{name}-stop"), wake(suspending), timed(suspending)) for _ in range(ROUNDS)]
        start, resume, awake = map(median, zip(*turns, strict=True))
        print(f"  {name:32}{start:9.1f}{resume:9.1f}{awake:9.1f}{start / resume:8.1f}x", flush=True)
        if start < at_least * resume or (most_added and resume > awake + most_added):
            misses.append(f"{name} {how}")
    return misses


def memory(device: Path) -> list[str]:
    """They are always on at first, as they would not all start within one window."""

    def used(box: Box) -> int:
        in_zram = int((device / "mm_stat").read_text().split()[2])
        return in_zram + sum(map(proportional_size, descendants(box.process.pid)))

    with a_box() as box:
        box.cli("deploy", PROJECTS["flask"], "--app", "app", "--no-instance")
        box.cli("apps", "set", "--sleep", "suspend")
        before, hosts = used(box), [f"{number}.localhost" for number in range(CROWD)]
        for host in hosts:
            box.call("PUT", f"/apps/app/instances/{host}", json={"hibernate": False, "wait": True})
        awake = used(box) - before
        for host in hosts:
            box.call("PUT", f"/apps/app/instances/{host}", json={"hibernate": True})
        until_suspended(box, CROWD)
        suspended = used(box) - before
    sizes = f"{suspended / 1e6:,.0f} MB suspended, zram included, and {awake / 1e6:,.0f} MB awake"
    print(f"\n{CROWD} of Flask: {sizes}: {suspended / awake:.2f}x", flush=True)
    return ["the memory of suspended instances"] * (suspended > 0.6 * awake)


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
        before = processor_seconds(box.process.pid)
        time.sleep(30)
        share = (processor_seconds(box.process.pid) - before) / 30
        box.kill()
    print(f"\n{MANY:,} suspended instances: {share:.2%} of a core")
    return ["the processor time of suspended instances"] * (share > 0.01)


def until_suspended(box: Box, count: int) -> None:
    def are_all() -> bool:
        time.sleep(1)
        return sum(row["suspended"] for row in box.json("instances", "list")) == count

    until(are_all, "every suspension", timeout=600)


def processor_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def a_box() -> Iterator[Box]:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        box = Box(Path(directory), "1s", env=OFFLINE).start()
        try:
            yield box
        finally:
            box.stop()


@contextmanager
def zram() -> Iterator[Path]:
    try:
        number = (_CONTROL / "hot_add").read_text().strip()
    except OSError as error:
        raise BenchError(f"this machine gives no zram device: {error}") from None
    device, node = Path(f"/sys/block/zram{number}"), f"/dev/zram{number}"
    try:
        (device / "disksize").write_text("8G")
        subprocess.run(["mkswap", "-q", node], check=True)
        subprocess.run(["swapon", "--priority", "32767", node], check=True)
        try:
            yield device
        finally:
            subprocess.run(["swapoff", node], check=True)
    finally:
        (_CONTROL / "hot_remove").write_text(number)
