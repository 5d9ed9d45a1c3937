"""Wakes and memory of suspended instances that are paged out to zram. It runs only when asked.

BENCH_ZRAM=here, as root, adds swap to this machine in a device of its own, and removes it again.
BENCH_ZRAM=qemu does that in a virtual machine, whose clock counts instructions.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from bench.support import BenchError
from bench.suspend import PROJECTS, a_box, until_suspended, wakes
from carlos.base.files import remove_if_empty
from carlos.base.process.tree import proportional_size
from tests.support import virtual_machine
from tests.support.box import Box
from tests.support.waiting import descendants
from tests.support.zram import CONTROL, zram

CROWD = 100
CGROUPS = Path("/sys/fs/cgroup")


def main() -> None:
    match os.environ.get("BENCH_ZRAM"):
        case "here":
            here()
        case "qemu":
            under_qemu()
        case _:
            print(f"\nSkipped: {__doc__}")


def here() -> None:
    try:
        (CONTROL / "hot_add").open().close()
    except OSError as error:
        raise BenchError(f"this machine gives no zram device: {error}") from None
    with zram() as device:
        misses = paged_out_wakes() + memory(device)
    if misses:
        raise BenchError("; ".join(misses))


def under_qemu() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as directory:
        try:
            passed, said = virtual_machine.run(
                Path(directory), "bench.zram", memory="8G", timeout=3 * 3600
            )
        except virtual_machine.Missing as missing:
            raise BenchError(str(missing)) from None
    print(said)
    if not passed:
        raise BenchError("it failed in the virtual machine")


def paged_out_wakes() -> list[str]:
    with a_box_with_cgroups() as box:
        misses = wakes(box, "paged out to zram", 15)
        until_suspended(box, len(PROJECTS))
        require_swapped(box, len(PROJECTS))
    return misses


def memory(device: Path) -> list[str]:
    """They are always on at first, as they would not all start within one window."""

    def used(box: Box) -> int:
        in_zram = int((device / "mm_stat").read_text().split()[2])
        read_back = size_in(Path("/proc/meminfo"), "SwapCached")  # PSS lacks the unmapped part
        return in_zram + read_back + sum(map(proportional_size, descendants(box.process.pid)))

    with a_box_with_cgroups() as box:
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
        sizes = f"{suspended / 1e6:,.0f} MB suspended, zram included, {awake / 1e6:,.0f} MB awake"
        print(f"\n{CROWD} of Flask: {sizes}: {suspended / awake:.2f}x", flush=True)
        require_swapped(box, CROWD)
    return ["the memory of suspended instances"] * (suspended > 0.6 * awake)


@contextmanager
def a_box_with_cgroups() -> Iterator[Box]:
    """Under cgroup version 2 a box pages nothing out unless it has a cgroup to itself."""
    with ExitStack() as stack:
        through = []
        if (CGROUPS / "cgroup.controllers").exists():
            (own := CGROUPS / f"bench-{os.getpid()}").mkdir()
            stack.callback(remove_if_empty, own)
            stack.callback(remove_if_empty, own / "box")
            through = ["sh", "-c", f'echo 0 > {own}/cgroup.procs && exec "$@"', "sh"]
        yield stack.enter_context(a_box(*through))


def require_swapped(box: Box, instances: int) -> None:
    """A figure is about zram only if each instance has at least a megabyte there."""
    swapped = set()
    for pid in descendants(box.process.pid):
        with suppress(FileNotFoundError, ProcessLookupError):  # a job that has ended
            if size_in(Path(f"/proc/{pid}/status"), "VmSwap") > 1e6:
                swapped.add(Path(f"/proc/{pid}/cgroup").read_text())
    if len(swapped) < instances:
        raise BenchError(f"only {len(swapped)} of {instances} instances were paged out")


def size_in(table: Path, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+) kB", table.read_text(), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0


if __name__ == "__main__":
    here()
