"""The box's end of a spawner (see `sandbox/spawner.py`)."""

import marshal
import os
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from carlos.base import sandbox
from carlos.base.process.tree import until_readable
from carlos.base.sandbox.kernel import memfd_create
from carlos.base.sandbox.spawner import GO, ORDER, Order

_CREDENTIALS = struct.Struct("iII")

Stdio = tuple[int, int, int]


def command_for(module: str) -> list[str | Path]:
    """The command that runs a module of `sandbox` in a bare interpreter."""
    imported = f"import {sandbox.__name__}.{module} as m"
    code = f"import sys; sys.path.append(sys.argv[1]); {imported}; m.main()"
    return [sys.executable, "-ISc", code, Path(sandbox.__file__).parents[3]]


class Spawner:
    is_trusted = True

    def __init__(self, orders: socket.socket) -> None:
        self._orders = orders

    def fork(self) -> "Line":
        """Ask for a child, and return at once. If the spawner has gone, the line has no child."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, suppress(OSError):
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            socket.send_fds(self._orders, [b"!"], [theirs.fileno()])
        return Line(ours)

    def reap(self, pid: int) -> None:
        with suppress(OSError):
            self._orders.send(b"%d" % pid)

    def close(self) -> None:
        self._orders.close()


class PlainSpawner(Spawner):
    def __init__(self) -> None:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        super().__init__(ours)
        with theirs:
            self._process = subprocess.Popen(
                command_for("spawner"),
                stdin=theirs.fileno(),
                cwd="/",
                start_new_session=True,
            )

    @property
    def has_died(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        super().close()
        self._process.wait()


class Line:
    """The socket to one child.

    Sending to a child that has gone does nothing, as its exit shows that.
    """

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock

    async def pid(self) -> int | None:
        """The child's pid, or None if there was no fork."""
        await until_readable(self._socket.fileno())
        message, notes, _, _ = self._socket.recvmsg(1, socket.CMSG_SPACE(_CREDENTIALS.size))
        return _CREDENTIALS.unpack(notes[0][2])[0] if message else None

    def send(self, order: Order, stdio: Stdio) -> None:
        with os.fdopen(memfd_create("order"), "wb", buffering=0) as written:
            written.write(marshal.dumps({**order}))
            with suppress(ConnectionError):
                socket.send_fds(self._socket, [ORDER], [*stdio, written.fileno()])

    def release(self) -> None:
        with suppress(ConnectionError):
            self._socket.send(GO)

    def close(self) -> None:
        self._socket.close()
