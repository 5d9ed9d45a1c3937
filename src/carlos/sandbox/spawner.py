"""The parent of every launch. It is small, so a fork is quick, and it has no thread to confuse.

A message on its socket is either a pid to reap, or the descriptors of one launch. A child says who
it is by writing on its reply socket, as the kernel then vouches for the pid. It stays a zombie
until the box has read its status.
"""

import marshal
import os
import signal
import socket
from collections.abc import Callable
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
    cgroups: list[str]  # the files by which to enter them
    sandbox: Sandbox | None


def serve(orders: socket.socket, become: Callable[[Order], object]) -> None:
    """Until the box closes the socket."""
    for number in _IGNORED:  # a service manager may signal every process at once
        signal.signal(number, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(orders, 32, 5)
        if not message:
            return
        if not descriptors:
            with suppress(ChildProcessError):
                os.waitpid(int(message), os.WNOHANG)
            continue
        try:
            if os.fork() == 0:
                orders.close()
                _start(descriptors, become)
        except OSError as error:
            _complain(descriptors[2], error)
        for descriptor in descriptors:
            os.close(descriptor)


def execute(order: Order) -> NoReturn:
    try:
        os.execvpe(order["command"][0], order["command"], order["environment"])
    except OSError as error:
        raise OSError(error.errno, error.strerror, order["command"][0]) from None


def _start(descriptors: list[int], become: Callable[[Order], object]) -> NoReturn:
    *stdio, written, reply = descriptors
    try:
        os.setsid()
        for number in _IGNORED:
            signal.signal(number, signal.SIG_DFL)
        os.write(reply, b"!")
        order: Order = marshal.loads(os.pread(written, os.fstat(written).st_size, 0))
        for place, descriptor in enumerate(stdio):
            os.dup2(descriptor, place)
        for descriptor in descriptors:
            os.close(descriptor)
        for entrance in order["cgroups"]:
            mounts.write(entrance, "0")
        if order["sandbox"]:
            _confine(order["sandbox"])
        os.chdir(order["directory"])
        become(order)
    except Exception as error:
        _complain(2, error)
    finally:
        os._exit(CANNOT_START)


def _confine(sandbox: Sandbox) -> None:
    writable = sandbox["write"]
    if sandbox["thawed"] is not None:
        mounts.freeze_all()
        mounts.arrange(sandbox["covered"], sandbox["thawed"])
        writable = [*writable, mounts.SHARED_MEMORY]
    landlock.restrict(sandbox["read"], writable, sandbox["ports"])
    kernel.drop_capabilities()
    seccomp.install(_FILTER)


def _complain(descriptor: int, error: Exception) -> None:
    with suppress(OSError):
        os.write(descriptor, f"it could not be started: {error}\n".encode(errors="replace"))


def main() -> None:
    kernel.make_children_heed_modes()
    serve(socket.socket(fileno=os.dup(0)), execute)
