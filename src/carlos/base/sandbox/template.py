"""A spawner that has a release's libraries imported, and whose children run the app in place.

Its standard input is its socket to the box. It is told what to import, and answers with a report.
"""

import ctypes
import gc
import json
import os
import pkgutil
import socket
import sys
import sysconfig
from collections.abc import Iterator

from .kernel import libc
from .preloading import Preloader, renew
from .running import run
from .spawner import serve

MARKER_VARIABLE = "CARLOS_LAUNCH"
LONGEST_MESSAGE = 160 * 1024


def main() -> None:
    orders = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    wanted = json.loads(orders.recv(LONGEST_MESSAGE))
    own = {*_own_names(), *(name[1:] for name in wanted["modules"] if name.startswith("!"))}
    preloader, before = Preloader(set(wanted["varying"]), own), len(sys.modules)
    sys.path[0] = "/nonexistent"  # each child puts its script's directory here
    if not preloader.preload([name for name in wanted["modules"] if not name.startswith("!")]):
        sys.exit("its libraries do not import the same way twice")
    causes = [f"{name} {why}" for name, why in preloader.left_out.items() if why]
    report = {
        "modules": len(sys.modules) - before,
        "left_out": sorted(causes)[:100],
        "variables_read": sorted(preloader.variables_read),
    }
    gc.collect()
    gc.freeze()  # otherwise each child's first collection would copy every page
    orders.send(json.dumps(report).encode())

    order = serve(
        orders, with_own_views=wanted["is_isolated"], with_own_networks=wanted["has_networks"]
    )
    _take_on(order["environment"])
    renew()
    run(order["command"][-1])


def _own_names() -> Iterator[str]:
    """The app's modules: in its release, or installed from there."""
    places = [".", *(path for path in sys.path if path.startswith(os.getcwd()))]
    yield from (module.name for module in pkgutil.iter_modules(places))
    packages = sysconfig.get_path("purelib")
    for name in os.listdir(packages):
        origin = os.path.join(packages, name, "direct_url.json")
        if os.path.exists(origin) and '"file:' in _read(origin):
            for line in _read(os.path.join(packages, name, "RECORD")).splitlines():
                yield line.partition("/")[0].partition(".")[0]


def _read(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read()


def _take_on(environment: dict[str, str]) -> None:
    # /proc shows the variables the template began with, and the box finds launches by this one.
    libc.getenv.restype = ctypes.c_void_p
    marker = environment[MARKER_VARIABLE].encode()
    ctypes.memmove(libc.getenv(MARKER_VARIABLE.encode()), marker, len(marker))
    os.environ.clear()
    os.environ.update(environment)
