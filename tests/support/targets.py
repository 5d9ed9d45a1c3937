"""What the tests of isolation share."""

import os
from pathlib import Path

import pytest

from tests.support.ports import free_port

PROBE = Path(__file__).with_name("probe.py")
NEIGHBOUR = "neighbour.localhost"

needs_cgroups = pytest.mark.skipif(
    not os.access("/sys/fs/cgroup/pids", os.W_OK), reason="needs cgroups that it may write to"
)


def targets_on(box, host=NEIGHBOUR):
    if host == NEIGHBOUR:
        box.deploy("neighbour")
    box.sql("CREATE TABLE secrets (text)", host)
    box.request("POST", "/say", "a line", host=host)
    env = box.get("/env", host=host).json()["env"]
    Path(env["CARLOS_DATA_DIR"], "spare").touch()
    return {
        "data": env["CARLOS_DATA_DIR"],
        "socket": env["CARLOS_SOCKET"],
        "control": env["CARLOS_CONTROL_SOCKET"],
        "pid": box.get(host=host).json()["pid"],
        "box": str(box.data),
        "box_pid": box.process.pid,
        "free_port": free_port(),
    }
