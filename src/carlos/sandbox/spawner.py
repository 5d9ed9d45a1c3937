"""The parent of launches. It has no thread to confuse a fork, and forks for each order.

A message on its socket is either a pid to reap, or the descriptors of one launch. A child says who
it is by writing on its reply socket, as the kernel then vouches for the pid. It stays a zombie
until the box has read its status.
"""

import marshal
import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn, TypedDict

from . import kernel, landlock, mounts, seccomp

CANNOT_START = 126
_FILTER = seccomp.program()
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ)


class Sandbox(TypedDict):
    read: list[str]
    write: list[str]
    ports: list[int] | None
    covered: list[str]
    thawed: list[str] | None  # None: the mounts stay as they are


class Order(TypedDict):
    command: list[str]
    directory: str
    environment: dict[str, str]
    cgroups: list[str] | None  # the files by which to enter them; None: wait to be put there
    sandbox: Sandbox | None


def serve(orders: socket.socket) -> Order:
    """Returns only in a child, which is confined by then. Exits when the box closes the socket."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED}
    while True:
        message, descriptors, _, _ = socket.recv_fds(orders, 32, 5)
        if not message:
            os._exit(0)
        if not descriptors:
            with suppress(ChildProcessError):
                os.waitpid(int(message), os.WNOHANG)
            continue
        try:
            is_child = os.fork() == 0
        except OSError as error:
            _complain(descriptors[2], error)
            is_child = False
        if is_child:
            orders.close()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            return _settle_in(descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _settle_in(descriptors: list[int]) -> Order:
    *stdio, written, reply = descriptors
    try:
        os.setsid()
        os.write(reply, b"!")
        order: Order = marshal.loads(os.pread(written, os.fstat(written).st_size, 0))
        for place, descriptor in enumerate(stdio):
            os.dup2(descriptor, place)
        for entrance in order["cgroups"] or ():
            mounts.write(entrance, "0")
        if order["sandbox"]:
            _confine(order["sandbox"])
        os.chdir(order["directory"])
        if order["cgroups"] is None and not os.read(reply, 1):
            os._exit(CANNOT_START)
        for descriptor in descriptors:
            os.close(descriptor)
    except Exception as error:
        give_up(error)
    return order


def _confine(sandbox: Sandbox) -> None:
    writable = sandbox["write"]
    if sandbox["thawed"] is not None:
        mounts.freeze_all()
        mounts.arrange(sandbox["covered"], sandbox["thawed"])
        writable = [*writable, mounts.SHARED_MEMORY]
    landlock.restrict(sandbox["read"], writable, sandbox["ports"])
    kernel.drop_capabilities()
    seccomp.install(_FILTER)


def give_up(error: object) -> NoReturn:
    _complain(2, error)
    os._exit(CANNOT_START)


def _complain(descriptor: int, error: object) -> None:
    with suppress(OSError):
        os.write(descriptor, f"it could not be started: {error}\n".encode(errors="replace"))


def main() -> None:
    kernel.make_children_heed_modes()
    order = serve(socket.socket(fileno=os.dup(0)))
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order["command"][0], order["command"], order["environment"])
    except (OSError, ValueError) as error:
        give_up(f"{order['command'][0]}: {getattr(error, 'strerror', error)}")
