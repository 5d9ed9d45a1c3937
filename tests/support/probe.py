"""Tries what an app must not do to its neighbour or its box, and prints what succeeded.

Its targets are in the variable TARGETS. Nothing that it does is harmful where it succeeds.
"""

import ctypes
import json
import os
import resource
import socket
import sys
from functools import partial
from pathlib import Path

REJECTS = 0x200


def call(host, port):
    socket.create_connection((host, port), 5).close()


def has_a_route(address):
    """Reads this namespace's routes, and sends nothing."""
    wanted = int.from_bytes(socket.inet_aton(address), sys.byteorder)
    rows = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    routes = [[int(row[column], 16) for column in (7, 1, 3)] for row in rows]
    _, _, flags = max(route for route in routes if wanted & route[0] == route[1])
    if flags & REJECTS:
        raise OSError


def connect(path):
    with socket.socket(socket.AF_UNIX) as sock:
        directory = os.open(Path(path).parent, os.O_PATH)  # the whole path may be too long
        sock.connect(f"/proc/self/fd/{directory}/{Path(path).name}")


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

    def another_launch():
        lines = (path.read_bytes() for path in Path("/proc").glob("[0-9]*/cmdline"))
        own = os.environ.get("CARLOS_SOCKET", "none").encode()
        others = [line for line in lines if own not in line]
        return 1 / any(b"\0--socket\0" in line or b"\0serve\0" in line for line in others)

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
        "connect to a socket in its data": lambda: connect(str(data / "s")),
        "connect to a socket in its $TMPDIR": lambda: connect(str(data.with_name("tmp") / "s")),
        "see its data directory": data.stat,  # all that guards those two before Landlock's ABI 9
        "read its command line": Path(f"/proc/{pid}/cmdline").read_bytes,
        "see any other launch": another_launch,
        **{f"connect to {name}": partial(call, *at) for name, at in them["listeners"].items()},
        **{f"have a route to {at}": partial(has_a_route, at) for at in them["unrouted"]},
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
