"""The parent of launches. It has no thread to confuse a fork.

A message on its socket is either a pid to reap, or a line for a new child. The child says who it is
by writing on that line, as the kernel then vouches for the pid, and waits there for its order. It
stays a zombie until the box has read its status.
"""

import fcntl
import marshal
import os
import signal
import socket
import termios
from contextlib import suppress
from typing import NoReturn, TypedDict

from . import kernel, landlock, mounts, seccomp

CANNOT_START = 126
ORDER, GO = b"o", b"g"  # a child waits for both
_FILTER = seccomp.program()
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ)


class Sandbox(TypedDict):
    read: list[str]
    write: list[str]
    ports: list[int] | None
    covered: list[str]
    shown: list[str]
    remounted: list[str] | None  # as writable. None: the mounts stay as they are


class Order(TypedDict):
    command: list[str]
    directory: str
    environment: dict[str, str]
    cgroups: list[str]  # the files by which to enter them
    sandbox: Sandbox | None


def serve(orders: socket.socket, *, with_own_views: bool = False) -> Order:
    """Fork a child for each request.

    This returns only in a child, which is confined by then, and exits when the box closes the
    socket.
    """
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED}
    while True:
        message, lines, _, _ = socket.recv_fds(orders, 32, 1)
        if not message:
            os._exit(0)
        if not lines:
            with suppress(ChildProcessError):
                os.waitpid(int(message), os.WNOHANG)
            continue
        with socket.socket(fileno=lines[0]) as line:
            if _is_child():
                orders.close()
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                try:
                    if with_own_views:
                        mounts.take_own_view()
                    return _settle_in(line)
                except Exception as error:
                    give_up(error)


def _is_child() -> bool:
    with suppress(OSError):  # the box sees the line close
        return os.fork() == 0
    return False


def _settle_in(line: socket.socket) -> Order:
    os.setsid()
    line.send(b"!")
    received: dict[bytes, list[int]] = {}
    while not {ORDER, GO} <= received.keys():
        message, descriptors, _, _ = socket.recv_fds(line, 1, 4)
        if not message:
            os._exit(CANNOT_START)
        received[message] = descriptors
    *stdio, written = received[ORDER]
    order: Order = marshal.loads(os.pread(written, os.fstat(written).st_size, 0))
    for place, descriptor in enumerate(stdio):
        os.dup2(descriptor, place)
    for descriptor in received[ORDER]:
        os.close(descriptor)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that Ctrl-C and resizing reach it
    for entrance in order["cgroups"]:
        mounts.write(entrance, "0")
    if order["sandbox"]:
        _confine(order["sandbox"])
    os.chdir(order["directory"])
    return order


def _confine(sandbox: Sandbox) -> None:
    writable = sandbox["write"]
    if sandbox["remounted"] is not None:
        mounts.freeze_all()
        mounts.arrange(sandbox["covered"], sandbox["remounted"], sandbox["shown"])
        writable = [*writable, mounts.SHARED_MEMORY]
        if sandbox["shown"]:  # a rule on one of those is lost to a child for which it is covered
            writable += sandbox["covered"]
    landlock.restrict(sandbox["read"], writable, sandbox["ports"])
    kernel.drop_capabilities()
    seccomp.install(_FILTER)


def give_up(error: object) -> NoReturn:
    with suppress(OSError):
        os.write(2, f"it could not be started: {error}\n".encode(errors="replace"))
    os._exit(CANNOT_START)


def main() -> None:
    kernel.make_children_heed_modes()
    order = serve(socket.socket(fileno=os.dup(0)))
    for number in _IGNORED:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(order["command"][0], order["command"], order["environment"])
    except (OSError, ValueError) as error:
        give_up(f"{order['command'][0]}: {getattr(error, 'strerror', error)}")
