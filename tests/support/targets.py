"""What the tests of isolation share."""

import os
import shutil
from pathlib import Path

import pytest

PROBE = Path(__file__).with_name("probe.py")
NEIGHBOUR = "neighbour.localhost"

needs_cgroups = pytest.mark.skipif(
    not os.access("/sys/fs/cgroup/pids", os.W_OK), reason="needs cgroups that it may write to"
)
needs_networks = pytest.mark.skipif(
    not (shutil.which("slirp4netns") and os.access("/dev/net/tun", os.W_OK)),
    reason="needs slirp4netns and /dev/net/tun",
)


def targets_on(box, host=NEIGHBOUR, *, is_deployed=False):
    if host == NEIGHBOUR and not is_deployed:
        box.deploy("neighbour")
    box.sql("CREATE TABLE secrets (text)", host)
    box.request("POST", "/say", "a line", host=host)
    env = box.get("/env", host=host).json()["env"]
    Path(env["CARLOS_DATA_DIR"], "spare").touch()
    box.request("POST", "/listen", host=host).json()
    return {
        "data": env["CARLOS_DATA_DIR"],
        "socket": env["CARLOS_SOCKET"],
        "control": env["CARLOS_CONTROL_SOCKET"],
        "pid": box.get(host=host).json()["pid"],
        "box": str(box.data),
        "box_pid": box.process.pid,
        "listeners": {},
        "unrouted": [],
    }
