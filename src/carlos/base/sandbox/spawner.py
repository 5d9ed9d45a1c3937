"""The parent of launches. It has no thread to confuse a fork.

A message on its socket is either a pid to reap, or a line for a new child. The child says who it is
by writing on that line, as the kernel then vouches for the pid, and waits there for its order. It
stays a zombie until the box has read its status.

A line may come with a user namespace to enter, and with a marker that asks for a process namespace.
The child is then forked only when START comes on the line.
"""

import fcntl
import marshal
import os
import signal
import socket
import termios
from contextlib import suppress
from typing import NoReturn, TypedDict

from . import kernel, landlock, mounts, processes, seccomp

CANNOT_START = 126
FORK, START = b"!", b"s"
ORDER, GO = b"o", b"g"  # a child waits for both. The second may bring a network to enter
_FILTER = seccomp.program()
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ)


class Sandbox(TypedDict):
    read: list[str]
    write: list[str]
    ports: list[int] | None
    covered: list[str]
    shown: list[str]
    hidden: list[str]  # within what is shown or writable
    is_offline: bool
    remounted: list[str] | None  # as writable. None: the mounts stay as they are


class Order(TypedDict):
    command: list[str]
    directory: str
    environment: dict[str, str]
    cgroups: list[str]  # the files by which to enter them
    sandbox: Sandbox | None


def serve(
    orders: socket.socket, *, with_own_views: bool = False, with_own_networks: bool = False
) -> Order:
    """Fork a child for each request.

    This returns only in a child, which is confined by then, and exits when the box closes the
    socket.
    """
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in _IGNORED}
    unreaped: list[int] = []
    while True:
        message, given, _, _ = socket.recv_fds(orders, 64, 2)
        if not message:
            os._exit(0)
        unreaped = [pid for pid in (*unreaped, *([] if given else [int(message)])) if _lives(pid)]
        if not given:
            continue
        if marker := message.removeprefix(FORK).decode():
            processes.adopt_orphans()
        if (child := _fork()) == 0:
            orders.close()
            try:
                first = _enter_namespaces(marker, given, with_own_views, with_own_networks)
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                with socket.socket(fileno=given[0]) as line:
                    return _settle_in(line, first)
            except Exception as error:
                give_up(error)
        for descriptor in given:
            os.close(descriptor)
        if marker and child:
            unreaped.append(child)


def _lives(pid: int) -> bool:
    try:
        return not os.waitpid(pid, os.WNOHANG)[0]
    except ChildProcessError:  # it may have yet to be orphaned
        return os.path.exists(f"/proc/{pid}")


def _fork() -> "int | None":
    with suppress(OSError):  # the box sees the line close
        return os.fork()
    return None


def _enter_namespaces(marker: str, given: list[int], own_view: bool, own_network: bool) -> int:
    """Returns the pid of its process namespace's first process, or 0 if it has none of its own."""
    line, *users = given
    if users:
        kernel.call("setns", users[0], kernel.NEW_USERS)
        os.close(users[0])
    elif marker:
        mounts.take_own_users()
    first = processes.move_to_own_namespace(marker, line) if marker else 0
    if own_view:
        mounts.take_own_view()
    if own_network:
        kernel.call("unshare", kernel.NEW_NETWORK)
    return first


def _settle_in(line: socket.socket, first: int) -> Order:
    os.setsid()
    line.send(b"%d" % first)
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
    for network in received[GO]:
        kernel.call("setns", network, kernel.NEW_NETWORK)
        os.close(network)
    if first:
        processes.show_own()
    if order["sandbox"]:
        _confine(order["sandbox"])
    os.chdir(order["directory"])
    return order


def _confine(sandbox: Sandbox) -> None:
    writable = sandbox["write"]
    if sandbox["remounted"] is not None:
        mounts.freeze_all()
        if sandbox["is_offline"]:
            kernel.call("unshare", kernel.NEW_NETWORK)
        mounts.arrange(sandbox["covered"], sandbox["remounted"], sandbox["shown"])
        mounts.hide(sandbox["hidden"])
        writable = [*writable, mounts.SHARED_MEMORY]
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
