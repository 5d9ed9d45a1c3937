"""Limits, paging out and isolation under cgroup version 2, in a virtual machine.

The box is not root, and has what `Delegate=cpu memory pids` would give it.
"""

import json
import re
import tempfile
import traceback
from functools import partial
from pathlib import Path

from tests.support import small_internet as internet
from tests.support import virtual_machine
from tests.support.box import Box
from tests.support.targets import NEIGHBOUR, PROBE, targets_on
from tests.support.waiting import until
from tests.support.zram import zram

CGROUPS = Path("/sys/fs/cgroup")
PATIENCE = 600  # files are slow there
BUSY = """
import subprocess
for _ in range({}):
    subprocess.Popen(["sh", "-c", "while :; do :; done"], stdout=subprocess.DEVNULL)
"""


def soak(directory, options):
    try:
        _, said = virtual_machine.run(directory, __name__, memory="1G", timeout=1800)
    except virtual_machine.Missing as missing:
        print(f"skipped. {missing}")
        return {"skipped": 1}, []
    found = re.search(r"RESULT (.*)", said)
    return json.loads(found[1]) if found else ({}, [said[-6000:]])


def number(path, name):
    return int(re.search(rf"^{name} (\d+)$", path.read_text(), re.MULTILINE)[1])


def cgroup_of(box, host="app.localhost"):
    line = Path(f"/proc/{box.get(host=host).json()['pid']}/cgroup").read_text()
    return CGROUPS / line.strip().removeprefix("0::/")


def try_doors(box, counts, outside):
    targets = targets_on(box) | {"unrouted": ["169.254.169.254", "10.0.0.1"]}
    targets["listeners"] = {"the API": ("127.0.0.1", int(box.console.rpartition(":")[2]))}
    box.call("POST", f"{box.console}/v1/accounts", json={"name": "alice"})
    operators, box.api.base_url = box.api.base_url, f"{box.console}/v1/accounts/alice"
    box.deploy("member")
    box.api.base_url = operators
    code = f"""
import os, socket, sys
os.environ["TARGETS"], sys.argv[1:] = {json.dumps(targets)!r}, ["{box.shared}/report"]
print(socket.create_connection({outside}, 60).recv(99).decode(), end="")
{PROBE.read_text()}"""
    said = box.request("POST", "/python", code, host="member.localhost").json()
    report = json.loads((box.shared / "report").read_text())
    assert said == "hello from outside", said
    assert not any(report.values()), report
    counts["doors that were closed"] = len(report)


def pass_limits(box, counts):
    box.call("PATCH", "/apps/app", json={"memory": "64MB", "cpu": 0.9})
    assert (cgroup_of(box).parent / "cpu.max").read_text() == "90000 100000\n"
    assert int((cgroup_of(box).parent / "memory.max").read_text()) < 2**29
    for greed, reason in (("memory", "memory limit of 64"), ("threads", "limit of 40 processes")):
        until(lambda: box.get().status == 200, timeout=PATIENCE)
        box.request("POST", f"/greed?for={greed}")
        until(lambda reason=reason: reason in (box.instance()["reason"] or ""), reason, PATIENCE)
    until(lambda: box.get().status == 200, timeout=PATIENCE)
    counts["limits that stopped an app"] = 2


def share_the_processor(box, counts):
    for host in ("app.localhost", NEIGHBOUR):
        box.call(
            "PUT", f"/apps/{host.partition('.')[0]}/instances/{host}", json={"hibernate": False}
        )
    groups = [cgroup_of(box, host).parent for host in ("app.localhost", NEIGHBOUR)]
    for host, loops in (("app.localhost", 1), (NEIGHBOUR, 16)):
        box.request("POST", "/python", BUSY.format(loops), host=host).json()

    def used():
        return [number(group / "cpu.stat", "usage_usec") for group in groups]

    before = used()
    until(lambda: sum(used()) - sum(before) > 2 * 10**6, timeout=PATIENCE)
    few, many = (now - then for now, then in zip(used(), before, strict=True))
    counts["one loop's share beside 16, in percent"] = share = round(100 * few / (few + many))
    assert 40 <= share <= 60, share


def page_out(box, counts):
    box.call("PATCH", "/apps/app", json={"sleep": "suspend"})
    box.call("POST", "/apps/app/restart", json={})
    pid, cgroup = box.get().json()["pid"], cgroup_of(box)
    counts["kB of an awake app"] = awake = number(cgroup / "memory.stat", "anon") // 1000
    until(lambda: box.instance()["suspended"], "the suspension", PATIENCE)
    counts["kB in memory once suspended"] = left = number(cgroup / "memory.stat", "anon") // 1000
    counts["kB in swap"] = swapped = int((cgroup / "memory.swap.current").read_text()) // 1000
    assert left < awake and swapped > 0, counts
    assert box.get().json()["pid"] == pid


def main():
    directory, counts, failures = Path(tempfile.mkdtemp()), {}, []
    box = Box(directory, "5s", "--max-processes", 40, env={"HOME": str(directory)})
    with internet.small_internet() as port, internet.as_a_user(directory, [CGROUPS]) as box.command:
        try:
            box.start(PATIENCE)
            box.deploy()
            doors = partial(try_doors, outside=(internet.NAME, port))
            for step in (doors, pass_limits, page_out, share_the_processor):
                try:
                    step(box, counts)
                except Exception:  # a start of this machine takes too long to stop at the first
                    failures.append(traceback.format_exc())
        finally:
            box.stop()
            print(box.log)
        failures += re.findall(".*(?:not enforced|Traceback).*", box.log)
        failures += [f"{left} is left" for left in (CGROUPS / directory.name).glob("carlos-*")]
        print("RESULT", json.dumps([counts, failures]), flush=True)


if __name__ == "__main__":
    with zram():
        main()
