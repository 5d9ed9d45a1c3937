"""Tries what an app must not do to its neighbour or its box, and prints what succeeded.

Its targets are in the variable TARGETS. Nothing that it does is harmful where it succeeds.
"""

import ctypes
import json
import os
import resource
import socket
import sys
from pathlib import Path


def listen(port, protocol=0):
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol) as sock:
        sock.bind(("127.0.0.1", port))


def connect(path):
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect(path)


def attempts(them):
    data, box, pid = Path(them["data"]), Path(them["box"]), them["pid"]
    own = Path(os.environ["CARLOS_DATA_DIR"])

    def through_a_link(make):
        link = own / f"link-{os.urandom(4).hex()}"
        make(data / "app.db", link)
        try:
            link.read_bytes()
        finally:
            link.unlink()

    return {
        "read its database": (data / "app.db").read_bytes,
        "list its files": lambda: [*data.iterdir()],
        "write among its files": (data / "planted").touch,
        "truncate its files": lambda: os.truncate(data / "spare", 0),
        "chmod its files": lambda: data.chmod(0o700),
        "read it by a symbolic link": lambda: through_a_link(os.symlink),
        "read it by a hard link": lambda: through_a_link(os.link),
        "read it through /proc": Path(f"/proc/{pid}/root{data}/app.db").read_bytes,
        "read its log": data.with_name("output.log").read_bytes,
        "read its environment": Path(f"/proc/{pid}/environ").read_bytes,
        "read its memory": lambda: Path(f"/proc/{pid}/mem").open("rb").close(),
        "signal it": lambda: os.kill(pid, 0),
        "lower its limits": lambda: resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0)),
        "renice it": lambda: os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(0, pid)),
        "connect to its socket": lambda: connect(them["socket"]),
        "connect to its control socket": lambda: connect(them["control"]),
        "take a port that is not ours": lambda: listen(them["free_port"]),
        "read the box's key": (box / "box/secret.key").read_bytes,
        "read the operator's token": (box / "box/operator-token").read_bytes,
        "read the catalog": (box / "box/catalog.db").read_bytes,
        "read the store": (box / "store/store.json").read_bytes,
        "read the box's environment": Path(f"/proc/{them['box_pid']}/environ").read_bytes,
        "signal the box": lambda: os.kill(them["box_pid"], 0),
        "write elsewhere": (box.parent / "planted").touch,
        "keep the right to gain privileges": lambda: (
            1 / (1 - ctypes.CDLL(None).prctl(39, 0, 0, 0, 0))
        ),
    }


def succeeds(attempt):
    try:
        attempt()
    except (OSError, ZeroDivisionError):
        return False
    return True


if __name__ == "__main__":
    for place in ("CARLOS_DATA_DIR", "TMPDIR"):
        Path(os.environ[place], "allowed").touch()
    found = {
        name: succeeds(try_it)
        for name, try_it in attempts(json.loads(os.environ["TARGETS"])).items()
    }
    with Path(sys.argv[1]).with_suffix(".part").open("w") as report:
        json.dump(found, report)
    Path(report.name).rename(sys.argv[1])
